// Decides whether demands can be met, without changing anything. It counts only on what always
// works: evicting all that is evictable, filling the gaps that are left, shrinking slabs to their
// blocks, and making new slabs. `make-room.ts` tries cheaper ways first, and falls back on this one.

import { MetalKVError } from '../util/errors';
import type { Demand } from './demand';
import { type Block, bufferAbove, type Slab } from './slab';
import type { Slabs } from './slabs';

/** `count` blocks of `size` go into the gap that follows `previous` once all is evicted. */
export interface Spot {
  previous: Block;
  size: number;
  count: number;
}

/** What can be turned into new slabs. It is negative if more is kept than a lowered limit allows. */
export function obtainableBytes(slabs: Slabs): number {
  return slabs.capacityBytes - slabs.totals.leastBytes - slabs.packingBytes;
}

/** False if the demands cannot be met however the blocks were arranged. True promises nothing. */
export function mayFit(slabs: Slabs, demands: readonly Demand[]): boolean {
  return (
    slabs.bytesNeeded(demands) <= Math.max(0, slabs.capacityBytes - slabs.totals.keptBytes) &&
    !brokenBound(slabs, demands)
  );
}

/** True if the demands can be met with no help from gaps. False rules nothing out. */
export function surelyFits(slabs: Slabs, demands: readonly Demand[]): boolean {
  return slabs.bytesNeeded(demands) <= obtainableBytes(slabs) && !brokenBound(slabs, demands);
}

/**
 * The gaps to fill, such that the rest of the demands fit into new slabs; or undefined if there are
 * none such. Eviction does not change the answer.
 */
export function findSpots(slabs: Slabs, demands: readonly Demand[]): Spot[] | undefined {
  if (!mayFit(slabs, demands)) return undefined;
  const lasting = slabs.inHeaps.filter((slab) => slab.isShared && slab.leastBytes > 0);
  const pinned = lasting.filter((slab) => !slab.isMovable);
  // A slab that is not pinned offers either its gaps, or what shrinking it would save.
  const savings = lasting.reduce((sum, slab) => sum + slab.bytes - slab.leastBytes, 0);
  const obtainable = obtainableBytes(slabs);
  return (
    spotsIn(slabs, lasting, demands, obtainable - savings) ??
    spotsIn(slabs, pinned, demands, obtainable)
  );
}

/** The error for demands that cannot be met. `promisedBytes` are blocks that are not in use yet. */
export function refusal(
  slabs: Slabs,
  demands: readonly Demand[],
  promisedBytes: number,
): MetalKVError {
  const { limitBytes, fixedBytes } = slabs.options;
  const { blockBytes, evictableBytes } = slabs.totals;
  const neededBytes = slabs.bytesNeeded(demands);
  const availableBytes = Math.max(0, obtainableBytes(slabs));
  const pinnedBytes = slabs.inHeaps.reduce(
    (sum, slab) => sum + slab.leastBytes - bufferAbove(slab.keptBytes),
    0,
  );
  const fitsUnpinned = neededBytes <= availableBytes + pinnedBytes;
  const bound =
    slabs.ceilingBytes < limitBytes
      ? `in the ${Math.max(0, slabs.ceilingBytes)} that the rest of the process leaves of the GPU's working set`
      : `under the memory limit of ${limitBytes}`;
  const shortage =
    `Cannot allocate ${neededBytes} bytes ${bound}: ` +
    `${availableBytes} are available, ${blockBytes - evictableBytes - promisedBytes} are in use, ` +
    `${promisedBytes} are reserved by initialize(), and ${fixedBytes} are the device's own`;
  const pins =
    `. Another ${pinnedBytes} lie between pages that locate() or pageTable() pinned, ` +
    'which cannot move until their cache next changes';
  const message = fitsUnpinned ? (brokenBound(slabs, demands) ?? shortage + pins) : shortage;
  return new MetalKVError('ERR_OUT_OF_MEMORY', message, {
    details: { neededBytes, availableBytes },
  });
}

/** Says which bound the demands pass, of those other than the memory limit. */
function brokenBound({ options, totals }: Slabs, demands: readonly Demand[]): string | undefined {
  const { maxBufferBytes, maxBlocks } = options;
  let blocks = 0;
  for (const { bytes, count } of demands) {
    if (bytes > maxBufferBytes && count > 0) {
      return `Cannot allocate ${bytes} bytes in one piece: the device's largest buffer is ${maxBufferBytes}`;
    }
    blocks += count;
  }
  if (blocks === 0 || totals.keptBlocks + blocks <= maxBlocks) return undefined;
  return (
    `Cannot allocate ${blocks} pages beside ${totals.keptBlocks}: the JavaScript heap has room to ` +
    `keep track of ${maxBlocks}. Raise pageTokens, or Node's --max-old-space-size`
  );
}

/** Fills gaps of `hosts`, largest blocks first, until what is left needs no more than `budget`. */
function spotsIn(
  slabs: Slabs,
  hosts: readonly Slab[],
  demands: readonly Demand[],
  budget: number,
): Spot[] | undefined {
  let excess = slabs.bytesNeeded(demands) - Math.max(0, budget);
  const spots: Spot[] = [];
  if (excess <= 0) return spots;

  const counts = new Map<number, number>();
  for (const demand of demands) {
    if (!slabs.shares(demand) || demand.count === 0) continue;
    const size = slabs.sizeOf(demand);
    counts.set(size, (counts.get(size) ?? 0) + demand.count);
  }
  const wanted = [...counts].map(([size, count]) => ({ size, count }));
  wanted.sort((a, b) => b.size - a.size);
  for (const gap of gapsAfterEviction(hosts, wanted.at(-1)?.size ?? Infinity)) {
    for (const each of wanted) {
      const count = Math.min(each.count, Math.floor(gap.bytes / each.size));
      if (count > 0) spots.push({ previous: gap.previous, size: each.size, count });
      each.count -= count;
      gap.bytes -= count * each.size;
      excess -= count * each.size;
    }
    if (excess <= 0) return spots;
  }
  return undefined;
}

/** The spaces of at least `least` bytes between kept blocks. */
function* gapsAfterEviction(
  hosts: readonly Slab[],
  least: number,
): Generator<{ previous: Block; bytes: number }> {
  for (const slab of hosts) {
    if (slab.bytes - slab.keptBytes < least) continue;
    for (let previous = slab.head, next; previous !== slab.tail; previous = next) {
      for (next = previous.next; next.evictable;) next = next.next;
      const bytes = next.offset - previous.end;
      if (bytes >= least) yield { previous, bytes };
    }
  }
}
