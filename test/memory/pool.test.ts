import { expectError } from '../support/errors';
import { range } from '../support/lists';
import { propertyRuns } from '../support/property';
import { makeRoll, pick } from '../support/random';
import { KiB, MiB } from '../support/values';
import { Rig } from './rig';

const pages = (bytes, count) => [{ kind: 'pages', bytes, count }];
const own = (bytes, count = 1) => [{ kind: 'own', bytes, count }];
const tensor = (bytes) => [{ kind: 'tensors', bytes, count: 1 }];
const bytesOf = (entries) => entries.reduce((sum, { block }) => sum + block.bytes, 0);

/** A full pool of evictable pages, whose order of eviction has nothing to do with their addresses. */
function fullOfPrefixes(pageBytes, options = {}) {
  const rig = new Rig(options);
  const roll = makeRoll(1);
  rig.take(pages(pageBytes, Math.floor(rig.pool.availableBytes / pageBytes)));
  rig.soften(() => true);
  const keys = new Map(rig.soft.map((entry) => [entry, roll(1e9)]));
  rig.soft.sort((a, b) => keys.get(a) - keys.get(b));
  return rig;
}

describe('under pressure', () => {
  const SIZES = [2100, 4 * KiB, 5376, 16 * KiB, 20 * KiB, 64 * KiB, 150 * KiB, 300_000, 1200 * KiB];

  /** A few demands that together want a little, or about all that is available. */
  function demandsFor({ pool }, roll, sizes) {
    const parts = 1 + roll(3);
    const available = pool.availableBytes;
    const total = pick(roll, [available, available, available + roll(200 * KiB), roll(MiB)]);
    return range(0, parts).map(() => {
      const kind = pick(roll, ['pages', 'pages', 'pages', 'pages', 'tensors', 'own']);
      const share = Math.floor(total / parts / 2) * 2;
      if (kind !== 'pages' && roll(2)) return { kind, bytes: Math.max(2, share), count: 1 };
      const bytes = pick(roll, sizes);
      const size = pool.slabs.bytesNeeded([{ kind, bytes, count: 1 }]);
      return { kind, bytes, count: Math.floor(share / size) };
    });
  }

  function allocate(rig, demands, seen) {
    const { pool } = rig;
    const state = () => [rig.soft.length, pool.bytesCopied, pool.reservedBytes, pool.usedBytes];
    const [before, availableBytes, neededBytes] = [
      state(),
      pool.availableBytes,
      pool.slabs.bytesNeeded(demands),
    ];
    const fits = pool.canAllocate(demands);
    expect(state()).toEqual(before);
    if (
      neededBytes <= availableBytes &&
      demands.every((d) => d.bytes <= pool.options.maxBufferBytes)
    ) {
      expect(fits).toBe(true);
    }
    if (fits) {
      rig.peakBytes = 0;
      rig.take(demands);
      seen.evicted += before[0] - rig.soft.length;
      seen.moved += pool.bytesCopied - before[1];
      seen.beyondAvailable += Number(neededBytes > availableBytes);
      seen.shrunk += Number(rig.peakBytes > pool.options.limitBytes);
      return;
    }
    seen.refused++;
    // Blocks of several sizes may happen to fit the gaps in an order that `canAllocate` did not try.
    const call = demands.length === 1 ? () => rig.take(demands) : () => pool.assertRoom(demands);
    expect(expectError(call, 'ERR_OUT_OF_MEMORY').details).toEqual({ neededBytes, availableBytes });
    expect(state()).toEqual(before);
  }

  test('canAllocate is right either way, refusals change nothing, and blocks keep their bytes', () => {
    const { seed, numRuns } = propertyRuns(20);
    const seen = { evicted: 0, moved: 0, beyondAvailable: 0, shrunk: 0, refused: 0 };
    for (const run of range(0, numRuns)) {
      const roll = makeRoll(seed + run);
      const limitBytes = 4 * MiB + roll(4 * MiB);
      const rig = new Rig({ limitBytes, maxBufferBytes: pick(roll, [MiB, 8 * MiB, 8 * MiB]) });
      const { pool } = rig;
      const sizes = range(0, 1 + roll(4)).map(() => pick(roll, SIZES));
      for (let step = 0; step < 40; step++) {
        const odds = pick(roll, [2, 2, 3, 10]);
        const action = roll(12);
        if (action < 6) allocate(rig, demandsFor(rig, roll, sizes), seen);
        else if (action < 8) rig.free(() => roll(odds) === 0);
        else if (action < 10) rig.soften(() => roll(odds) > 0);
        else if (roll(2)) rig.unpinAll();
        else for (const entry of rig.live) if (entry.page && roll(odds ** 2) === 0) rig.pin(entry);

        expect([rig.damaged(), pool.reservedBytes, pool.usedBytes, pool.evictableBytes]).toEqual([
          0,
          rig.heldBytes,
          bytesOf(rig.live) + bytesOf(rig.soft),
          bytesOf(rig.soft),
        ]);
        expect(rig.heldBytes).toBeLessThanOrEqual(limitBytes);
      }
      rig.clear();
      expect([rig.buffers.size, pool.buffers, pool.reservedBytes]).toEqual([0, 0, 0]);
    }
    for (const count of Object.values(seen)) expect(count).toBeGreaterThan(0);
  });
});

test('with nothing pinned, all that is not kept is available, but for the rounding of buffers', () => {
  const rig = new Rig();
  rig.take(pages(5376, 1400));
  rig.free((_, i) => i % 3 === 0);
  rig.soften((_, i) => i % 2 === 0);
  const unkept = 8 * MiB - bytesOf(rig.live);
  expect(rig.pool.availableBytes).toBeLessThanOrEqual(unkept);
  expect(rig.pool.availableBytes).toBeGreaterThan(unkept - rig.pool.buffers * 16 * KiB);
});

test('a page is evictable exactly while all of its references are soft', () => {
  const rig = new Rig();
  const [{ page, supply }] = rig.take(pages(KiB, 1));
  const steps = [
    [() => page.retain(), 0],
    [() => page.soften(), 0],
    [() => supply.drop(page), KiB],
    [() => page.retain(), 0],
    [() => page.soften(), KiB],
    [() => page.harden(), 0],
    [() => supply.drop(page), KiB],
    [() => page.harden(), 0],
  ];
  const evictable = steps.map(([step]) => (step(), rig.pool.evictableBytes));
  expect(evictable).toEqual(steps.map(([, bytes]) => bytes));
});

test.each([
  ['larger pages', 16 * KiB, pages(128 * KiB, 128), 0.1],
  ['pages of an awkward size', 24 * KiB, pages(100 * KiB, 160), 0.1],
  ['smaller pages', 128 * KiB, pages(16 * KiB, 1024), 0.1],
  ['a buffer of its own', 16 * KiB, own(16 * MiB), 0.3],
  ['a tensor', 16 * KiB, tensor(16 * MiB), 0.3],
])('room for %s evicts and copies about as much as it needs', (_, pageBytes, demands, margin) => {
  const rig = fullOfPrefixes(pageBytes, { limitBytes: 64 * MiB, maxBufferBytes: 64 * MiB });
  const before = bytesOf(rig.soft);
  const most = bytesOf(rig.take(demands)) * (1 + margin);
  expect(before - bytesOf(rig.soft)).toBeLessThanOrEqual(most);
  expect(rig.pool.bytesCopied).toBeLessThanOrEqual(most);
  expect([rig.damaged(), rig.peakBytes <= 64 * MiB]).toEqual([0, true]);
});

test('free bytes are gathered before anything is evicted', () => {
  const rig = new Rig();
  rig.take(pages(16 * KiB, 512));
  rig.free((_, i) => i % 2 === 0);
  rig.soften(() => true);
  rig.take([...pages(64 * KiB, 30), ...own(MiB)]);
  expect([rig.soft.length, rig.damaged()]).toEqual([256, 0]);
});

test('slabs whose blocks fit no gap are shrunk', () => {
  const rig = new Rig();
  for (let i = 0; i < 16; i++) rig.take(tensor(300 * KiB)).concat(rig.take(tensor(4 * KiB)));
  rig.take(own(rig.pool.availableBytes));
  expect([rig.damaged(), rig.pool.availableBytes, rig.heldBytes]).toEqual([0, 0, 8 * MiB]);
});

test('pinned slabs still take pages, and are named when they are in the way', () => {
  const rig = new Rig();
  rig.take(pages(16 * KiB, 512)).forEach((entry, i) => i % 8 === 0 && rig.pin(entry));
  rig.soften(() => true);
  expect(rig.pool.availableBytes).toBe(0);
  expectError(() => rig.take(tensor(MiB)), 'ERR_OUT_OF_MEMORY', /locate\(\) or pageTable\(\)/);
  expect(expectError(() => rig.take(own(8 * MiB)), 'ERR_OUT_OF_MEMORY').message).not.toMatch(/pin/);
  expect([rig.soft.length, rig.pool.canAllocate(pages(100 * KiB, 65))]).toEqual([448, false]);
  rig.take(pages(100 * KiB, 64));
  expect(rig.damaged()).toBe(0);
});

test('a transaction is refused as a whole, with all that it needs and nothing evicted', () => {
  const rig = fullOfPrefixes(64 * KiB);
  const layers = range(0, 20).flatMap(() => [...pages(64 * KiB, 4), ...own(256 * KiB)]);
  expect(expectError(() => rig.take(layers), 'ERR_OUT_OF_MEMORY').details).toEqual({
    neededBytes: 10 * MiB,
    availableBytes: 8 * MiB,
  });
  expect(rig.soft).toHaveLength(128);
});

test('the bounds on a buffer and on the number of blocks are named', () => {
  const rig = fullOfPrefixes(64 * KiB, { maxBufferBytes: MiB, maxBlocks: 1000 });
  const { length } = rig.soft;
  expectError(() => rig.take(tensor(2 * MiB)), 'ERR_OUT_OF_MEMORY', /largest buffer/);
  expectError(() => rig.take(pages(256, 1001)), 'ERR_OUT_OF_MEMORY', /pageTokens/);
  expect(rig.soft).toHaveLength(length);
  rig.take(pages(256, 1000));
});

test('a lowered limit holds from the next buffer on', () => {
  const rig = fullOfPrefixes(64 * KiB);
  rig.pool.options.limitBytes = 4 * MiB;
  expect(rig.pool.availableBytes).toBe(4 * MiB);
  rig.take(own(MiB));
  expect([rig.heldBytes <= 4 * MiB, rig.damaged()]).toEqual([true, 0]);
});

test('freeing a buffer costs the same however many others wait for queued work', () => {
  const rig = new Rig({ limitBytes: 64 * MiB });
  rig.take(own(KiB, 2000));
  for (const id of rig.buffers.keys()) rig.busy.add(id);
  rig.free(() => true);
  expect([rig.buffers.size, rig.calls.isBusy <= 4000]).toEqual([2000, true]);
  rig.busy.clear();
  rig.pool.sweep();
  expect(rig.buffers.size).toBe(0);
});
