import { HiddenCache, KVCache, loadCache, MLACache, ModelCache, PrefixCache } from 'metal-kv';
import { Readable } from 'node:stream';
import { bytesOf } from '../support/cache-files';
import { describeBackends } from '../support/devices';
import { expectError } from '../support/errors';
import { range, run } from '../support/lists';
import { build, feed, observe, randomly } from '../support/plans';
import { seeded } from '../support/random';
import { turned } from '../support/reference';
import { expectHolds, MapStore, prefill } from '../support/stores';
import { maxError, MiB, randomInput, take } from '../support/values';
import { filled, ropeOf, tokensIn } from './helpers';

const HEADS = { kvHeads: 2, headDim: 64 };
const rope = ropeOf(64);

describeBackends('discard', (open) => {
  test.each([
    [{ dtype: 'f32' }, 1e-6],
    [{ dtype: 'f32', contiguous: true, maxTokens: 300 }, 1e-6],
    [{ dtype: 'f16' }, 1e-3],
    [{ dtype: 'q8' }, 7e-3],
    [{ dtype: 'q8', rotate: true, exactTokens: 8 }, 2e-2],
  ])('turns the moved keys of %j, and leaves the rest as they were', (options, tolerance) => {
    using subject = filled(open(), { ...HEADS, ...options }, 300);
    const before = tokensIn(subject.cache);
    subject.cache.discard(5, 140, { rope });
    const { keys, values } = tokensIn(subject.cache);
    expect(values).toEqual(before.values.toSpliced(5, 135));
    expect(keys.slice(0, 5)).toEqual(before.keys.slice(0, 5));
    const moved = before.keys.slice(140).flatMap((key) => turned(key, 64, rope, -135));
    expect(maxError(keys.slice(5).flat(), moved)).toBeLessThan(tolerance);
  });

  test('turns the RoPE keys of a latent cache, and not the latent', () => {
    using cache = new MLACache(open(), { kvLoraRank: 6, ropeHeadDim: 4 });
    const [latent, keys] = [6, 4].map((dim) => randomInput([1, 9, dim], seeded(dim)));
    cache.append(latent, keys);
    const interleaved = { ...ropeOf(4), interleaved: true };
    cache.discard(0, 3, { rope: interleaved });
    const fetched = cache.fetch();
    expect(take(fetched.latent)).toEqual(Array.from(latent.data.slice(18)));
    const wanted = turned(keys.data.slice(12), 4, interleaved, -3);
    expect(maxError(take(fetched.rope), wanted)).toBeLessThan(1e-6);
  });

  test('needs no memory for rows that share none, and frees the gap', () => {
    const device = open({ memoryLimit: 4 * MiB });
    using subject = filled(device, HEADS, 1024);
    const { usedBytes, availableBytes } = device.memory();
    using ballast = device.tensor(new Float32Array(availableBytes / 4), [availableBytes / 4]);
    subject.cache.discard(7, 7 + 512, { rope });
    expect(device.memory().usedBytes).toBe(usedBytes / 2 + ballast.byteLength);
  });

  test('changes no other holder of its pages, and no layer if one is out of memory', () => {
    const device = open({ memoryLimit: 4 * MiB });
    using model = build(device, Array(3).fill({ kind: 'kv', ...HEADS }));
    feed(model, 512, randomly(seeded(2)));
    using fork = model.fork();
    const before = observe(model);
    const spare = 2 * 128 * 1024;
    const count = (device.memory().availableBytes - spare) / 4;
    const ballast = device.tensor(new Float32Array(count), [count]);
    expectError(() => model.discard(0, 256, { rope }), 'ERR_OUT_OF_MEMORY');
    ballast.dispose();
    expect(observe(model)).toEqual(before);
    model.discard(0, 256, { rope: [rope, null, rope] });
    expect([model.offset, observe(fork)]).toEqual([256, before]);
  });

  test('is refused by name, with nothing changed', () => {
    const device = open();
    using subject = filled(device, { ...HEADS, window: 8, sinks: 2 }, 50);
    const { cache } = subject;
    const before = observe(cache);
    const refusals = [
      [[5, 4, { rope }], 'ERR_INVALID_ARGUMENT', /end/],
      [[5, 51, { rope }], 'ERR_OUT_OF_RANGE', /50, the length of row 0/],
      [[5, 9], 'ERR_INVALID_ARGUMENT', /a Rope, or null/],
      [[5, 9, { rope, row: 1 }], 'ERR_OUT_OF_RANGE', /row/],
      [[5, 9, { rope: [rope] }], 'ERR_INVALID_ARGUMENT', /rope/],
      [[5, 9, { rope: { ...rope, offset: 1 } }], 'ERR_SHAPE_MISMATCH', /head of 64/],
      [[5, 9, { rope: { frequencies: [NaN] } }], 'ERR_INVALID_ARGUMENT', /frequencies\[0]/],
      [[0, 9, { rope }], 'ERR_OUT_OF_RANGE', /window has dropped/],
      [[5, 45, { rope }], 'ERR_OUT_OF_RANGE', /window has dropped/],
    ];
    for (const [args, code, message] of refusals) {
      expectError(() => cache.discard(...args), code, message);
    }
    using step = cache.beginStep({ lengths: [1] });
    expectError(() => cache.discard(5, 9, { rope }), 'ERR_STATE', /step/);
    step.abort();
    expect(observe(cache)).toEqual(before);

    using model = new ModelCache([
      new KVCache(device, HEADS),
      new HiddenCache(device, { width: 2 }),
    ]);
    expectError(() => model.discard(0, 0, { rope: [rope] }), 'ERR_SHAPE_MISMATCH', /each layer/);
    expectError(() => model.discard(0, 0, { rope }), 'ERR_INVALID_ARGUMENT', /no keys/);
    using wide = new KVCache(device, { kvHeads: 1, headDim: 1026 });
    expectError(() => wide.discard(0, 0, { rope: ropeOf(1026) }), 'ERR_OUT_OF_RANGE', /512 pairs/);
    using sparse = new MLACache(device, { kvLoraRank: 2, ropeHeadDim: 64, dsa: { headDim: 2 } });
    expectError(() => sparse.discard(0, 0, { rope }), 'ERR_UNSUPPORTED', /index keys/);
  });
});

describeBackends('after a discard, a PrefixCache', (open) => {
  const PLAN = [
    { kind: 'kv', kvHeads: 1, headDim: 4 },
    { kind: 'kv', kvHeads: 1, headDim: 4, contiguous: true, maxTokens: 200 },
  ];
  const shifted = [...run(0, 40), ...run(70, 30)];

  /** How many of `tokens` the cache's state is reused for, from memory and from the store. */
  async function keptOf(cache, tokens, options = {}) {
    const settings = { maxBytes: MiB, namespace: 'model', store: new MapStore() };
    using prefixes = new PrefixCache(cache.device, settings);
    await prefixes.insert(cache, tokens, options);
    await prefixes.flush();
    using restarted = new PrefixCache(cache.device, settings);
    const counts = [];
    for (const source of [prefixes, restarted]) {
      using target = build(cache.device, PLAN);
      counts.push(await source.restore(target, [...tokens, 0]));
      expectHolds(target, PLAN, tokens.slice(0, target.offset));
    }
    expect(counts[1]).toBe(counts[0]);
    return counts[0];
  }

  const viaSnapshots = (cuts) => (cache) => {
    const copy = cache.makeEmptyBatch();
    for (const start of cuts) {
      using snapshot = cache.snapshot(start);
      copy.restore(snapshot);
    }
    return copy;
  };

  test.each([
    ['a fork', (cache) => cache.fork()],
    ['a snapshot', viaSnapshots([0])],
    ['a snapshot of its end', viaSnapshots([0, 50])],
    ['a file', async (c) => (await loadCache(c.device, Readable.from([await bytesOf(c)]))).cache],
  ])('keeps only what lies before it, also of %s', async (_, copyOf) => {
    using cache = build(open(), PLAN);
    prefill(cache, run(0, 100));
    cache.discard(40, 70, { rope: ropeOf(4) });
    using copy = await copyOf(cache);
    const longer = [...shifted, ...run(500, 10)];
    prefill(copy, longer);
    expect([await keptOf(cache, shifted), await keptOf(copy, longer)]).toEqual([40, 40]);
  });

  test('keeps all of the other rows, and of a row that is rewound past the moved tokens', async () => {
    using cache = build(open(), PLAN);
    prefill(cache, run(0, 100));
    cache.selectRows([0, 0]);
    cache.discard(40, 70, { rope: null, row: 1 });
    cache.selectRows([1, 0, 1]);
    const prompts = [shifted, run(0, 100), shifted];
    const kept = [];
    for (const row of range(0, 3)) kept.push(await keptOf(cache, prompts[row], { row }));
    expect(kept).toEqual([40, 100, 40]);
    cache.selectRows([0]);
    cache.rewind(40);
    prefill(cache, shifted);
    expect(await keptOf(cache, shifted)).toBe(70);
  });
});

describeBackends('discard in a model whose layers share a cache', (open) => {
  const [first, second] = [rope, { ...rope, interleaved: true }];

  test.each([
    ['each decoder layer', [null, first, second, null]],
    ['each cache', [first, second]],
  ])('takes a RoPE for %s', (_, ropes) => {
    const device = open();
    const subjects = [1, 2].map((seed) => filled(device, { ...HEADS, dtype: 'f32' }, 8, seed));
    const layers = subjects.map(({ cache }) => cache);
    using model = new ModelCache(layers, { decoderLayers: [null, 0, 1, 0] });
    model.discard(0, 3, { rope: ropes });
    [first, second].forEach((own, i) => {
      const wanted = subjects[i].keys.slice(3).flatMap((key) => turned(key, 64, own, -3));
      expect(maxError(tokensIn(layers[i]).keys.flat(), wanted)).toBeLessThan(1e-6);
    });
  });
});
