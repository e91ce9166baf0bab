// Moves blocks, so that free bytes which lie scattered can be used.

import { Block, bufferAbove, type Slab } from './slab';
import type { BlockCopy, Slabs } from './slabs';

/**
 * Places `blocks` in the shared slabs, and empties enough of those slabs that releasing them leaves
 * `bufferBytes` unreserved. It copies about as much as it makes room for. If it cannot do it all, it
 * does nothing and gives false.
 */
export function compact(slabs: Slabs, blocks: readonly Block[], bufferBytes: number): boolean {
  const shortfall = bufferBytes > 0 ? bufferBytes - slabs.unreservedBytes : 0;
  const leaving = cheapestToEmpty(slabs.inHeaps, shortfall);
  if (!leaving) return false;
  const staying = slabs.inHeaps.filter((slab) => slab.isShared && !leaving.has(slab));
  let spare = staying.reduce((sum, slab) => sum + slab.freeBytes, 0);
  for (const slab of leaving) spare -= slab.takenBytes;
  for (const block of blocks) spare -= block.size;
  if (spare < 0) return false;

  const shuffle = new Shuffle(staying);
  for (const block of blocks) shuffle.enqueue(block);
  for (const slab of leaving) for (const block of slab.blocks()) shuffle.lift(block);
  if (!shuffle.placeAll()) return false;
  for (const copies of shuffle.copies()) slabs.copy(copies);
  return true;
}

/** What `shrink` can add to the unreserved bytes. */
export function shrinkableBytes({ inHeaps }: Slabs): number {
  return inHeaps.reduce((sum, slab) => sum + savingOf(slab), 0);
}

/**
 * Replaces slabs by ones that just hold their blocks, until `bytes` are unreserved. This needs no
 * gap to move into, so it always works. But it is the last resort: it may copy far more than it
 * gains, and holds a slab and its replacement together, which may pass the limit for that time.
 */
export function shrink(slabs: Slabs, bytes: number): void {
  if (slabs.unreserve(bytes)) return;
  const thinnestFirst = slabs.inHeaps
    .filter((slab) => savingOf(slab) > 0)
    .sort((a, b) => a.takenBytes / a.bytes - b.takenBytes / b.bytes);
  for (const slab of thinnestFirst) {
    if (slabs.unreservedBytes >= bytes) return;
    const smaller = slabs.add(bufferAbove(slab.takenBytes), slab.heap, true);
    const copies = slab.blocks().map((block) => {
      const copy = copyFromHere(block);
      slab.remove(block);
      smaller.insert(block, smaller.tail.previous);
      return copy;
    });
    slabs.copy(copies);
    slabs.release(slab);
  }
}

function savingOf(slab: Slab): number {
  return slab.isMovable ? slab.bytes - bufferAbove(slab.takenBytes) : 0;
}

/** The copy that takes a block's bytes from where it is now to wherever it is by then. */
function copyFromHere(target: Block): BlockCopy {
  const { slab, offset, bytes } = target;
  return {
    source: new Block(slab, offset, bytes),
    sourceOffset: 0,
    target,
    targetOffset: 0,
    bytes,
  };
}

/** Slabs of `bytes` together, with little in them. */
function cheapestToEmpty(slabs: readonly Slab[], bytes: number): Set<Slab> | undefined {
  const chosen = new Set<Slab>();
  const movable = slabs.filter((slab) => slab.isMovable);
  for (let left = bytes; left > 0;) {
    const cost = (slab: Slab): number => slab.takenBytes / Math.min(slab.bytes, left);
    let best: Slab | undefined;
    for (const slab of movable) {
      if (!chosen.has(slab) && (!best || cost(slab) < cost(best))) best = slab;
    }
    if (!best) return undefined;
    chosen.add(best);
    left -= best.bytes;
  }
  return chosen;
}

/**
 * Finds addresses for blocks, the largest first. One that fits no gap widens a gap by lifting out
 * smaller blocks, which then wait their turn. So no block moves twice, and a block only ever takes
 * the place of smaller ones: copying the smallest first overwrites nothing that is still to be read.
 */
class Shuffle {
  /** Blocks without an address, by size. */
  private readonly waiting = new Map<number, Block[]>();
  /** By size. */
  private readonly moves = new Map<number, BlockCopy[]>();
  /** Pinned fillers, which keep blocks off what is left of a lifted block's place. */
  private readonly fences: Block[] = [];
  /** Each change so far: a block that was inserted, or one that was lifted and where it lay. */
  private readonly changes: { block: Block; previous?: Block; offset?: number }[] = [];

  constructor(private readonly hosts: Slab[]) {
    hosts.sort((a, b) => a.takenBytes / a.bytes - b.takenBytes / b.bytes);
  }

  enqueue(block: Block): void {
    addTo(this.waiting, block.size, block);
  }

  lift(block: Block): void {
    this.changes.push({ block, previous: block.previous, offset: block.offset });
    addTo(this.moves, block.size, copyFromHere(block));
    block.slab.remove(block);
    this.enqueue(block);
  }

  /** If it gives false, every block is where it was. */
  placeAll(): boolean {
    while (this.waiting.size > 0) {
      const size = Math.max(...this.waiting.keys());
      const blocks = (this.waiting.get(size) as Block[]).reverse();
      this.waiting.delete(size);
      this.fillGaps(blocks, size);
      this.widenGaps(blocks, size);
      if (blocks.length > 0) {
        this.undo();
        return false;
      }
    }
    for (const fence of this.fences) fence.slab.remove(fence);
    return true;
  }

  /** Batches of copies, which have to run in this order. */
  copies(): BlockCopy[][] {
    return [...this.moves].sort(([a], [b]) => a - b).map(([, copies]) => copies);
  }

  private fillGaps(blocks: Block[], size: number): void {
    for (const slab of this.hosts) {
      for (let previous; blocks.length > 0 && (previous = slab.findGap(size));) {
        this.insert(blocks.pop() as Block, previous);
      }
    }
  }

  private widenGaps(blocks: Block[], size: number): void {
    for (const slab of this.hosts) {
      if (blocks.length === 0) return;
      for (const previous of [...slab.beforeGaps]) {
        if (previous.gapIndex >= 0) this.widenGap(previous, blocks, size);
      }
    }
  }

  /** Places a block in the gap after `previous`, and more for as long as they spare a fence. */
  private widenGap(previous: Block, blocks: Block[], size: number): void {
    const givesWay = (block: Block): boolean =>
      block.bytes > 0 && block.size < size && block.pins === 0;
    let liftedEnd = 0;
    while (blocks.length > 0) {
      let [low, high] = [previous, previous.next];
      while (high.offset - low.end < size && givesWay(high)) high = high.next;
      while (high.offset - low.end < size && givesWay(low)) low = low.previous;
      if (high.offset - low.end < size) break;
      while (low.next !== high) {
        liftedEnd = low.next.end;
        this.lift(low.next);
      }
      previous = blocks.pop() as Block;
      this.insert(previous, low);
      if (liftedEnd <= previous.end) break;
    }
    if (liftedEnd <= previous.end) return;
    const fence = Block.unplaced(liftedEnd - previous.end);
    fence.pins = 1;
    this.fences.push(fence);
    this.insert(fence, previous);
  }

  private insert(block: Block, previous: Block): void {
    previous.slab.insert(block, previous);
    this.changes.push({ block });
  }

  private undo(): void {
    for (const { block, previous, offset } of this.changes.reverse()) {
      if (previous) previous.slab.insert(block, previous, offset);
      else block.slab.remove(block);
    }
  }
}

function addTo<T>(lists: Map<number, T[]>, key: number, item: T): void {
  const list = lists.get(key);
  if (list) list.push(item);
  else lists.set(key, [item]);
}
