// The scheduler on tiny models. Each answer must be the one that the model gives its prompt alone.

import assert from 'node:assert/strict';
import { DiskStore, PrefixCache } from 'metal-kv';
import { Model } from '../../examples/server/decoder/model.ts';
import { Scheduler } from '../../examples/server/scheduler.ts';
import { openBackend } from '../support/devices';
import { fixturePath } from '../support/fixtures';
import { KiB, MiB } from '../support/values';
import { decodeAlone, forward, scratchFolder, testBackends } from './support';

const SMALL_DEVICE = { memoryLimit: 128 * KiB };

/** Tokens of the tiny vocabulary, different for each seed, in which phrases come back. */
const promptOf = (seed, length) =>
  Array.from({ length }, (_, i) => (seed + (i % 11) * (seed + 3) + Math.floor(i / 17)) % 37);

/** A scheduler, and ways to use it. */
async function serve(device, { type = 'qwen3', store = undefined, ...options } = {}) {
  const model = await Model.load(fixturePath(`models/tiny-${type}`), 1);
  const prefixes = new PrefixCache(device, { maxBytes: MiB, namespace: type, store });
  const scheduler = new Scheduler(model, prefixes, { stepTokens: 32, draftTokens: 0, ...options });
  const lengths = [];
  const ownForward = model.forward.bind(model);
  model.forward = (cache, pass) => {
    if (cache.device === device) lengths.push(pass.tokens.length);
    return ownForward(cache, pass);
  };

  async function ask(prompt, count, { choices = 1, watch = () => {}, ...more } = {}) {
    const answers = Array.from({ length: choices }, () => []);
    const starts = [];
    const onToken = (choice, token) => {
      answers[choice].push(token);
      watch(answers[choice]);
      return answers[choice].length < count;
    };
    const onStart = (reused) => starts.push(reused);
    await scheduler.run({ prompt, choices, temperature: 0, onStart, onToken, ...more });
    assert.ok(starts.length <= 1);
    return { answers, tokens: answers[0], reused: starts[0] };
  }

  async function alone(prompt, count) {
    using roomy = openBackend('cpu');
    return (await decodeAlone(model, roomy, prompt, count)).tokens;
  }

  /** Asks all at once, and checks the answers. */
  async function askAll(prompts, count, more = {}) {
    const results = await Promise.all(prompts.map((prompt) => ask(prompt, count, more)));
    for (const [i, { answers }] of results.entries()) {
      const expected = await alone(prompts[i], count);
      for (const tokens of answers) assert.deepEqual(tokens, expected);
    }
    return results;
  }

  return {
    model,
    totals: scheduler.totals,
    lengths,
    ask,
    alone,
    askAll,
    async [Symbol.asyncDispose]() {
      await prefixes.flush();
      // With the scheduler still there, nothing but prefixes may be left.
      const left = device.memory().usedBytes - prefixes.stats().bytes;
      scheduler[Symbol.dispose]();
      prefixes.dispose();
      assert.equal(left, 0);
    },
  };
}

const sum = (values) => values.reduce((total, value) => total + value, 0);
const mixedPrompts = (count) => Array.from({ length: count }, (_, i) => promptOf(i, 1 + i * 9));

for (const type of ['qwen3', 'mistral']) {
  testBackends(`overlapping jobs share steps of a bounded size, on ${type}`, async (device) => {
    await using server = await serve(device, { type });
    await server.askAll(mixedPrompts(8), 10);
    assert.equal(Math.max(...server.lengths), 32);
    assert.ok(server.totals.steps < 30, `${server.totals.steps} steps for 80 tokens`);
  });

  testBackends(`drafts save steps and change no token, on ${type}`, async (device) => {
    await using server = await serve(device, { type, draftTokens: 4 });
    await server.askAll(mixedPrompts(6), 24);
    const { drafted, accepted } = server.totals;
    assert.ok(accepted > 0 && accepted < drafted, `${accepted} of ${drafted}`);
  });
}

testBackends('a running answer gets a token in each step of a long prompt', async (device) => {
  await using server = await serve(device);
  const steps = [];
  let late;
  const watch = () => {
    steps.push(server.lengths.length);
    late ??= server.askAll([promptOf(2, 100)], 1);
  };
  await server.ask(promptOf(1, 3), 6, { watch });
  await late;
  assert.deepEqual(steps, [1, 2, 3, 4, 5, 6]);
  assert.deepEqual(server.lengths, [3, 32, 32, 32, 8, 1]);
});

testBackends('a burst computes its system prompt once, unless salts differ', async (device) => {
  await using server = await serve(device);
  const prompts = [1, 2, 3, 4].map((question) => [...promptOf(5, 64), question, 0]);
  const results = await server.askAll(prompts, 3);
  assert.deepEqual(
    results.map(({ reused }) => reused),
    [0, 64, 64, 64],
  );
  assert.equal(sum(server.lengths), 64 + 4 * (2 + 2));

  const nextTurn = [...prompts[0], ...results[0].tokens, 7];
  assert.equal((await server.askAll([nextTurn], 3))[0].reused, 68);
  assert.equal((await server.askAll([nextTurn], 3, { salt: 'other' }))[0].reused, 0);
});

testBackends('choices share their prompt, and then go their own ways', async (device) => {
  await using server = await serve(device, { draftTokens: 4 });
  const prompt = promptOf(3, 40);
  const { answers } = await server.ask(prompt, 8, { choices: 4, temperature: 2 });
  assert.deepEqual(server.lengths.slice(0, 2), [32, 8]);
  assert.equal(new Set(answers.map(String)).size, 4);
  // Each row was left with the keys and values of its own tokens.
  const turns = answers.map((tokens) => [...prompt, ...tokens]);
  for (const { reused } of await server.askAll(turns, 4)) assert.equal(reused, 47);
});

testBackends('a cancelled job stops at once, wherever it is', async (device) => {
  await using server = await serve(device);
  const hangUp = new AbortController();
  const { signal } = hangUp;
  const watch = ({ length }) => length === 3 && hangUp.abort();
  const [kept, decoding, prefilling, waiting] = await Promise.all([
    server.askAll([promptOf(1, 5)], 10),
    server.ask(promptOf(2, 5), 1000, { signal, watch }),
    server.ask(promptOf(3, 200), 1000, { signal, choices: 2 }),
    server.ask(promptOf(4, 5), 1000, { signal }),
  ]);
  assert.equal(kept[0].tokens.length, 10);
  assert.deepEqual(decoding.tokens, await server.alone(promptOf(2, 5), 3));
  assert.deepEqual([prefilling.answers, waiting.reused], [[[], []], undefined]);
  assert.ok(sum(server.lengths) < 120);
});

testBackends(
  'a job that is cancelled while it waits for memory holds up no other',
  async (device) => {
    await using server = await serve(device);
    const hangUp = new AbortController();
    let produced = 0;
    const watch = ({ length }) => (produced = length) === 5 && hangUp.abort();
    const running = server.ask(promptOf(1, 5), 60, { watch });
    const { availableBytes } = device.memory();
    using probe = server.model.newCache(device);
    const tooMany = Math.floor(availableBytes / probe.bytesPerToken());
    const large = server.ask(promptOf(2, tooMany), 1, { signal: hangUp.signal });
    await server.ask(promptOf(3, 5), 1);
    assert.ok(produced >= 5 && produced < 10);
    await Promise.all([running, large]);
  },
  SMALL_DEVICE,
);

testBackends(
  'a fault in a step fails the jobs at hand, and the next one is served',
  async (device) => {
    await using server = await serve(device);
    const outsideVocabulary = [1, 2, 999];
    const jobs = [server.ask(outsideVocabulary, 4, { choices: 2 }), server.ask([5], 4)];
    await Promise.all(jobs.map((job) => assert.rejects(job, /out of data bounds/)));
    await server.askAll([[5]], 4);
  },
);

for (const [name, options, choices] of [
  ['', () => ({}), 1],
  [', with drafts and choices', () => ({ draftTokens: 4 }), 2],
  [
    ', with a store',
    () => ({ store: new DiskStore({ directory: scratchFolder(), maxBytes: 8 * MiB }) }),
    1,
  ],
]) {
  testBackends(
    `short of memory, rows give way and come back${name}`,
    async (device) => {
      await using server = await serve(device, options());
      const prompts = Array.from({ length: 10 }, (_, i) => promptOf(i, 20 + i));
      await server.askAll(prompts, 16, { choices });
      assert.ok(server.totals.preemptions > 0);
      assert.equal(server.lengths.length, server.totals.steps, 'A step was thrown away');
    },
    SMALL_DEVICE,
  );
}

testBackends(
  'a prompt that can never fit is refused, and an answer ends where memory does',
  async (device) => {
    await using server = await serve(device, { draftTokens: 4 });
    await assert.rejects(server.ask(promptOf(1, 5000), 1), /cannot hold 5000 tokens/);
    assert.equal(server.lengths.length, 0);
    // This one is within the limit, but for the memory that the device needs for itself.
    await assert.rejects(server.ask(promptOf(1, 320), 1, { choices: 2 }), /cannot hold 320/);

    const { tokens } = await server.ask(promptOf(2, 100), Infinity);
    assert.ok(tokens.length > 10);
    assert.deepEqual(tokens, await server.alone(promptOf(2, 100), tokens.length));
  },
  SMALL_DEVICE,
);

/** The answer of a plain loop that keeps 4 of 32 tokens and drops the next 14 whenever it is full. */
async function shiftingAlone(model, prompt, count) {
  using device = openBackend('cpu');
  using cache = model.newCache(device);
  const tokens = [];
  for (let input = prompt; tokens.length < count; input = tokens.slice(-1)) {
    if (cache.offset === 32) cache.discard(4, 18, { rope: model.rope });
    const [logits] = await forward(model, cache, [input], [input.length - 1]);
    tokens.push(logits.indexOf(Math.max(...logits)));
  }
  return tokens;
}

for (const type of ['qwen3', 'mistral']) {
  testBackends(`chats that outgrow their context forget its middle, on ${type}`, async (device) => {
    await using server = await serve(device, { type, contextTokens: 32, draftTokens: 4 });
    const prompts = [promptOf(1, 20), promptOf(2, 32), promptOf(3, 50)];
    const results = await Promise.all(prompts.map((prompt) => server.ask(prompt, 30)));
    assert.deepEqual([server.totals.shifts, server.totals.preemptions], [7, 0]);
    const fitting = prompts.with(2, prompts[2].toSpliced(4, 28));
    for (const [i, { tokens }] of results.entries()) {
      assert.deepEqual(tokens, await shiftingAlone(server.model, fitting[i], 30));
    }
    // The next turn of the long chat shares what is left of this one's prompt.
    assert.equal((await server.ask([...prompts[2], 1, 2, 3], 1)).reused >= 22, true);
  });
}

testBackends(
  'short of memory, chats that outgrow their context all come to their end',
  async (device) => {
    await using server = await serve(device, { contextTokens: 96 });
    const prompts = Array.from({ length: 8 }, (_, i) => promptOf(i, 90));
    const results = await Promise.all(prompts.map((prompt) => server.ask(prompt, 12)));
    assert.deepEqual(
      results.map(({ tokens }) => tokens.length),
      prompts.map(() => 12),
    );
    const { shifts, preemptions } = server.totals;
    assert.ok(shifts > 0 && preemptions > 0, `${shifts} shifts, ${preemptions} preemptions`);
  },
  SMALL_DEVICE,
);
