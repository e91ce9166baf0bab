// The edges of the attention and top-k kernels, and of the plans that feed them.

import { KVCache, MLACache } from 'metal-kv';
import { describeMetal, describeSimulated, simulator } from '../support/devices';
import { expectError } from '../support/errors';
import { chunks } from '../support/lists';
import { seeded } from '../support/random';
import { attendHead } from '../support/reference';
import { exactInput, KiB, maxError, MiB, randomInput, take, wholeInput } from '../support/values';
import { attendRandom, observe } from './harness';

const sinkLogits = [0.5, -1, 3, 0];

const SHAPES = [
  { lengths: [1, 0, 130, 64, 65], kvHeads: 2, heads: 2, headDim: 4 },
  { lengths: [700], kvHeads: 1, heads: 7, headDim: 80, dtype: 'bf16' },
  { lengths: [150], kvHeads: 2, heads: 16, headDim: 256, valueDim: 132, dtype: 'f32' },
  { lengths: [150], kvHeads: 1, heads: 4, headDim: 128, dtype: 'q4', valueDtype: 'q8' },
  {
    lengths: [400],
    kvHeads: 2,
    heads: 4,
    headDim: 32,
    window: 150,
    sinks: 3,
    extras: { sinkLogits },
  },
  { lengths: [75], kvHeads: 1, heads: 7, headDim: 64, dtype: 'q8', valueDtype: 'q4' },
  { lengths: [75], queries: 8, kvHeads: 1, heads: 4, headDim: 128, dtype: 'q4' },
  { lengths: [45], queries: 3, kvHeads: 2, heads: 14, headDim: 96, dtype: 'f32' },
  { lengths: [45], queries: 5, kvHeads: 1, heads: 3, headDim: 192, valueDim: 128, dtype: 'q8' },
  { lengths: [40], queries: 9, kvHeads: 1, heads: 2, headDim: 8, valueDim: 328 },
  { lengths: [90], kvHeads: 1, heads: 71, headDim: 67, extras: { softcap: 0.5 } },
  { lengths: [70], kvHeads: 1, heads: 1, headDim: 3, valueDim: 1100 },
  { lengths: [100, 7], queries: 45, kvHeads: 2, heads: 6, headDim: 64, dtype: 'q8' },
  {
    lengths: [300],
    queries: 9,
    kvHeads: 1,
    heads: 4,
    headDim: 8,
    window: 99,
    sinks: 2,
    extras: { sinkLogits },
  },
];

/** Index keys and queries are small whole numbers, so that scores are exact, and many are tied. */
function selectAmongTies(device, { tokens, queries, heads, k }) {
  const random = seeded(5);
  const whole = (shape) => wholeInput(shape, random, 2);
  using cache = new MLACache(device, { kvLoraRank: 9, ropeHeadDim: 2, dsa: { headDim: 3 } });
  const keys = whole([2, tokens, 3]);
  keys.data[3] = NaN;
  cache.append(randomInput([2, tokens, 9], random), randomInput([2, tokens, 2], random), keys);
  using indices = cache.selectTopK(whole([2, queries, heads, 3]), whole([2, queries, heads]), k);
  const [latent, rope] = [9, 2].map((dim) => randomInput([2, queries, 3, dim], random));
  return {
    indices: indices.readInto(new Int32Array(2 * queries * k)),
    out: take(cache.attend(latent, rope, { scale: 1, indices })),
  };
}

function expectLikeCpu(open, shape, options = {}) {
  const expected = attendRandom(open({}, 'cpu'), shape);
  expect(maxError(attendRandom(open(options), shape), expected)).toBeLessThan(1e-5);
}

function expectTopKLikeCpu(open, shape, options = {}) {
  const actual = selectAmongTies(open(options), shape);
  const expected = selectAmongTies(open({}, 'cpu'), shape);
  expect(actual.indices).toEqual(expected.indices);
  expect(maxError(actual.out, expected.out)).toBeLessThan(1e-5);
}

describeMetal('attention on Metal', (open) => {
  test.each([1, 2, 9])('is within 1e-4 of float64 for %i queries over 4,096 tokens', (queries) => {
    const random = seeded(4);
    const [tokens, dim] = [4096, 128];
    const [keys, values] = [0, 1].map(() => exactInput([1, tokens, 1, dim], random));
    const query = randomInput([1, queries, 1, dim], random);
    using cache = new KVCache(open(), { kvHeads: 1, headDim: dim });
    cache.append(keys, values);

    const last = Array.from(query.data.subarray(-dim));
    const expected = attendHead(last, chunks(keys.data, dim), chunks(values.data, dim), {
      scale: 1,
    });
    const actual = take(cache.attend(query, { scale: 1 })).slice(-dim);
    expect(maxError(actual, expected)).toBeLessThan(1e-4);
  });

  test.each(SHAPES)('equals the CPU for %j', (shape) => expectLikeCpu(open, shape));

  test.each([1, 20])('reaches more buffers than slots with %i queries', (queries) => {
    const lengths = Array.from({ length: 60 }, (_, row) => (row * 7) % 80);
    const options = { kvHeads: 1, headDim: 8, contiguous: true, maxTokens: 80 };
    expectLikeCpu(open, { ...options, lengths, queries, heads: 4, extras: { sinkLogits } });
  });

  test.each([1, 150])('carries %i queries from pass to pass in the least workspace', (queries) => {
    const shape = { lengths: [420], queries, kvHeads: 1, heads: 4, headDim: 4 };
    const options = { pageTokens: 1, memoryLimit: 256 * KiB };
    expectLikeCpu(open, { ...shape, extras: { sinkLogits } }, options);
    expectLikeCpu(open, { ...shape, window: 200, sinks: 2 }, options);
  });

  test.each([NaN, Infinity])('keeps %d in later and stale tokens from every query', (poison) => {
    using cache = new KVCache(open(), { kvHeads: 1, headDim: 4, dtype: 'f32' });
    const tokens = new Float32Array(4 * 8).fill(0.5).fill(poison, 4 * 5);
    const queries = (count) => randomInput([1, count, 1, 4], seeded(6));
    cache.append(tokens, tokens);
    const earlier = take(cache.attend(queries(8))).slice(0, 20);
    expect(maxError(earlier, Array(20).fill(0.5))).toBeLessThan(1e-6);
    cache.trim(3);
    expect(maxError(take(cache.attend(queries(1))), Array(4).fill(0.5))).toBeLessThan(1e-6);
  });
});

describeMetal('top-k on Metal', (open) => {
  test.each([
    { tokens: 12, queries: 12, heads: 2, k: 5 },
    { tokens: 40, queries: 1, heads: 1, k: 64 },
    { tokens: 1500, queries: 2, heads: 35, k: 300 },
    { tokens: 4097, queries: 2, heads: 1, k: 2048 },
    { tokens: 10500, queries: 1, heads: 1, k: 4200 },
  ])('breaks ties as the CPU does for %j', (shape) => expectTopKLikeCpu(open, shape));

  test('works through passes, a few queries at a time, in a small workspace', () => {
    const shape = { tokens: 300, queries: 7, heads: 4, k: 100 };
    expectTopKLikeCpu(open, shape, { pageTokens: 1, memoryLimit: 500 * KiB });
  });

  test('refuses a row whose candidates do not fit, and then goes on', () => {
    const device = open({ memoryLimit: 256 * KiB });
    using cache = new MLACache(device, { kvLoraRank: 1, ropeHeadDim: 1, dsa: { headDim: 1 } });
    const ramp = Float32Array.from({ length: 1100 }, (_, i) => i);
    cache.append(ramp, ramp, ramp);
    const one = (shape) => ({ data: Float32Array.of(1), shape });
    const select = () => cache.selectTopK(one([1, 1, 1, 1]), one([1, 1, 1]), 1);
    expectError(select, 'ERR_OUT_OF_MEMORY', /1100 tokens needs 8800 bytes/);
    cache.rewind(1000);
    using best = select();
    expect(best.readInto(new Int32Array(1))[0]).toBe(999);
  });
});

describeSimulated('attention on other GPUs', (open) => {
  test.each([
    { brokenSimd: true },
    { scatteredLanes: true },
    { simdWidth: 16, maxThreadsPerPipeline: 96 },
    { simdWidth: 64 },
    { maxThreadsPerPipeline: 32, profile: 'paravirtual' },
    { matrices: 'reordered' },
  ])('is right with %j', (settings) => {
    simulator.configure(settings);
    const devices = { metal: open(), cpu: open({}, 'cpu') };
    const same = (_, backend = 'metal') => devices[backend];
    for (const shape of SHAPES) expectLikeCpu(same, shape);
    expectTopKLikeCpu(same, { tokens: 200, queries: 2, heads: 35, k: 20 });
  });
});

describeSimulated('the table buffer', (open) => {
  test('is reused only after the work that reads it has ended', () => {
    // Each attend has a table of about 16 KB, and the buffer has 64 KiB.
    const device = open({ pageTokens: 1, memoryLimit: 2 * MiB });
    using cache = new KVCache(device, { kvHeads: 1, headDim: 4, dtype: 'f32' });
    const ramp = Float32Array.from({ length: 4 * 500 }, (_, i) => i >> 2);
    cache.append(ramp, ramp);
    using query = device.tensor(new Float32Array(4), [1, 1, 1, 4]);

    // Each fork ends with its own page, so no two tables are the same.
    const outs = [];
    const forks = Array.from({ length: 20 }, (_, i) => {
      const fork = cache.fork();
      const marker = new Float32Array(4).fill(501 * i);
      fork.append(marker, marker);
      return fork;
    });
    const { commandBuffers } = observe(device, () => {
      for (const fork of forks) outs.push(fork.attend(query));
    });
    const means = forks.map((_, i) => (499 * 250) / 501 + i);
    expect(
      maxError(
        outs.map((out) => take(out)[0]),
        means,
      ),
    ).toBeLessThan(1e-3);
    expect(commandBuffers).toBeGreaterThan(3);
    for (const fork of forks) fork.dispose();
  });
});
