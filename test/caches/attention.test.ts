import { KVCache } from 'metal-kv';
import { filled, meansSeen, tinyCache, write } from '../support/counting';
import { describeBackends, trackDevices } from '../support/devices';
import { expectError } from '../support/errors';
import { chunks, range } from '../support/lists';
import { seeded } from '../support/random';
import { attendToken, stored } from '../support/reference';
import { maxError, randomInput, take } from '../support/values';

describeBackends('attention', (open) => {
  /** The largest error of the last `count` queries over `tokens` random tokens. */
  function errorOf({ tokens, count = 1, group = 1, attend = {}, device = {}, ...geometry }) {
    const random = seeded(tokens);
    using cache = new KVCache(open(device), geometry);
    const { kvHeads, headDim, valueDim, window = Infinity, sinks } = cache;
    const inputs = [headDim, valueDim].map((dim) => randomInput([1, tokens, kvHeads, dim], random));
    const queries = randomInput([1, count, kvHeads * group, headDim], random);
    cache.append(...inputs);
    const actual = take(cache.attend(queries, attend));

    const [keys, values] = [cache.dtype, cache.valueDtype].map((dtype, i) =>
      chunks(stored(inputs[i].data, dtype, cache), inputs[i].data.length / tokens),
    );
    const expected = chunks(queries.data, queries.data.length / count).flatMap((query, i) => {
      const position = tokens - count + i;
      const seen = (_, at) => at <= position && (at < sinks || at > position - window);
      return attendToken(query, keys.filter(seen), values.filter(seen), {
        kvHeads,
        headDim,
        ...attend,
      });
    });
    return maxError(actual, expected);
  }

  describe.each(['f32', 'f16', 'bf16', 'q8', 'q4'])('%s', (dtype) => {
    test.each([
      ['decode', { tokens: 700, kvHeads: 2, headDim: 128, group: 4 }],
      ['prefill', { tokens: 90, count: 41, kvHeads: 2, headDim: 64, group: 2 }],
    ])('%s is within 1e-4 of float64', (_, work) => {
      expect(errorOf({ dtype, ...work })).toBeLessThan(1e-4);
    });
  });

  test.each([
    { tokens: 1, kvHeads: 1, headDim: 1 },
    { tokens: 33, count: 33, kvHeads: 3, headDim: 7, valueDim: 13, group: 3 },
    { tokens: 100, kvHeads: 1, headDim: 80, group: 71 },
    { tokens: 70, count: 3, kvHeads: 2, headDim: 192, valueDim: 128, group: 8 },
    { tokens: 65, kvHeads: 2, headDim: 256, group: 5 },
    { tokens: 9, count: 2, kvHeads: 1, headDim: 4096, group: 2 },
    { tokens: 5000, kvHeads: 1, headDim: 32, group: 2 },
    { tokens: 1500, count: 2, kvHeads: 1, headDim: 64, contiguous: true, maxTokens: 2000 },
    { tokens: 200, count: 70, kvHeads: 1, headDim: 32, window: 50, sinks: 4, group: 2 },
    { tokens: 200, count: 17, kvHeads: 2, headDim: 32, window: 50, sinks: 4, contiguous: true },
    {
      tokens: 80,
      kvHeads: 2,
      headDim: 128,
      dtype: 'q8',
      valueDtype: 'q4',
      groupSize: 32,
      scaleDtype: 'bf16',
    },
    {
      tokens: 80,
      count: 9,
      kvHeads: 1,
      headDim: 128,
      dtype: 'f16',
      valueDtype: 'q8',
      groupSize: 128,
    },
    { tokens: 50, count: 5, kvHeads: 1, headDim: 16, group: 2, attend: { scale: 2, softcap: 1.5 } },
    {
      tokens: 50,
      count: 5,
      kvHeads: 1,
      headDim: 16,
      group: 3,
      attend: { sinkLogits: [4, -1, -Infinity] },
    },
    {
      tokens: 600,
      kvHeads: 1,
      headDim: 16,
      group: 2,
      attend: { sinkLogits: Float32Array.of(6, 200) },
    },
    { tokens: 300, count: 64, kvHeads: 2, headDim: 32, group: 2, device: { memoryLimit: 2 ** 19 } },
  ])('%j is within 1e-4 of float64', (work) => {
    expect(errorOf(work)).toBeLessThan(1e-4);
  });

  test('huge logits do not overflow', () => {
    using cache = filled(open(), 40);
    expect(take(cache.attend({ data: [1e30, -1e30], shape: [1, 1, 2, 1] }))).toEqual(
      [-39, 0].map((x) => expect.closeTo(x)),
    );
  });

  test.each([0, 1, 2, 3])('an infinite score of head %i stays in that head', (bad) => {
    using cache = new KVCache(open(), { kvHeads: 1, headDim: 2, valueDim: 1 });
    const keys = range(0, 256).flatMap((at) => [1, at === 200 ? 100 : 0]);
    cache.append(Float32Array.from(keys), Float32Array.from(range(0, 256)));
    const data = range(0, 4).flatMap((head) => (head === bad ? [Infinity, 0] : [0, 1]));
    const out = take(cache.attend({ data, shape: [1, 1, 4, 2] }, { scale: 1 }));
    expect(out.toSpliced(bad, 1)).toEqual(Array(3).fill(expect.closeTo(200)));
  });

  test('neither stale tokens nor later ones reach a result', () => {
    using cache = tinyCache(open());
    write(cache, new Array(64).fill(NaN));
    cache.rewind(0);
    write(cache, [1, 3, Infinity]);
    expect(meansSeen(cache, 3)[0].slice(0, 2)).toEqual([1, 2]);
    cache.trim(1);
    expect(meansSeen(cache, 1)).toEqual([[2]]);
  });

  test('it fills the tensor given as out, and allocates nothing', () => {
    const device = open();
    using cache = filled(device, 3);
    using out = device.tensor([NaN], [1, 1, 1, 1]);
    const before = device.memory();
    expect(cache.attend({ data: [0], shape: [1, 1, 1, 1] }, { out })).toBe(out);
    expect(out.toFloat32Array()[0]).toBeCloseTo(-1);
    expect(device.memory()).toEqual(before);
  });

  test('a paged ring attends its last chunk until it next changes', () => {
    using cache = filled(open(), 100, { window: 2, rewindSlack: 1 });
    expect(meansSeen(cache, 100)).toEqual([[0, ...range(0, 99).map((label) => label + 0.5)]]);
    write(cache, [100]);
    expectError(() => meansSeen(cache, 3), 'ERR_OUT_OF_RANGE', /at most 2 queries, received 3/);
  });

  test('a wrapped contiguous ring says how many queries it can attend', () => {
    using cache = filled(open(), 100, { window: 4, rewindSlack: 2, contiguous: true });
    expect(meansSeen(cache, 3)).toEqual([[95.5, 96.5, 97.5]]);
    expectError(
      () => meansSeen(cache, 4),
      'ERR_OUT_OF_RANGE',
      /at most 3 queries.*rewindSlack \+ 1/,
    );
  });
});

describe('a long row on one thread', () => {
  const open = trackDevices();

  test.each([17, 19, 21])('counts its weak tokens after one with a logit of %i', (logit) => {
    const [tokens, kvHeads, headDim] = [65_536, 8, 128];
    using cache = new KVCache(open('cpu', { threads: 1 }), { kvHeads, headDim });
    const keys = new Float32Array(1024 * kvHeads * headDim);
    const values = keys.map(() => 1);
    cache.append(keys.with(0, logit), values);
    while (cache.offset < tokens) cache.append(keys, values);
    const data = new Float32Array(kvHeads * headDim).with(0, 1);
    const [mean] = take(cache.attend({ data, shape: [1, 1, kvHeads, headDim] }, { scale: 1 }));
    expect(Math.abs(mean - 1)).toBeLessThan(1e-4);
  });
});
