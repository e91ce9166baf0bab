import fc from 'fast-check';
import { Pool } from '../../lib/memory/pool';
import { expectError } from '../support/errors';
import { propertyRuns } from '../support/property';
import { KiB } from '../support/values';

const LIMIT = 1024 * KiB;

/** A pool over plain arrays. */
function makePool() {
  const buffers = new Map();
  let nextId = 0;
  const bytesOf = ({ slab, offset, bytes }) =>
    buffers.get(slab.buffer).subarray(offset, offset + bytes);
  const backing = {
    allocate: (bytes) => (buffers.set(nextId, new Uint8Array(bytes)), nextId++),
    release: (id) => expect(buffers.delete(id)).toBe(true),
    isBusy: () => false,
    copy: (copies) => copies.forEach(({ source, target }) => bytesOf(target).set(bytesOf(source))),
  };
  const options = {
    limitBytes: LIMIT,
    fixedBytes: 0,
    maxBufferBytes: 512 * KiB,
    minSlabBytes: 32 * KiB,
    growth: 0.25,
  };
  return { pool: new Pool(backing, options), buffers, bytesOf };
}

test('blocks keep their bytes and the limit holds, through growth, refusal and compaction', () => {
  const allocation = fc.record({
    heap: fc.constantFrom('pages', 'tensors', 'own'),
    bytes: fc.constantFrom(2, 700, 4 * KiB, 20 * KiB, 150 * KiB),
    count: fc.integer({ min: 1, max: 40 }),
    pinned: fc.nat(9).map((roll) => roll === 0),
  });
  const steps = fc.array(fc.oneof(allocation, fc.integer({ min: 2, max: 5 })), {
    maxLength: 40,
    size: 'max',
  });
  let compacted = 0;
  const property = fc.property(steps, (list) => {
    const { pool, buffers, bytesOf } = makePool();
    let live = [];
    for (const step of list) {
      if (typeof step === 'number') {
        live = live.filter(({ block }, i) => i % step === 0 || pool.free(block));
      } else {
        try {
          const { heap, bytes, count, pinned } = step;
          for (const block of heap === 'own'
            ? [pool.allocateOwn(bytes)]
            : pool.allocate(heap, bytes, count)) {
            block.pins = pinned ? 1 : 0;
            const home = pinned || heap === 'own' ? [block.slab, block.offset] : null;
            live.push({ block, home, label: live.length % 251 });
            bytesOf(block).fill(live.at(-1).label);
          }
        } catch (error) {
          expect(error.code).toBe('ERR_OUT_OF_MEMORY');
        }
      }
      const reserved = [...buffers.values()].reduce((sum, buffer) => sum + buffer.length, 0);
      const used = live.reduce((sum, { block }) => sum + block.bytes, 0);
      expect([pool.reservedBytes, pool.usedBytes, reserved <= LIMIT]).toEqual([
        reserved,
        used,
        true,
      ]);
      const damaged = live.filter(({ block, label, home }) => {
        const bytes = bytesOf(block);
        const moved = home && (home[0] !== block.slab || home[1] !== block.offset);
        return moved || bytes[0] !== label || bytes[block.bytes - 1] !== label;
      });
      expect(damaged.length).toBe(0);
    }
    for (const { block } of live) pool.free(block);
    pool.releaseAllIdle();
    expect([buffers.size, pool.reservedBytes]).toEqual([0, 0]);
    compacted += pool.bytesCopied;
  });
  fc.assert(property, propertyRuns(150));
  expect(compacted).toBeGreaterThan(0);
});

test('nothing is evicted for a request that could never fit', () => {
  const { pool } = makePool();
  const blocks = pool.allocate('pages', 64 * KiB, 8);
  const reclaimer = {
    bytes: 512 * KiB,
    evictOne: () => blocks.length > 0 && (pool.free(blocks.pop()), true),
  };
  pool.reclaimers.add(reclaimer);
  expectError(() => pool.allocate('pages', 64 * KiB, 17), 'ERR_OUT_OF_MEMORY');
  expectError(() => pool.allocate('tensors', 600 * KiB, 1), 'ERR_OUT_OF_MEMORY', /largest buffer/);
  expect(blocks).toHaveLength(8);
  pool.allocate('pages', 64 * KiB, 10);
  expect(blocks).toHaveLength(6);
});
