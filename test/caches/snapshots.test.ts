import { Snapshot } from 'metal-kv';
import { filled, labels, tinyCache, write } from '../support/counting';
import { describeBackends } from '../support/devices';
import { expectError } from '../support/errors';
import { range } from '../support/lists';
import { bounds, disposeAll } from './helpers';

describeBackends('snapshots', (open) => {
  test('taking, splitting, merging and restoring copy nothing, even inside a page', () => {
    const device = open();
    using cache = filled(device, 100);
    using other = filled(device, 50, {}, 1000);
    const before = device.stats();
    const [head, tail] = cache.snapshot().split(45);
    expect(other.restore(tail, 90)).toBe(true);
    using whole = Snapshot.merge(head, other.snapshot(45));
    expect(cache.restore(whole)).toBe(true);
    tail.dispose();
    expect(device.stats()).toEqual(before);
    expect(labels(other)).toEqual([[...range(1000, 1045), ...range(45, 90)]]);
    expect([labels(cache), whole.byteLength]).toEqual([[range(0, 90)], 3 * 32 * 8]);
  });

  test('restore refuses a gap and a target past the end, and otherwise rewinds', () => {
    const device = open();
    using source = filled(device, 10);
    using snapshot = source.snapshot(6);
    using cache = filled(device, 5);
    expect([cache.restore(snapshot), source.restore(snapshot, 11), cache.offset]).toEqual([
      false,
      false,
      5,
    ]);
    expect([cache.restore(snapshot, 4), cache.restore(null, 3), cache.offset]).toEqual([
      true,
      true,
      3,
    ]);
    expect([source.snapshot(10), source.snapshot(11), tinyCache(device).snapshot()]).toEqual([
      null,
      null,
      null,
    ]);
  });

  test('split and merge consume their inputs, unless they refuse them', () => {
    using cache = filled(open(), 10);
    const original = cache.snapshot(2);
    const [nothing, same] = original.split(2);
    expectError(() => original.byteLength, 'ERR_DISPOSED');
    const [whole, none] = same.split(99);
    expect(bounds([nothing, whole, none])).toEqual([null, [2, 10], null]);
    const [first, second] = whole.split(5);
    expectError(
      () => Snapshot.merge(second, first),
      'ERR_INVALID_ARGUMENT',
      /10, the end of parent/,
    );
    expect([first.disposed, second.disposed]).toEqual([false, false]);
    expect([Snapshot.merge(first, null), Snapshot.merge(null, second)]).toEqual([null, null]);
    expect([first.disposed, second.disposed]).toEqual([true, true]);
  });

  test('a window stays with the second half of a split', () => {
    const device = open();
    const ring = { window: 8, sinks: 2 };
    using source = filled(device, 100, ring);
    const [bare, rest] = source.snapshot().split(97);
    using cache = tinyCache(device, ring);
    expect([bare.byteLength, cache.restore(bare), cache.restore(rest, 99)]).toEqual([
      0,
      false,
      false,
    ]);
    expect([cache.restore(rest), cache.canRewind(99)]).toEqual([true, false]);
    expect(labels(cache)).toEqual([[0, 1, ...range(92, 100)]]);
    disposeAll([bare, rest]);
  });

  test.each([false, true])(
    'captures land inside one long append to a ring (contiguous: %s)',
    (contiguous) => {
      using cache = filled(open(), 3, { window: 4, rewindSlack: 1, contiguous });
      cache.prepareSnapshots([3, 5, 150, 150, 400]);
      write(cache, range(3, 300));
      const snapshots = cache.takeSnapshots();
      expect(bounds(snapshots)).toEqual([null, [3, 5], [5, 150], null, null]);
      expect(labels(cache)).toEqual([range(296, 300)]);
      expect([cache.restore(snapshots[2]), labels(cache)]).toEqual([true, [range(146, 150)]]);
      expect([cache.restore(snapshots[1]), labels(cache)]).toEqual([true, [range(1, 5)]]);
      disposeAll(snapshots);
    },
  );

  test('a schedule needs ascending offsets and one row, and ends with a reset', () => {
    using cache = filled(open(), 3);
    expectError(() => cache.prepareSnapshots([5, 4]), 'ERR_INVALID_ARGUMENT', /ascending/);
    expectError(() => cache.prepareSnapshots([2]), 'ERR_OUT_OF_RANGE', /row's length, 3/);
    cache.prepareSnapshots([4]);
    expectError(() => cache.prepareSnapshots([5]), 'ERR_STATE', /already/);
    expectError(() => cache.mergeRows([cache]), 'ERR_STATE', /one row/);
    write(cache, [3]);
    cache.reset();
    expect(cache.takeSnapshots()).toEqual([]);
  });

  test('a batch is taken and restored whole', () => {
    const device = open();
    using batch = tinyCache(device);
    write(batch, [1, 2], [3, 4]);
    batch.rewind([2, 1]);
    using snapshot = batch.snapshot();
    using cache = filled(device, 9);
    expectError(() => cache.restore(snapshot, 1), 'ERR_INVALID_ARGUMENT', /whole/);
    expectError(() => snapshot.split(1), 'ERR_INVALID_ARGUMENT', /whole/);
    expect([cache.restore(snapshot), labels(cache)]).toEqual([true, [[1, 2], [3]]]);
  });
});
