import { KVCache } from 'metal-kv';
import { describeBackends } from '../support/devices';
import { expectError } from '../support/errors';
import { chunks, range } from '../support/lists';
import { build } from '../support/plans';
import { seeded } from '../support/random';
import { attendToken, turned } from '../support/reference';
import { maxError, randomInput, take, zeros } from '../support/values';
import { filled, ropeOf } from './helpers';

const HEADS = { kvHeads: 2, headDim: 64, dtype: 'f32' };
const QUERY_HEADS = 4;

/** Attends the last `count` tokens, and gives the error against `reference(query, position)`. */
function errorOf(cache, count, options, reference) {
  const queries = randomInput([1, count, QUERY_HEADS, 64], seeded(count));
  const wanted = chunks(queries.data, QUERY_HEADS * 64).flatMap((query, i) =>
    reference(query, cache.offset - count + i),
  );
  return maxError(take(cache.attend(queries, options)), wanted);
}

describeBackends('attention', (open) => {
  test.each([1, 5, 70])('of %i queries adds ALiBi after the cap', (count) => {
    using subject = filled(open(), HEADS, 200);
    const options = { alibiSlopes: [0.5, 0.25, 0.01, 0], softcap: 0.5 };
    const reference = (query, p) =>
      attendToken(query, subject.keys.slice(0, p + 1), subject.values.slice(0, p + 1), {
        ...HEADS,
        ...options,
        distances: range(-p, 1),
      });
    expect(errorOf(subject.cache, count, options, reference)).toBeLessThan(1e-5);
  });

  test.each([1, 5, 70])('of %i queries stays within their chunks', (count) => {
    using subject = filled(open(), { ...HEADS, chunkSize: 48 }, 195);
    const reference = (query, p) => {
      const inChunk = (tokens) => tokens.slice(p - (p % 48), p + 1);
      return attendToken(query, inChunk(subject.keys), inChunk(subject.values), HEADS);
    };
    expect(errorOf(subject.cache, count, {}, reference)).toBeLessThan(1e-5);
    expect(subject.cache.effectiveLength).toBe(3);
  });

  test.each([
    [1, 20_000],
    [5, 20_000],
    [70, 90],
  ])('of %i queries at %i sees sinks right before each window', (count, length) => {
    using subject = filled(open(), { ...HEADS, window: 40, sinks: 4 }, length);
    const rope = ropeOf(64);
    const reference = (query, p) => {
      const first = Math.max(4, p - 39);
      const sinks = subject.keys.slice(0, 4).map((key) => turned(key, 64, rope, first - 4));
      const keys = [...sinks, ...subject.keys.slice(first, p + 1)];
      const values = [...subject.values.slice(0, 4), ...subject.values.slice(first, p + 1)];
      return attendToken(query, keys, values, HEADS);
    };
    expect(errorOf(subject.cache, count, { rope }, reference)).toBeLessThan(1e-5);
    expect(errorOf(subject.cache, count, { rope: null }, reference)).toBeGreaterThan(1e-3);
  });

  test('can be causal in a step with spans', () => {
    using cache = new KVCache(open(), HEADS);
    using step = cache.beginStep({ lengths: [6], bidirectional: [{ row: 0, start: 1, end: 5 }] });
    const input = randomInput([1, 6, 2, 64], seeded(1));
    cache.append(input, input);
    const tokens = chunks(input.data, 128);
    const reference = (query, p) =>
      attendToken(query, tokens.slice(0, p + 1), tokens.slice(0, p + 1), HEADS);
    expect(errorOf(cache, 6, { causal: true }, reference)).toBeLessThan(1e-5);
    expect(errorOf(cache, 6, {}, reference)).toBeGreaterThan(1e-3);
    step.commit();
  });

  test('in chunks holds no more memory than a window', () => {
    const peaks = ['chunkSize', 'window'].map((option) => {
      const device = open();
      using cache = new KVCache(device, { ...HEADS, [option]: 64 });
      const used = range(0, 300).map(() => {
        cache.append(zeros(1, 1, 2, 64), zeros(1, 1, 2, 64));
        return device.memory().usedBytes;
      });
      return Math.max(...used);
    });
    expect(peaks[0]).toBe(peaks[1]);
  });

  test('refuses options that do not fit', () => {
    const device = open();
    using subject = filled(device, HEADS, 2);
    const attend = (options) => () => subject.cache.attend(zeros(1, 1, 4, 64), options);
    expectError(attend({ alibiSlopes: [1, 2] }), 'ERR_SHAPE_MISMATCH', /alibiSlopes/);
    const alibiSlopes = Float64Array.of(1, NaN, 1, 1);
    expectError(attend({ alibiSlopes }), 'ERR_INVALID_ARGUMENT', /finite.*alibiSlopes\[1\]/);
    expectError(attend({ rope: ropeOf(128) }), 'ERR_SHAPE_MISMATCH', /rope\.frequencies/);
    expectError(attend({ rope: false }), 'ERR_INVALID_ARGUMENT', /rope/);
    const create = (options) => () => new KVCache(device, { ...HEADS, ...options });
    expectError(create({ chunkSize: 8, window: 9 }), 'ERR_INVALID_ARGUMENT', /beside a window/);
    expectError(create({ chunkSize: 8, sinks: 1 }), 'ERR_INVALID_ARGUMENT', /sinks/);
    expectError(create({ chunkSize: 0 }), 'ERR_INVALID_ARGUMENT', /chunkSize/);
  });

  test('has caches that say their kind', () => {
    const plans = [
      { kind: 'kv', ...HEADS },
      { kind: 'mla', kvLoraRank: 1, ropeHeadDim: 1 },
      { kind: 'hidden', width: 1 },
      { kind: 'recurrent', shapes: [[1]] },
    ];
    using model = build(open(), plans);
    expect([model, ...model.layers].map(({ kind }) => kind)).toEqual([
      'model',
      ...plans.map(({ kind }) => kind),
    ]);
  });
});
