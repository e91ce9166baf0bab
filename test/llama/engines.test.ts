// Holds imports and exports against what llama.cpp and mlx-lm each computed for one prompt.

import { readFileSync } from 'node:fs';

import { KVCache, ModelCache } from 'metal-kv';
import { exportLlamaState, importLlamaState, inspectState } from 'metal-kv/llama';
import { loadMlxPromptCache } from 'metal-kv/mlx';

import { expectSameBytes } from '../support/bytes';
import { describeBackends } from '../support/devices';
import { expectRejection } from '../support/errors';
import { feed, randomly } from '../support/plans';
import { seeded } from '../support/random';
import { useScratchDirectory } from '../support/scratch';
import {
  architectureOf,
  distance,
  mlxCacheOf,
  modelOf,
  planesOf,
  PROMPT,
  recorded,
  STATES,
} from './conversions';

const scratch = useScratchDirectory();

/** What rounding to the state's type costs. */
function toleranceOf(state) {
  const bits = /q(\d)/.exec(state)?.[1];
  return { 4: 0.13, 5: 0.07, 8: 0.012 }[bits] ?? 0.005;
}

describeBackends('recorded states', (open) => {
  async function imported(state, model, options = {}) {
    const { cache, tokens } = await importLlamaState(open(), state, { model, ...options });
    using owned = cache;
    return { planes: planesOf(owned), tokens };
  }

  async function fromMlx(state) {
    return (await loadMlxPromptCache(open(), mlxCacheOf(state))).cache;
  }

  test.each(STATES)('%s and the cache of mlx-lm turn into each other', async (state) => {
    const [like, model] = [recorded(state), modelOf(state)];
    using cache = await fromMlx(state);
    const wanted = planesOf(cache);
    const theirs = await imported(like, model);
    expect(theirs.tokens).toEqual(PROMPT);
    // In llama.cpp the errors of each layer also reach the next.
    expect(distance(theirs.planes.slice(0, 2), wanted.slice(0, 2))).toBeLessThan(
      toleranceOf(state),
    );
    expect(distance(theirs.planes, wanted)).toBeLessThan(3 * toleranceOf(state));

    await exportLlamaState(cache, scratch('out'), { model, tokens: PROMPT, like });
    expect(distance((await imported(scratch('out'), model)).planes, wanted)).toBeLessThan(
      toleranceOf(state),
    );
  });

  const exact = STATES.filter((state) => !/q\d_/.test(state));

  test.each(exact)('%s comes back byte for byte', async (state) => {
    const [like, model] = [readFileSync(recorded(state)), modelOf(state)];
    const { cache, tokens } = await importLlamaState(open(), like, { model });
    using owned = cache;
    await exportLlamaState(owned, scratch('out'), { model, tokens, like });
    expectSameBytes(readFileSync(scratch('out')), like);
  });

  test('every architecture that converts has been recorded', async () => {
    const model = recorded('../gguf/lfm2.gguf');
    const known = [...new Set(STATES.map(architectureOf))].sort().join(', ');
    const message = new RegExp(`its architecture is 'lfm2', .* is known for ${known}$`);
    await expectRejection(imported(recorded(STATES[0]), model), 'ERR_UNSUPPORTED', message);
  });

  test("an export has the version, streams and types of `like`, or else llama.cpp's defaults", async () => {
    using cache = await fromMlx('llama');
    const options = { model: modelOf('llama'), tokens: PROMPT };
    const describe = (path) => inspectState(readFileSync(path));
    await exportLlamaState(cache, scratch('out'), options);
    expect(describe(scratch('out'))).toEqual(describe(recorded('llama-f16.bin')));

    const like = recorded('llama-server-q8_0.bin');
    await exportLlamaState(cache, scratch('out'), { ...options, like });
    const slot = describe(like);
    expect(slot.header.version).toBe(2);
    slot.caches[0].streams.reverse();
    expect(describe(scratch('out'))).toEqual(slot);
  });

  test('`rotated` counts only where the state does not say', async () => {
    const errorOf = async (state) => {
      const [plain, usual] = await Promise.all(
        [false, true].map((rotated) => imported(recorded(state), modelOf(state), { rotated })),
      );
      return distance(plain.planes, usual.planes);
    };
    expect(await errorOf('llama-server-q8_0.bin')).toBeGreaterThan(1);
    expect(await errorOf('llama-q8_0.bin')).toBe(0);
  });

  test('a quantized state of version 3 is rotated as the later ones are', async () => {
    const planesIn = async (type, options = {}) => {
      const state = recorded(`../llama/v0.4.0-qwen3-${type}.bin`);
      const { planes } = await imported(state, recorded('../gguf/qwen3.gguf'), options);
      return planes.slice(0, 2);
    };
    const wanted = await planesIn('f16');
    expect(distance(await planesIn('q8_0'), wanted)).toBeLessThan(toleranceOf('q8_0'));
    expect(distance(await planesIn('q8_0', { rotated: false }), wanted)).toBeGreaterThan(1);
  });

  test.each([
    ['llama-f32.bin', undefined, 'f32'],
    ['llama-bf16.bin', undefined, 'bf16'],
    ['llama-q4_0.bin', undefined, 'f16'],
    ['llama-f32.bin', 'bf16', 'bf16'],
    ['llama-q8_0.bin', 'f32', 'f32'],
  ])('%s with a dtype of %s is stored as %s', async (state, dtype, stored) => {
    const model = modelOf(state);
    using cache = (await importLlamaState(open(), recorded(state), { model, dtype })).cache;
    expect(cache.layers).toMatchObject(Array(2).fill({ dtype: stored, valueDtype: stored }));
    const usual = await imported(recorded(state), model);
    expect(distance(planesOf(cache), usual.planes)).toBeLessThan(0.005);
  });

  test("gemma3's layers slide, but for every sixth", async () => {
    const model = modelOf('gemma3');
    using cache = (await importLlamaState(open(), recorded('gemma3-f16.bin'), { model })).cache;
    expect(cache.layers.map(({ window }) => window)).toEqual([5, 5, 5, 5, 5, undefined, 5]);
    expect(cache.offset).toBe(PROMPT.length);
  });

  test.each([
    { dtype: 'q8', valueDtype: 'q4', groupSize: 32 },
    { dtype: 'q4', valueDtype: 'q8', scaleDtype: 'bf16' },
    { dtype: 'q8', scaleDtype: 'f32' },
    { dtype: 'bf16', contiguous: true, maxTokens: 10 },
  ])('a cache of %j is exported with the values that it fetches', async (options) => {
    const device = open();
    const layer = () => new KVCache(device, { kvHeads: 2, headDim: 64, ...options });
    using cache = new ModelCache([layer(), layer()]);
    feed(cache, PROMPT.length, randomly(seeded(1)));
    const [model, like] = [modelOf('llama'), recorded('llama-f32.bin')];
    await exportLlamaState(cache, scratch('out'), { model, tokens: PROMPT, like });
    const fetched = cache.layers.flatMap((each) => {
      using planes = each.fetch({ dtype: 'f32' });
      return [planes.keys, planes.values].map((tensor) => Array.from(tensor.toFloat32Array()));
    });
    expect((await imported(scratch('out'), model)).planes).toEqual(fetched);
  });
});
