// Imports and exports of synthetic states: every arrangement, and every way to fail.

import * as fs from 'node:fs';

import { KVCache, MLACache, ModelCache } from 'metal-kv';
import { exportLlamaState, importLlamaState, inspectState } from 'metal-kv/llama';

import { expectSameBytes } from '../support/bytes';
import { describeBackends } from '../support/devices';
import { expectRejection } from '../support/errors';
import { range } from '../support/lists';
import { feed, randomly } from '../support/plans';
import { seeded } from '../support/random';
import { listing, useScratchDirectory } from '../support/scratch';
import { take } from '../support/values';
import { buildGguf, ggufOf, planesOf, recorded } from './conversions';
import { fixture, roundTrip } from './helpers';
import { appendixOf, buildState, words } from './synthetic';

const scratch = useScratchDirectory();

const SLIDING = { 'attention.sliding_window': 8, 'attention.sliding_window_pattern': 3 };

/** A state file whose tokens are all 7. */
function stateOf(positions, { version = 3, tokens = positions.length, ...spec } = {}) {
  const caches = { header: 'none', streams: [positions], valueBytes: 64, tail: words(), ...spec };
  const header = words(0x67677371, version, tokens);
  return Buffer.concat([
    header,
    new Uint8Array(new Int32Array(tokens).fill(7).buffer),
    buildState(caches),
  ]);
}

/** One full layer and two sliding ones. */
const slidingStateOf = (length, positions) =>
  stateOf(range(0, length), { layers: 1, secondCache: { layers: 2, streams: [positions] } });

function modelAt(gguf = ggufOf('qwen2')) {
  fs.writeFileSync(scratch('model'), gguf);
  return scratch('model');
}

describeBackends('importLlamaState', (open) => {
  const load = (state, gguf?, options = {}, device = open()) =>
    importLlamaState(device, state, { model: modelAt(gguf), ...options });

  async function exportedAgain(state, gguf?) {
    const { cache, tokens } = await load(state, gguf);
    using owned = cache;
    await exportLlamaState(owned, scratch('out'), { model: modelAt(gguf), tokens, like: state });
    return fs.readFileSync(scratch('out'));
  }

  test.each([
    [2, false, 100],
    [3, true, 100],
    [3, true, 20_000],
  ])(
    'version %i, transposed %s, has %i shuffled cells put in order',
    async (version, transposed, cells) => {
      const shuffled = range(0, cells).map((cell) => (cell * 7 + 3) % cells);
      const written = await exportedAgain(stateOf(shuffled, { version, transposed }));
      expectSameBytes(written, stateOf(range(0, cells), { version, transposed }));
    },
  );

  test.each([
    ['just its window', range(32, 40), 32],
    ['a ring', [...range(35, 40), ...range(30, 35)], 30],
    ['more than its window and slack', range(0, 40), 16],
  ])('a sliding layer may hold %s', async (_, positions, oldest) => {
    const written = await exportedAgain(slidingStateOf(40, positions), ggufOf('gemma3', SLIDING));
    expectSameBytes(written, slidingStateOf(40, range(oldest, 40)));
  });

  test('the GGUF may list the sliding layers, and the heads of each', async () => {
    const lists = {
      'attention.sliding_window_pattern': [1, 0, 1],
      'attention.head_count_kv': [1, 2, 1],
    };
    const secondCache = { layers: 2, keyBytes: 32, valueBytes: 32, streams: [[0]] };
    const state = stateOf([0], { layers: 1, secondCache });
    using cache = (await load(state, ggufOf('gemma3', { ...SLIDING, ...lists }))).cache;
    const shapes = cache.layers.map(({ window, kvHeads }) => [window, kvHeads]);
    expect(shapes).toEqual([
      [8, 1],
      [undefined, 2],
      [8, 1],
    ]);
  });

  test("a state from memory has no tokens, and a server's checkpoints are left out", async () => {
    const plain = stateOf(range(0, 5));
    const fromMemory = await load(buildState({ streams: [range(0, 5)], valueBytes: 64 }));
    const fromServer = await load(Buffer.concat([plain, appendixOf([[3, plain]])]));
    using first = fromMemory.cache;
    using second = fromServer.cache;
    expect([fromMemory.tokens, fromServer.tokens]).toEqual([[], [7, 7, 7, 7, 7]]);
    expect(planesOf(first)).toEqual(planesOf(second));
  });

  const cells = range(0, 20);
  const withRotation = (...sizes) => {
    const state = stateOf(cells, { version: 4, layerExtBytes: 8 });
    state.set(words(...sizes), state.indexOf(Buffer.alloc(8, 1)));
    return state;
  };
  const withKeyType = (type) => {
    const state = stateOf(cells);
    state.set(words(type), state.indexOf(words(1, 64, 0)));
    return state;
  };
  const delta = () => roundTrip(stateOf(cells), stateOf(cells)).delta;
  const gemma3 = ggufOf('gemma3', SLIDING);

  test.each([
    ['is cut short', stateOf(cells).subarray(0, -1), 'ERR_CORRUPT', /cut short: V of layer 2/],
    ['is a model', ggufOf('qwen2'), 'ERR_CORRUPT', /it is a GGUF model/],
    ['is a delta', delta(), 'ERR_CORRUPT', /it is a delta/],
    ['lacks tokens', stateOf(cells, { tokens: 5 }), 'ERR_CORRUPT', /5 tokens for 20 positions/],
    [
      'lacks its start',
      stateOf(range(3, 20)),
      'ERR_UNSUPPORTED',
      /holds positions 3 to 19, and needs 0/,
    ],
    [
      'has an unknown type',
      withKeyType(99),
      'ERR_UNSUPPORTED',
      /keys of layer 0 have ggml's type 99/,
    ],
    [
      'has other layers',
      stateOf(cells, { layers: 2 }),
      'ERR_INCOMPATIBLE',
      /keys of 2 layers, and not of 3/,
    ],
    ['has no values', stateOf(cells, { valueBytes: 0 }), 'ERR_INCOMPATIBLE', /values of 0 layers/],
    [
      'has other heads',
      stateOf(cells, { valueBytes: 48 }),
      'ERR_INCOMPATIBLE',
      /48 bytes, and not 2 x 16 f16/,
    ],
    ['has M-RoPE', stateOf(cells, { cellExtBytes: 8 }), 'ERR_INCOMPATIBLE', /M-RoPE/],
    [
      'has too large a rotation',
      withRotation(64, 0),
      'ERR_INCOMPATIBLE',
      /blocks of 64, and a head has 16/,
    ],
    ['has an odd rotation', withRotation(0, 3), 'ERR_INCOMPATIBLE', /blocks of 3/],
  ])('refuses a state that %s', async (_, state, code, message) => {
    await expectRejection(load(state), code, message);
  });

  test.each([
    [
      'lacks some of a window',
      slidingStateOf(40, range(33, 40)),
      'ERR_UNSUPPORTED',
      /needs 32 to 39/,
    ],
    ['has a window that lags', slidingStateOf(40, range(20, 39)), 'ERR_UNSUPPORTED', /20 to 38/],
    [
      'is cut short in a window',
      slidingStateOf(9, range(0, 9)).subarray(0, -9),
      'ERR_CORRUPT',
      /cut short/,
    ],
  ])('refuses a state that %s', async (_, state, code, message) => {
    await expectRejection(load(state, gemma3), code, message);
  });

  const endlessList = Buffer.concat([
    buildGguf({ list: [] }).subarray(0, -12),
    words(8, 999_999, 0),
  ]);
  const endlessTensors = ggufOf('qwen2').fill(words(9_000_000), 8, 12);

  test.each([
    ['is empty', words(), 'ERR_CORRUPT', /not starting with GGUF magic/],
    ['is cut short', ggufOf('qwen2').subarray(0, -2), 'ERR_CORRUPT', /cut short/],
    ['claims a long list', endlessList, 'ERR_CORRUPT', /goes on past its end/],
    ['claims many tensors', endlessTensors, 'ERR_CORRUPT', /goes on past its end/],
    ['has no architecture', buildGguf({}), 'ERR_CORRUPT', /general.architecture/],
    ['has too many layers', ggufOf('qwen2', { block_count: 2 ** 31 }), 'ERR_CORRUPT', /1 to 512/],
    ['has no heads', ggufOf('qwen2', { 'attention.head_count': 0 }), 'ERR_CORRUPT', /head_count/],
    [
      'has a short list',
      ggufOf('qwen2', { 'attention.head_count_kv': [2] }),
      'ERR_CORRUPT',
      /head_count_kv/,
    ],
    [
      'has an odd head',
      ggufOf('llama', { 'attention.key_length': 15 }),
      'ERR_CORRUPT',
      /an even number/,
    ],
    [
      'has another vocabulary',
      ggufOf('qwen2', { vocab_size: 7 }),
      'ERR_INCOMPATIBLE',
      /token 7, .* 0 to 6/,
    ],
    ['is named as a property', ggufOf('constructor'), 'ERR_UNSUPPORTED', /is 'constructor'/],
    [
      'has a partial RoPE',
      ggufOf('llama', { 'rope.dimension_count': 8 }),
      'ERR_UNSUPPORTED',
      /only a part/,
    ],
  ])('refuses a GGUF that %s', async (_, gguf, code, message) => {
    await expectRejection(load(stateOf(cells), gguf), code, message);
  });

  test('takes a model that looks like a URL for a path, and fetches nothing', async () => {
    using fetched = jest.spyOn(globalThis, 'fetch').mockRejectedValue(new Error('fetched'));
    const model = 'https://model.invalid/model.gguf';
    await expectRejection(load(stateOf(cells), undefined, { model }), 'ERR_IO', /no such file/);
    (await load(stateOf(cells))).cache.dispose();
    expect(fetched).not.toHaveBeenCalled();
  });

  test.each([
    { model: undefined },
    { dtype: 'q8' },
    { rotated: 1 },
    { like: 'x' },
    { onProgress: 1 },
  ])('refuses the option %j', async (options) => {
    await expectRejection(load(stateOf(cells), undefined, options), 'ERR_INVALID_ARGUMENT');
  });

  describe('of several parcels', () => {
    const large = stateOf(range(0, 24_000));

    test('tells its progress', async () => {
      const seen = [];
      (await load(large, undefined, { onProgress: (part) => seen.push(part) })).cache.dispose();
      expect(seen.length).toBeGreaterThan(5);
      expect(seen).toEqual(seen.toSorted((a, b) => a - b));
      expect(seen.at(-1)).toBe(1);
    });

    test('holds nothing once it is aborted', async () => {
      const controller = new AbortController();
      const options = { signal: controller.signal, onProgress: () => controller.abort('enough') };
      await expect(load(large, undefined, options)).rejects.toBe('enough');
    });

    test('holds nothing once memory runs out', async () => {
      const device = open({ memoryLimit: 2 ** 22 });
      await expectRejection(load(large, undefined, {}, device), 'ERR_OUT_OF_MEMORY');
    });

    test('notices a save over the file', async () => {
      fs.writeFileSync(scratch('in'), large);
      const onProgress = () => fs.appendFileSync(scratch('in'), 'more');
      await expectRejection(load(scratch('in'), undefined, { onProgress }), 'ERR_IO', /it changed/);
    });
  });
});

describeBackends('exportLlamaState', (open) => {
  function filled(tokens, options = {}, { layers = 3, batch = 1 } = {}) {
    const device = open();
    const layer = () => new KVCache(device, { kvHeads: 2, headDim: 16, ...options });
    const cache = new ModelCache(range(0, layers).map(layer));
    if (tokens > 0) feed(cache, tokens, randomly(seeded(1)), batch);
    return cache;
  }

  const save = (cache, options = {}, gguf?) =>
    exportLlamaState(cache, scratch('out'), {
      model: modelAt(gguf),
      tokens: new Uint32Array(cache.offset),
      ...options,
    });

  test('captures the moment of the call, and the cache can go on after an import', async () => {
    const cache = filled(40);
    using twin = filled(40);
    const saving = save(cache, {}, ggufOf('llama'));
    cache.dispose();
    await saving;
    const { device } = twin;
    using back = (await importLlamaState(device, scratch('out'), { model: scratch('model') }))
      .cache;
    const queries = randomly(seeded(3))([1, 2, 2, 16]);
    const [actual, wanted] = [back, twin].map((each) => {
      feed(each, 2, randomly(seeded(2)));
      return each.layers.map((layer) => take(layer.attend(queries)));
    });
    expect(actual).toEqual(wanted);
  });

  test('gives sliding layers only the end of a cache that kept everything', async () => {
    using cache = filled(40);
    await save(cache, {}, ggufOf('gemma3', SLIDING));
    const { caches } = inspectState(fs.readFileSync(scratch('out')));
    expect(caches.map(({ streams }) => streams[0].positions.start)).toEqual([0, 16]);
  });

  const latent = () => {
    const device = open();
    return new ModelCache(
      range(0, 3).map(() => new MLACache(device, { kvLoraRank: 16, ropeHeadDim: 16 })),
    );
  };
  const fromMemory = buildState({ streams: [[0]], valueBytes: 64 });

  function shifted() {
    const model = filled(3);
    model.discard(1, 2, { rope: null });
    return model;
  }

  test('never overwrites the model', async () => {
    using cache = filled(2);
    const exporting = exportLlamaState(cache, modelAt(), { model: modelAt(), tokens: [1, 2] });
    await expectRejection(exporting, 'ERR_INVALID_ARGUMENT', /would overwrite the input/);
  });

  test.each([
    ['shifted tokens', shifted, {}, 'ERR_UNSUPPORTED', /discard has moved the tokens from 1 on/],
    ['an empty cache', () => filled(0), {}, 'ERR_INCOMPATIBLE', /the cache is empty/],
    [
      'a batch',
      () => filled(2, {}, { batch: 2 }),
      {},
      'ERR_INCOMPATIBLE',
      /one row, and the cache 2/,
    ],
    [
      'other layers',
      () => filled(2, {}, { layers: 2 }),
      {},
      'ERR_INCOMPATIBLE',
      /3 layers, and the cache 2/,
    ],
    [
      'other heads',
      () => filled(2, { kvHeads: 1, headDim: 32 }),
      {},
      'ERR_INCOMPATIBLE',
      /has keys 1x32/,
    ],
    [
      'rotation',
      () => filled(2, { headDim: 64, dtype: 'q8', rotate: true }),
      {},
      'ERR_UNSUPPORTED',
      /with rotate/,
    ],
    ['latents', latent, {}, 'ERR_INCOMPATIBLE', /has latent 1x16/],
    [
      'a window',
      () => filled(40, { window: 4, sinks: 2 }),
      {},
      'ERR_INCOMPATIBLE',
      /from 0 on, .* from 20 on/,
    ],
    [
      'too few tokens',
      () => filled(2),
      { tokens: [1] },
      'ERR_INVALID_ARGUMENT',
      /2, as the cache has/,
    ],
    ['no tokens', () => filled(2), { tokens: undefined }, 'ERR_INVALID_ARGUMENT', /for tokens/],
    [
      'a strange token',
      () => filled(2),
      { tokens: [1, 1000] },
      'ERR_INVALID_ARGUMENT',
      /999 for tokens\[1\]/,
    ],
    [
      'a like of another model',
      () => filled(2),
      { like: recorded('llama-f16.bin') },
      'ERR_INCOMPATIBLE',
      /not a state of/,
    ],
    ['a like from memory', () => filled(2), { like: fromMemory }, 'ERR_UNSUPPORTED', /no version/],
    [
      'a like that is none',
      () => filled(2),
      { like: fixture('expected.json') },
      'ERR_CORRUPT',
      /magic/,
    ],
  ])('refuses %s, and writes nothing', async (_, make, options, code, message) => {
    using cache = make();
    await expectRejection(save(cache, options), code, message);
    expect(listing(scratch())).toEqual(['model']);
  });

  test('leaves the old file once it is aborted', async () => {
    using cache = filled(40);
    fs.writeFileSync(scratch('out'), 'old');
    const controller = new AbortController();
    const options = { signal: controller.signal, onProgress: () => controller.abort('enough') };
    await expect(save(cache, options)).rejects.toBe('enough');
    expect(listing(scratch())).toEqual(['model', 'out']);
    expect(fs.readFileSync(scratch('out'), 'utf8')).toBe('old');
  });
});
