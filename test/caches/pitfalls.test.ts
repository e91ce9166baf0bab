// Faults that users have reported against other KV caches.

import { KVCache, ModelCache, PrefixCache } from 'metal-kv';
import { filled, labels, meansSeen, tinyCache, write } from '../support/counting';
import { describeBackends } from '../support/devices';
import { expectError } from '../support/errors';
import { range } from '../support/lists';
import { MapStore } from '../support/stores';
import { MiB } from '../support/values';

describeBackends('faults of other caches', (open) => {
  test.each([false, true])('a rollback reaches a wrapped ring (contiguous: %s)', (contiguous) => {
    const device = open();
    using model = new ModelCache([tinyCache(device), tinyCache(device, { window: 8, contiguous })]);
    write(model, range(0, 20));
    model.specRoundBegin();
    write(model, range(20, 24));
    model.specRoundRollback(1);
    expect(model.layers.map((layer) => layer.offset)).toEqual([21, 21]);
    expect(model.layers.map((layer) => labels(layer)[0])).toEqual([range(0, 21), range(13, 21)]);
  });

  test.each(['trim', 'rewind'])('%s does not take one row for all of them', (method) => {
    using cache = tinyCache(open());
    write(cache, range(0, 4), range(0, 4));
    expectError(() => cache[method](1, { row: 1 }), 'ERR_INVALID_ARGUMENT', /a position for each/);
    expect(cache.rowOffsets).toEqual([4, 4]);
  });

  test('a contiguous ring does not rewind into slots that were overwritten', () => {
    using cache = filled(open(), 30, { window: 8, rewindSlack: 0, contiguous: true });
    expect(cache.rewind(10)).toBe(false);
    expect([cache.offset, labels(cache)]).toEqual([30, [range(22, 30)]]);
  });

  test.each([false, true])('slack is used up by rewinds (contiguous: %s)', (contiguous) => {
    using cache = filled(open(), 20, { window: 4, rewindSlack: 3, contiguous });
    expect([cache.rewind(17), cache.rewind(14)]).toEqual([true, false]);
    expect(labels(cache)).toEqual([range(13, 17)]);
  });

  test('a model does not rewind its full layers when a ring cannot follow', () => {
    const device = open();
    using model = new ModelCache([
      tinyCache(device),
      tinyCache(device, { window: 4, rewindSlack: 0 }),
    ]);
    write(model, range(0, 20));
    expect(model.rewind(10)).toBe(false);
    expect(model.layers.map((layer) => layer.offset)).toEqual([20, 20]);
  });

  test('the first query of a chunk sees its whole window', () => {
    using cache = tinyCache(open(), { window: 4, rewindSlack: 0 });
    for (const label of range(0, 6)) write(cache, [label]);
    write(cache, [6, 7, 8]);
    expect(labels(cache, { queries: 3 })).toEqual([range(3, 9)]);
    expect(Array.from(cache.makeMask(3).data.slice(0, 6))).toEqual([1, 1, 1, 1, 0, 0]);
    expect(meansSeen(cache, 3)).toEqual([[4.5, 5.5, 6.5]]);
  });

  test('merged rings keep their own offsets and windows', () => {
    const device = open();
    using long = filled(device, 311, { window: 128 });
    using short = filled(device, 60, { window: 128 });
    using batch = long.makeEmptyBatch();
    batch.mergeRows([long, short]);
    expect(batch.rowOffsets).toEqual([311, 60]);
    expect(labels(batch)).toEqual([range(183, 311), range(0, 60)]);
  });

  test('merged rows go on from their own positions', () => {
    const device = open();
    using batch = filled(device, 30);
    using other = filled(device, 25);
    batch.mergeRows([other]);
    expect([batch.rowOffsets, batch.leftPad]).toEqual([
      [30, 25],
      [0, 5],
    ]);
    write(batch, [30], [25]);
    expect(labels(batch)).toEqual([range(0, 31), range(0, 26)]);
  });

  test('left padding is never stored or seen, whatever it holds', () => {
    using cache = tinyCache(open());
    cache.preparePrefill({ lengths: [1, 4], leftPadding: [3, 0] });
    write(cache, [NaN, Infinity, NaN, 7], [1, 2, 3, 4]);
    expect(meansSeen(cache, 4)).toEqual([
      [0, 0, 0, 7],
      [1, 1.5, 2, 2.5],
    ]);
    cache.finalizePrefill();
    write(cache, [9], [5]);
    expect(Array.from(cache.makeMask(1).data)).toEqual([0, 0, 0, 1, 1, 1, 1, 1, 1, 1]);
    expect(meansSeen(cache, 1)).toEqual([[8], [3]]);
  });

  test('a chunk that is all padding attends to zeros', () => {
    using cache = tinyCache(open());
    cache.preparePrefill({ lengths: [1, 0], leftPadding: [2, 0] });
    write(cache, [NaN, NaN], [NaN, NaN]);
    expect(meansSeen(cache, 2).flat()).toEqual([0, 0, 0, 0]);
  });

  test('a small snapshot does not keep a big cache alive', () => {
    const device = open();
    const snapshots = range(0, 100).map(() => {
      using cache = filled(device, 2048);
      return cache.snapshot(2045);
    });
    const page = 32 * 8;
    expect(snapshots.map((snapshot) => snapshot.byteLength)).toEqual(snapshots.map(() => page));
    expect(device.memory().usedBytes).toBe(100 * page);
    for (const snapshot of snapshots) snapshot.dispose();
  });

  test('prefixes make way for a live request', async () => {
    const device = open({ memoryLimit: 64 * MiB });
    const geometry = { kvHeads: 8, headDim: 64, dtype: 'f32' };
    const oneMiB = new Float32Array(256 * 8 * 64);
    using prefixes = new PrefixCache(device, { maxBytes: 40 * MiB, namespace: 'model' });
    for (const prompt of range(0, 40)) {
      using cache = new KVCache(device, geometry);
      cache.append(oneMiB, oneMiB);
      await prefixes.insert(cache, new Array(256).fill(prompt));
    }
    expect(prefixes.stats()).toMatchObject({ bytes: 40 * MiB, evictions: 0 });

    using live = new KVCache(device, geometry);
    for (let i = 0; i < 40; i++) live.append(oneMiB, oneMiB);
    expect(live.byteLength).toBe(40 * MiB);
    expect(device.memory().reservedBytes).toBeLessThanOrEqual(64 * MiB);
    // No more were evicted than had to be, and the oldest went first.
    expect(prefixes.stats().bytes).toBeGreaterThanOrEqual(16 * MiB);
    const reusable = async (prompt) =>
      (await prefixes.match(live, new Array(257).fill(prompt))).reusable;
    expect([await reusable(0), await reusable(39)]).toEqual([0, 256]);
  });

  test('state never crosses a dtype, a namespace or a salt', async () => {
    const device = open();
    using f16 = filled(device, 8, { dtype: 'f16' });
    using bf16 = tinyCache(device, { dtype: 'bf16' });
    using snapshot = f16.snapshot();
    expectError(() => bf16.restore(snapshot), 'ERR_INCOMPATIBLE', /bf16.*f16/);
    expectError(() => bf16.mergeRows([f16]), 'ERR_INCOMPATIBLE');

    // Two prefix caches have only a store in common.
    const store = new MapStore();
    using prefixes = new PrefixCache(device, { maxBytes: MiB, namespace: 'a', store });
    using sameModel = new PrefixCache(device, { maxBytes: MiB, namespace: 'a', store });
    using otherModel = new PrefixCache(device, { maxBytes: MiB, namespace: 'b', store });
    using target = f16.makeEmptyBatch();
    const tokens = range(0, 9);
    await prefixes.insert(f16, tokens, { salt: 'tenant' });
    await prefixes.flush();
    expect([
      await prefixes.restore(bf16, tokens, { salt: 'tenant' }),
      await otherModel.restore(target, tokens, { salt: 'tenant' }),
      await prefixes.restore(target, tokens, { salt: 'another' }),
      await prefixes.restore(target, tokens, { salt: '' }),
      await prefixes.restore(target, tokens),
      await prefixes.restore(target, tokens, { salt: 'tenant' }),
      await sameModel.restore(target, tokens, { salt: 'tenant' }),
    ]).toEqual([0, 0, 0, 0, 0, 8, 8]);
  });
});
