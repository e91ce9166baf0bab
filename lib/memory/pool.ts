import { hasCode, messageOf, MetalKVError } from '../util/errors';
import { Claim, claimsOf, type Demand, type Order } from './demand';
import { place, withdraw } from './make-room';
import { findSpots, mayFit, obtainableBytes, refusal, surelyFits } from './room';
import { Block, type Heap } from './slab';
import { type Backing, type BlockCopy, type PoolOptions, Slabs } from './slabs';
import type { Transaction } from './transaction';
import { canGiveBack, giveBack, isPastWorkingSet } from './working-set';

export type { Backing, BlockCopy, Demand };

/**
 * Holds pages that it would rather lose than see a request fail, by soft references (`Page.soften`).
 * Once `evictOne` has given false, it has none left.
 */
export interface Reclaimer {
  /** Gives up its least valuable entry, and allocates nothing. False if it has none to give. */
  evictOne(): boolean;
}

/**
 * A call is refused when its plan is complete, so that the error can say all that it needs. Past
 * this many blocks it is checked on the way too, since each block takes time to make.
 */
const MANY_BLOCKS = 2 ** 16;

/** Device memory under a limit: blocks in a few large slabs. Growth adds a slab and copies nothing. */
export class Pool {
  /** They are asked in this order. */
  readonly reclaimers = new Set<Reclaimer>();
  /** Bytes of blocks that quotas keep for later. They are allocated, but not in use. */
  spareBytes = 0;
  private readonly slabs: Slabs;
  /** Freed blocks that still lie in their slabs: most are taken again as they are. */
  private readonly freed: Record<Heap, Block[]> = { pages: [], tensors: [] };
  private freedBytes = 0;

  constructor(
    backing: Backing,
    readonly options: PoolOptions,
  ) {
    this.slabs = new Slabs(backing, options);
  }

  get usedBytes(): number {
    return this.slabs.totals.blockBytes - this.freedBytes - this.spareBytes;
  }

  get evictableBytes(): number {
    return this.slabs.totals.evictableBytes;
  }

  /** Demands of any shape fit, if with their rounding they need no more than this. Others may. */
  get availableBytes(): number {
    this.drain();
    this.slabs.measureCeiling();
    return Math.max(0, obtainableBytes(this.slabs));
  }

  get reservedBytes(): number {
    return this.slabs.reservedBytes;
  }

  get buffers(): number {
    return this.slabs.count;
  }

  get bytesCopied(): number {
    return this.slabs.bytesCopied;
  }

  /** Whether one transaction could allocate all of the demands now. */
  canAllocate(demands: readonly Demand[]): boolean {
    this.slabs.measureCeiling();
    const isPast = isPastWorkingSet(this.slabs);
    if (!isPast && surelyFits(this.slabs, demands)) return true;
    this.drain();
    if (isPast && !canGiveBack(this.slabs)) return false;
    return surelyFits(this.slabs, demands) || findSpots(this.slabs, demands) !== undefined;
  }

  /** Throws `ERR_OUT_OF_MEMORY` unless `canAllocate`. */
  assertRoom(demands: readonly Demand[]): void {
    if (!this.canAllocate(demands)) throw refusal(this.slabs, demands, this.spareBytes);
  }

  /**
   * For a call that is about to queue work, even if it allocates nothing. If the process is past the
   * GPU's working set, this evicts prefixes and releases slabs, or throws `ERR_OUT_OF_MEMORY`.
   */
  keepWorkingSet(): void {
    this.slabs.measureCeiling();
    if (!isPastWorkingSet(this.slabs)) return;
    this.assertRoom([]);
    if (!giveBack(this.slabs, (bytes) => this.evict(bytes))) {
      throw refusal(this.slabs, [], this.spareBytes);
    }
  }

  /**
   * `count` blocks or none. At the limit this may evict prefixes and move unpinned blocks; if it
   * refuses, it has done neither. With `tx` all that waits until the plan is complete, and the
   * caller frees the blocks on an abort.
   */
  allocate(kind: Demand['kind'], bytes: number, count: number, tx?: Transaction): Block[] {
    const earlier = tx?.order;
    const metSoFar = earlier?.isMet ?? true;
    const blocks = metSoFar && kind !== 'own' ? this.takeFree(kind, bytes, count) : [];
    const isMet = metSoFar && blocks.length === count;
    if (isMet && !tx) return blocks;

    const before = earlier?.total ?? 0;
    const total = before + count;
    const order = { pool: this, kind, bytes, count, blocks, earlier, total, isMet };
    if (!isMet && total > MANY_BLOCKS && hasDoubled(before, total)) this.assertMayFit(order);
    while (blocks.length < count) blocks.push(Block.unplaced(bytes));
    if (tx) tx.order = order;
    else this.place(order);
    return blocks;
  }

  /** Gives every block of the orders an address, or throws and leaves them all without one. */
  place(order: Order): void {
    if (order.isMet) return;
    const claims = claimsOf(order);
    const { slabs } = this;
    this.drain();
    withdraw(slabs, claims);
    this.assertRoom(claims);
    const evict = (bytes: number): boolean => this.evict(bytes);
    try {
      if (giveBack(slabs, evict) && place(slabs, claims, evict)) return;
    } catch (error) {
      withdraw(slabs, claims);
      if (!hasCode(error, 'ERR_OUT_OF_MEMORY')) throw error;
      // The system itself has refused a buffer.
      const { details } = refusal(slabs, claims, this.spareBytes);
      throw new MetalKVError('ERR_OUT_OF_MEMORY', messageOf(error), { details });
    }
    throw refusal(slabs, claims, this.spareBytes);
  }

  /** As many of `count` blocks as there is room for, with nothing evicted or moved. */
  allocateSome(heap: Heap, bytes: number, count: number): Block[] {
    const claim = new Claim(heap, bytes, count, this.takeFree(heap, bytes, count));
    try {
      this.slabs.measureCeiling();
      this.slabs.grow(claim);
    } catch (error) {
      if (!(error instanceof MetalKVError)) throw error;
    }
    return claim.blocks;
  }

  /** A block over an engine's buffer, which does not count toward the limit. */
  adopt(buffer: number, bytes: number): Block {
    const block = Block.unplaced(bytes);
    this.slabs.adopt(buffer, block);
    return block;
  }

  free(block: Block): void {
    if (!block.isPlaced) return;
    const { heap } = block.slab;
    if (!heap) return this.slabs.remove(block);
    this.freed[heap].push(block);
    this.freedBytes += block.bytes;
  }

  /** `free` for a page of `bytes`. It never looks at the block, which would be a cache miss. */
  freePage(block: Block, bytes: number): void {
    this.freed.pages.push(block);
    this.freedBytes += bytes;
  }

  copy(copies: readonly BlockCopy[]): void {
    this.slabs.copy(copies);
  }

  /** Releases the single-block buffers that were freed and that queued work has finished with. */
  sweep(): void {
    this.slabs.sweep();
  }

  /** Releases every slab that holds nothing. */
  releaseAllIdle(): void {
    this.drain();
    this.slabs.unreserve(Infinity);
  }

  /** Up to `count` blocks from the room that the heap has already. */
  private takeFree(heap: Heap, bytes: number, count: number): Block[] {
    const freed = this.freed[heap];
    const blocks: Block[] = [];
    while (blocks.length < count && freed.at(-1)?.bytes === bytes)
      blocks.push(freed.pop() as Block);
    this.freedBytes -= blocks.length * bytes;
    if (blocks.length === count) return blocks;

    this.drain();
    if (this.slabs.totals.keptBlocks + count > this.options.maxBlocks) return blocks;
    this.slabs.fillGaps(new Claim(heap, bytes, count, blocks));
    return blocks;
  }

  private assertMayFit(order: Order): void {
    const claims = claimsOf(order);
    this.drain();
    withdraw(this.slabs, claims);
    this.slabs.measureCeiling();
    if (!mayFit(this.slabs, claims)) throw refusal(this.slabs, claims, this.spareBytes);
  }

  private evict(bytes: number): boolean {
    const { totals } = this.slabs;
    const before = totals.takenBytes;
    const wantsMore = (): boolean =>
      before - totals.takenBytes < bytes && totals.evictableBytes > 0;
    for (const reclaimer of this.reclaimers) {
      while (wantsMore() && reclaimer.evictOne()) this.drain();
    }
    return totals.takenBytes < before;
  }

  /** Takes the freed blocks out of their slabs. */
  private drain(): void {
    if (this.freedBytes === 0) return;
    const { pages, tensors } = this.freed;
    for (let block; (block = pages.pop() ?? tensors.pop());) block.slab.remove(block);
    this.freedBytes = 0;
  }
}

/** Whether a count has passed a power of two on its way from `before` to `after`. */
function hasDoubled(before: number, after: number): boolean {
  return Math.floor(Math.log2(after)) > Math.floor(Math.log2(before));
}
