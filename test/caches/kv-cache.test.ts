import { KVCache } from 'metal-kv';
import { filled, labels, tinyCache, write } from '../support/counting';
import { describeBackends } from '../support/devices';
import { expectError } from '../support/errors';
import { range } from '../support/lists';
import { take } from '../support/values';

/** The f32 key and value at a location. */
const at = ({ buffer, keyOffset, valueOffset }) =>
  [keyOffset, valueOffset].map((offset) => buffer.readInto(new Float32Array(1), offset)[0]);

describeBackends('KVCache', (open) => {
  test('its options read back, with their defaults, and cannot be changed', () => {
    using cache = new KVCache(open(), { kvHeads: 8, headDim: 128 });
    expect(cache).toMatchObject({
      kvHeads: 8,
      headDim: 128,
      valueDim: 128,
      dtype: 'f16',
      valueDtype: 'f16',
      groupSize: 64,
      window: undefined,
      sinks: 0,
      rewindSlack: 16,
      maxTokens: undefined,
      contiguous: false,
      offset: 0,
      batchSize: 0,
      rowOffsets: [],
      leftPad: [],
      byteLength: 0,
    });
    expect(() => (cache.kvHeads = 4)).toThrow(/read only/);
  });

  test('sizes are logical, and a ring stops growing', () => {
    const device = open();
    using full = filled(device, 100);
    using ring = filled(device, 100, { window: 8, sinks: 2, rewindSlack: 3 });
    const sizes = (cache) => [
      cache.bytesPerToken(),
      cache.byteLength,
      cache.projectedBytes(5),
      cache.projectedBytes(1000),
      cache.effectiveLength,
    ];
    expect(sizes(full)).toEqual([8, 800, 40, 8000, 100]);
    expect(sizes(ring)).toEqual([8, 104, 40, 104, 10]);
  });

  test("a bare Float32Array is shared out among the cache's rows", () => {
    using cache = tinyCache(open());
    cache.initialize(2, 10);
    cache.append(Float32Array.of(1, 2, 3, 4), new Float32Array(4));
    expect(labels(cache)).toEqual([
      [1, 2],
      [3, 4],
    ]);
    expectError(
      () => cache.append(new Float32Array(3), new Float32Array(3)),
      'ERR_SHAPE_MISMATCH',
      /multiple of 2/,
    );
  });

  test('an append of no tokens changes nothing', () => {
    using cache = filled(open(), 2);
    write(cache, []);
    expect(labels(cache)).toEqual([[0, 1]]);
  });

  test('reset keeps the batch and the bound, and clear keeps nothing', () => {
    using cache = tinyCache(open());
    cache.initialize(2, 3);
    write(cache, [1, 2, 3], [4, 5, 6]);
    cache.reset();
    expect(cache.rowOffsets).toEqual([0, 0]);
    expectError(() => cache.fetch(), 'ERR_STATE', /empty/);
    expectError(
      () => write(cache, range(0, 4), range(0, 4)),
      'ERR_CAPACITY',
      /4 tokens.*bound of 3/,
    );
    cache.clear();
    write(cache, range(0, 4));
    expect(cache.rowOffsets).toEqual([4]);
  });

  test('fetch gives positions from a start, in a layout and type, into given tensors', () => {
    const device = open();
    using cache = new KVCache(device, { kvHeads: 2, headDim: 1 });
    cache.append(Float32Array.from(range(0, 6)), Float32Array.from(range(10, 16)));
    using first = cache.fetch({ start: 1, layout: 'BHTD', dtype: 'f32' });
    expect(first.keys).toMatchObject({ shape: [1, 2, 2, 1], dtype: 'f32' });
    expect(Array.from(first.values.toFloat32Array())).toEqual([12, 14, 13, 15]);
    using again = cache.fetch({ start: 1, out: first });
    expect(again.keys).toBe(first.keys);
    expect(take(again.keys)).toEqual([2, 3, 4, 5]);
    using nothing = cache.fetch({ start: 3 });
    expect(nothing.keys).toMatchObject({ shape: [1, 0, 2, 1], dtype: 'f16' });
  });

  test('disposing a fetch disposes the tensors that it made, and no others', () => {
    const device = open();
    using cache = new KVCache(device, { kvHeads: 1, headDim: 1 });
    using keys = device.tensor([0], [1, 1, 1, 1]);
    cache.append(keys, keys);
    const fetched = cache.fetch({ out: { keys } });
    fetched.dispose();
    expect([fetched.keys.disposed, fetched.values.disposed]).toEqual([false, true]);
  });

  test('appendAndFetch gives all that the new tokens see, or does neither', () => {
    const device = open();
    const ring = { window: 3, sinks: 1, rewindSlack: 1 };
    const chunk = Float32Array.of(10, 11, 12);
    using paged = filled(device, 10, ring);
    using fetched = paged.appendAndFetch(chunk, chunk);
    expect(take(fetched.keys)).toEqual([0, 8, 9, 10, 11, 12]);
    using contiguous = filled(device, 10, { ...ring, contiguous: true });
    expectError(() => contiguous.appendAndFetch(chunk, chunk), 'ERR_OUT_OF_RANGE');
    expect(labels(contiguous)).toEqual([[0, 7, 8, 9]]);
  });

  test('a mask can narrow the window', () => {
    using cache = filled(open(), 4);
    const { data, shape } = cache.makeMask(2, { window: 2 });
    expect([shape, data.join('')]).toEqual([[1, 2, 4], '01100011']);
  });

  test('store overwrites a held position or extends the fill, and no fork sees it', () => {
    const device = open();
    using cache = filled(device, 3);
    using fork = cache.fork();
    using source = device.tensor([50, 60, 70], [3]);
    const token = { key: source, value: source, valueOffset: 8 };
    cache.store({ ...token, keyOffset: 4, position: 1 });
    cache.store({ ...token, position: 3 });
    expect([labels(cache), labels(fork), at(cache.locate(3))]).toEqual([
      [[0, 60, 2, 50]],
      [[0, 1, 2]],
      [50, 70],
    ]);
    expectError(() => cache.store({ ...token, position: 5 }), 'ERR_OUT_OF_RANGE', /position/);
    expectError(() => cache.store({ ...token, position: 0, row: 1 }), 'ERR_OUT_OF_RANGE', /row/);
    expectError(
      () => cache.store({ ...token, position: 0, keyOffset: 12 }),
      'ERR_OUT_OF_RANGE',
      /keyOffset/,
    );
    expectError(
      () => cache.store({ ...token, position: 0, keyOffset: 2 }),
      'ERR_INVALID_ARGUMENT',
      /multiple of 4/,
    );
    expectError(
      () => cache.store({ ...token, key: Float32Array.of(1), position: 0 }),
      'ERR_INVALID_ARGUMENT',
      /Tensor/,
    );
  });

  test('locate and pageTable point at the tokens that a ring holds', () => {
    using cache = filled(open({ pageTokens: 4 }), 19, { window: 5, sinks: 2, rewindSlack: 0 });
    write(cache, [19]);
    expect([at(cache.locate(1)), at(cache.locate(17))]).toEqual([
      [1, -1],
      [17, -17],
    ]);
    expect(cache.pageTable().map((entry) => [entry.position, entry.count, at(entry)[0]])).toEqual([
      [0, 2, 0],
      [15, 1, 15],
      [16, 4, 16],
    ]);
    for (const gone of [-1, 2, 14, 20]) expectError(() => cache.locate(gone), 'ERR_OUT_OF_RANGE');
  });

  test('a contiguous row is keys then values in one buffer that never moves', () => {
    using cache = new KVCache(open(), { kvHeads: 2, headDim: 4, valueDim: 2, contiguous: true });
    const append = (tokens) =>
      cache.append(new Float32Array(8 * tokens), new Float32Array(4 * tokens));
    expectError(() => append(1), 'ERR_STATE', /token bound/);
    cache.initialize(1, 100);
    append(8);
    const { buffer, ...offsets } = cache.locate(7);
    expect(offsets).toEqual({ keyOffset: 7 * 16, valueOffset: 100 * 16 + 7 * 8 });
    using snapshot = cache.snapshot();
    for (const change of [
      () => cache.reset(),
      () => cache.initialize(1, 100),
      () => cache.restore(snapshot),
    ]) {
      change();
      append(50);
      expect(cache.locate(0).buffer).toBe(buffer);
    }
  });

  test('a contiguous ring wraps past its sinks', () => {
    using cache = filled(open(), 30, { window: 4, sinks: 2, rewindSlack: 1, contiguous: true });
    const { buffer, keyOffset, valueOffset } = cache.locate(29);
    const slot = 2 + ((29 - 2) % 5);
    expect([keyOffset, valueOffset]).toEqual([slot * 4, 7 * 4 + slot * 4]);
    expect(Array.from(buffer.readInto(new Float32Array(7)))).toEqual([0, 1, 27, 28, 29, 25, 26]);
  });

  test('beginWrite makes private positions, and nothing else happens until commitWrite', () => {
    using cache = filled(open(), 3);
    using fork = cache.fork();
    expectError(() => cache.commitWrite(), 'ERR_STATE', /beginWrite/);
    cache.beginWrite(40);
    expect(cache.locate(2)).not.toEqual(fork.locate(2));
    expect([cache.offset, cache.pageTable().map(({ count }) => count)]).toEqual([3, [32, 11]]);
    for (const call of [
      () => write(cache, [1]),
      () => cache.fork(),
      () => cache.fetch(),
      () => cache.beginWrite(1),
    ]) {
      expectError(call, 'ERR_STATE', /commitWrite/);
    }
    cache.commitWrite();
    expect([cache.offset, labels(cache)[0].slice(0, 3)]).toEqual([43, [0, 1, 2]]);
    cache.beginWrite(100);
    cache.reset();
    expect(cache.device.memory().usedBytes).toBe(32 * 8);
  });

  const RING = { kvHeads: 1, headDim: 1, window: 4, sinks: 1, rewindSlack: 1, contiguous: true };

  test('beginWrite refuses more tokens than a ring has slots', () => {
    using cache = new KVCache(open(), RING);
    const error = expectError(() => cache.beginWrite(7), 'ERR_CAPACITY', /lap .* 5 slots/);
    expect([error.details, cache.batchSize]).toEqual([{ row: 0, bound: 6 }, 0]);
  });

  test('commitWrite captures the scheduled snapshots whose windows are still in the ring', () => {
    using cache = new KVCache(open(), RING);
    write(cache, range(0, 10));
    cache.prepareSnapshots([11, 13]);
    cache.beginWrite(4);
    cache.commitWrite();
    const [overwritten, kept] = cache.takeSnapshots();
    using snapshot = kept;
    expect([overwritten, snapshot.end]).toEqual([null, 13]);
  });

  test('attend refuses heads that are too large for its kernels', () => {
    using cache = new KVCache(open(), { kvHeads: 1, headDim: 4097 });
    const token = { data: new Float32Array(4097), shape: [1, 1, 1, 4097] };
    cache.append(token, token);
    expectError(() => cache.attend(token), 'ERR_UNSUPPORTED', /at most 4096/);
  });
});
