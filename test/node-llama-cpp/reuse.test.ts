// A continuation from the cache has, bit for bit, the logits that the engine gives by itself.

import assert from 'node:assert/strict';
import { execFile } from 'node:child_process';
import { join } from 'node:path';
import { describe, mock, test } from 'node:test';
import { promisify } from 'node:util';
import { PrefixCache } from '../../dist';
import { withPrefixCache } from '../../dist/node-llama-cpp';
import { RedisStore } from '../../dist/redis';
import { createClient } from 'redis';
import { BACKENDS } from '../support/devices';
import { hasRedis, startRedis } from '../support/redis';
import { ask, assertAsIfCold, finish, Rig, rigTest, tokensOf } from './rig';

const quantized = (keys: string, values: string) => ({
  flashAttention: true,
  experimentalKvCacheKeyType: keys,
  experimentalKvCacheValueType: values,
});
const LAYOUTS = {
  'flash attention': { flashAttention: true },
  'transposed values': { flashAttention: false },
  q8_0: quantized('Q8_0', 'Q8_0'),
};

const SYSTEM = tokensOf(173, 0);
const [FIRST, SECOND, THIRD] = [127, 40, 21].map((n, i) => [...SYSTEM, ...tokensOf(n, i + 1)]);

async function anyPrefixIsReused(rig: Rig, name: string, layout: object) {
  const context = await rig.context(name, layout);
  const plain = context.getSequence();
  await rig.restart();
  assert.deepEqual(await rig.askOnce(context, FIRST), await ask(plain, FIRST));

  for (const prompt of [FIRST, SECOND, [...SECOND, ...tokensOf(70, 9)], SYSTEM.slice(0, 64)]) {
    const own = await ask(plain, prompt);
    assert.ok(own.reused >= 63);
    assert.deepEqual(await rig.askOnce(context, prompt), own);
  }
  await rig.restart();
  await ask(plain, FIRST.slice(0, 1));
  await ask(plain, FIRST);
  assert.deepEqual(await rig.askOnce(context, THIRD), await ask(plain, THIRD));
  assert.equal(rig.prefixes.stats().store.tokensLoaded, SYSTEM.length);
}

async function checkpointsAreReused(rig: Rig, name: string, layout: object) {
  const context = await rig.context(name, layout);
  /** The engine alone, going on from its own saved state of the first `reused` tokens. */
  async function own(prompt: number[], reused: number, stops: number[] = []) {
    await using plain = context.getSequence();
    for (const stop of [...stops.filter((stop) => stop < reused), reused]) {
      await plain.evaluateWithoutGeneratingNewTokens(prompt.slice(plain.nextTokenIndex, stop));
    }
    if (reused > 0) {
      await plain.saveStateToFile(join(rig.folder, 'state'));
      await plain.clearHistory();
      await plain.loadStateFromFile(join(rig.folder, 'state'), { acceptRisk: true });
    }
    return { reused, logits: await finish(plain, prompt, stops) };
  }
  await rig.restart();
  const end = FIRST.length - 1;
  assert.deepEqual(await rig.askOnce(context, FIRST), await own(FIRST, 0));
  assert.deepEqual(await rig.askOnce(context, FIRST), await own(FIRST, end));
  // The second prompt shows where prompts branch, and leaves a checkpoint there for the third.
  assert.deepEqual(await rig.askOnce(context, SECOND), await own(SECOND, 0, [SYSTEM.length]));
  await rig.restart();
  assert.deepEqual(await rig.askOnce(context, THIRD), await own(THIRD, SYSTEM.length));
  const longer = [...FIRST, ...tokensOf(9, 9)];
  assert.deepEqual(await rig.askOnce(context, longer), await own(longer, end));
}

for (const [label, layout] of Object.entries(LAYOUTS)) {
  describe(label, () => {
    for (const name of ['llama', 'qwen2', 'qwen3', 'deepseek2']) {
      rigTest(`${name} goes on from any prefix`, (rig) => anyPrefixIsReused(rig, name, layout));
    }
    for (const name of ['gemma3', 'lfm2']) {
      rigTest(`${name} goes on from checkpoints`, (rig) => checkpointsAreReused(rig, name, layout));
    }
  });
}

rigTest('keys and values of different types', (rig) =>
  anyPrefixIsReused(rig, 'qwen2', quantized('Q4_0', 'F16')),
);

rigTest('a sliding window with swaFullCache', (rig) =>
  checkpointsAreReused(rig, 'gemma3', { swaFullCache: true }),
);

rigTest('a prompt that outgrows maxBytes leaves a checkpoint where it still fits', async (rig) => {
  const context = await rig.context('lfm2');
  await rig.askOnce(context, FIRST.slice(0, 160));
  await rig.prefixes.flush();
  const { bytes: maxBytes } = rig.prefixes.stats();
  rig.prefixes.dispose();
  rig.prefixes = new PrefixCache(rig.device, { maxBytes, namespace: 'test' });

  await rig.askOnce(context, FIRST);
  const { reused, logits } = await rig.askOnce(context, FIRST);
  assert.ok(reused >= 160 && reused < 200, `${reused} tokens`);
  await assertAsIfCold(context, FIRST, logits);
});

if (BACKENDS.includes('metal')) {
  describe('on a Metal device', () => {
    rigTest('llama', (rig) => anyPrefixIsReused(rig, 'llama', LAYOUTS.q8_0), 'metal');
    rigTest('gemma3', (rig) => checkpointsAreReused(rig, 'gemma3', {}), 'metal');
    rigTest('lfm2', (rig) => checkpointsAreReused(rig, 'lfm2', {}), 'metal');
  });
}

rigTest('another process finds it, with other threads, sequences and context size', async (rig) => {
  await rig.restart();
  const program = join(__dirname, 'store-and-exit.mjs');
  const args = [program, join(rig.folder, 'store'), JSON.stringify(FIRST.slice(0, -1))];
  await promisify(execFile)(process.execPath, args);

  const context = await rig.context('llama');
  const plain = context.getSequence();
  await ask(plain, FIRST);
  assert.deepEqual(await rig.askOnce(context, SECOND), await ask(plain, SECOND));
});

test('a prefix comes back from Redis', { skip: !hasRedis }, async (t) => {
  await using rig = new Rig('cpu');
  const { socket, stop } = await startRedis(rig.folder);
  const client = await createClient({ url: `unix://${socket}` }).connect();
  t.after(() => (client.destroy(), stop()));
  const context = await rig.context('qwen3');
  const plain = context.getSequence();
  for (const prompt of [FIRST, SECOND]) {
    await rig.restart(new RedisStore(client));
    assert.deepEqual(await rig.askOnce(context, prompt), await ask(plain, prompt));
  }
  assert.equal(rig.prefixes.stats().store.tokensLoaded, SYSTEM.length);
});

rigTest('a sequence that holds as much as the cache is left alone', async (rig) => {
  const context = await rig.context('llama');
  const sequence = await rig.cached(context);
  await ask(sequence, FIRST);
  await rig.prefixes.flush();
  await ask(sequence, SECOND);
  await ask(sequence, FIRST);
  assert.deepEqual(rig.restores, [
    [0, 'sequence'],
    [SYSTEM.length, 'sequence'],
    [FIRST.length - 1, 'cache'],
  ]);
  const { hits, misses } = rig.prefixes.stats();
  assert.deepEqual({ hits, misses }, { hits: 1, misses: 1 });
});

rigTest('sequences of one context restore and store side by side', async (rig) => {
  const context = await rig.context('llama');
  const prompts = [3, 4, 5, 6].map((seed) => [...SYSTEM, ...tokensOf(30 + seed, seed)]);
  const sequences = await Promise.all(prompts.map(() => rig.cached(context)));
  await rig.askOnce(context, FIRST);
  const results = await Promise.all(prompts.map((prompt, i) => ask(sequences[i], prompt)));
  assert.deepEqual(new Set(results.map(({ reused }) => reused)), new Set([SYSTEM.length]));

  await rig.prefixes.flush();
  for (const [i, prompt] of prompts.entries()) {
    assert.deepEqual(await rig.askOnce(context, prompt), await ask(sequences[i], prompt));
  }
});

rigTest('a sequence in the middle of its answer lends its prompt to another', async (rig) => {
  const context = await rig.context('llama');
  const plain = context.getSequence();
  const [steps, ownSteps] = [(await rig.cached(context)).evaluate(FIRST), plain.evaluate(FIRST)];
  assert.deepEqual(await steps.next(), await ownSteps.next());
  assert.equal(rig.prefixes.stats().entries, 0);

  const borrowed = await rig.askOnce(context, SECOND);
  for (let i = 0; i < 5; i++) assert.deepEqual(await steps.next(), await ownSteps.next());
  assert.deepEqual(borrowed, await ask(plain, SECOND));
});

rigTest('a sequence lends a prompt that the cache has lost since it was stored', async (rig) => {
  const context = await rig.context('llama');
  using prefixes = new PrefixCache(rig.prefixes.device, { maxBytes: 2 ** 26, namespace: 'n' });
  await using lender = await withPrefixCache(context.getSequence(), prefixes);
  await using borrower = await withPrefixCache(context.getSequence(), prefixes);
  await ask(lender, FIRST);
  await prefixes.flush();
  prefixes.clear();
  assert.equal((await ask(borrower, SECOND)).reused, SYSTEM.length);
});

rigTest('a prompt that the cache has no room for is not lent again and again', async (rig) => {
  const context = await rig.context('llama');
  using prefixes = new PrefixCache(rig.prefixes.device, { maxBytes: 1, namespace: 'n' });
  const own = context.getSequence();
  const saves = mock.method(own, 'saveStateToFile');
  await using lender = await withPrefixCache(own, prefixes);
  await using borrower = await withPrefixCache(context.getSequence(), prefixes);
  await ask(lender, FIRST);
  await prefixes.flush();
  saves.mock.resetCalls();
  for (let request = 0; request < 4; request++) {
    await borrower.clearHistory();
    await ask(borrower, SECOND);
  }
  assert.equal(saves.mock.callCount(), 1);
});

rigTest('a window that has not wrapped goes on from any prefix', async (rig) => {
  const context = await rig.context('gemma3');
  await rig.restart();
  await rig.askOnce(context, FIRST.slice(0, 25));
  const long = [...FIRST.slice(0, 12), ...tokensOf(60, 1)];
  for (const known of [12, long.length - 1]) {
    const { reused, logits } = await rig.askOnce(context, long);
    assert.equal(reused, known);
    await assertAsIfCold(context, long, logits);
    await rig.restart();
  }
});
