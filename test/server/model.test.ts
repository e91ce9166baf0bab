import assert from 'node:assert/strict';
import { after, before, describe, test } from 'node:test';
import { DiskStore, openDevice, PrefixCache } from 'metal-kv';
import { withPrefixCache } from 'metal-kv/transformers';
import { MODEL_FOLDER } from '../../scripts/peers/export-model';
import { assistant, requireFromExample, scratchFolder, SYSTEM, user } from '../examples/support';

const { pipeline } = requireFromExample('@huggingface/transformers');

const FRANCE = [SYSTEM, user('What is the capital of France?')];

/** A pipeline with those weights, which is loaded before the tests of the enclosing `describe`. */
function useModel(dtype) {
  let chat;
  before(async () => (chat = await pipeline('text-generation', MODEL_FOLDER, { dtype })));
  after(() => chat.dispose());

  /** The greedy answer with the logits of each step, through `wrap(model)`. */
  return async (messages, wrap = (model) => model) => {
    const plain = chat.model;
    const result = { text: '', logits: [], prompt: 0, reused: 0 };
    const record = ([tokens], logits) => {
      result.prompt ||= tokens.length;
      result.logits.push(Float32Array.from(logits.data));
      return logits;
    };
    chat.model = wrap(plain);
    try {
      const [{ generated_text }] = await chat(messages, {
        max_new_tokens: 10,
        logits_processor: [record],
        prefix_cache: { onRestore: (tokens) => (result.reused = tokens) },
      });
      return { ...result, text: generated_text.at(-1).content };
    } finally {
      chat.model = plain;
    }
  };
}

/** Runs `body` as a server would from start to shutdown, and checks that it leaves no memory. */
async function serve(body, { store = undefined, storage = undefined } = {}) {
  using device = openDevice();
  const prefixes = new PrefixCache(device, { maxBytes: 2 ** 28, namespace: 'smollm2', store });
  let wrapped;
  const wrap = (model) => (wrapped ??= withPrefixCache(model, prefixes, storage));
  const result = await body(wrap, prefixes);
  await prefixes.flush();
  prefixes.dispose();
  assert.equal(device.memory().usedBytes, 0);
  return result;
}

function assertSameAnswer(actual, plain, tolerance) {
  assert.equal(actual.text, plain.text);
  assert.equal(actual.logits.length, plain.logits.length);
  const errors = plain.logits.map((logits, step) =>
    logits.reduce((worst, x, i) => Math.max(worst, Math.abs(x - actual.logits[step][i])), 0),
  );
  assert.ok(Math.max(...errors) <= tolerance, `The logits are off by ${errors}`);
}

describe('SmolLM2 in f32', () => {
  const ask = useModel('fp32');

  async function askBoth(messages, wrap) {
    const answer = await ask(messages, wrap);
    assertSameAnswer(answer, await ask(messages), 1e-3);
    return answer;
  }

  test('answers as without reuse over several turns, on a branch, and on a full hit', () =>
    serve(async (wrap) => {
      const first = await askBoth(FRANCE, wrap);
      assert.match(first.text, /Paris/);
      assert.equal(first.reused, 0);

      let [messages, last] = [FRANCE, first];
      for (const question of ['And of Italy?', 'Which is larger?']) {
        messages = [...messages, assistant(last.text), user(question)];
        const stored = last.prompt + last.logits.length - 1;
        last = await askBoth(messages, wrap);
        assert.equal(last.reused, stored);
      }

      const branch = await askBoth([SYSTEM, user('What is the capital of Spain?')], wrap);
      assert.match(branch.text, /Madrid/);
      // Both end with the country, "?", and the five tokens that open the assistant's turn.
      assert.equal(branch.reused, branch.prompt - 8);

      // The second finds the first one's past in place, so ONNX Runtime must not have written to it.
      for (let hit = 0; hit < 2; hit++) {
        assert.equal((await askBoth(FRANCE, wrap)).reused, first.prompt - 1);
      }
    }));

  test('answers as without reuse after a restart', async () => {
    const directory = scratchFolder();
    const disk = () => ({ store: new DiskStore({ directory, maxBytes: 2 ** 28 }) });
    const first = await serve((wrap) => ask(FRANCE, wrap), disk());
    const next = [...FRANCE, assistant(first.text), user('And of Japan?')];
    const second = await serve((wrap) => askBoth(next, wrap), disk());
    assert.equal(second.reused, first.prompt + first.logits.length - 1);
  });

  for (const [dtype, share, tolerance] of [
    ['f16', 1 / 2, 0.1],
    ['q8', 17 / 64, 1],
  ]) {
    test(`stays close with prefixes in ${dtype}, which take less memory`, async () => {
      const twice = async (wrap, prefixes) => {
        await ask(FRANCE, wrap);
        return { answer: await ask(FRANCE, wrap), bytes: prefixes.stats().bytes };
      };
      const exact = await serve(twice);
      const { answer, bytes } = await serve(twice, { storage: { dtype } });
      assert.equal(answer.reused, answer.prompt - 1);
      assertSameAnswer(answer, exact.answer, tolerance);
      assert.equal(bytes, exact.bytes * share);
    });
  }
});

describe('SmolLM2 in f16', () => {
  const ask = useModel('fp16');

  test('answers as without reuse', () =>
    serve(async (wrap) => {
      const first = await ask(FRANCE, wrap);
      const next = [...FRANCE, assistant(first.text), user('And of Italy?')];
      const second = await ask(next, wrap);
      assert.equal(second.reused, first.prompt + first.logits.length - 1);
      assertSameAnswer(second, await ask(next), 0.25);
    }));
});
