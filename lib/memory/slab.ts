import { roundDown, roundUp } from '../util/numbers';

const BLOCK_ALIGNMENT = 256;
const SLAB_ALIGNMENT = 16384;

/** The room that a block of `bytes` takes in a slab. */
export const footprint = (bytes: number): number => roundUp(bytes, BLOCK_ALIGNMENT);

/** The smallest buffer that holds `bytes`, and the largest that fits in them. */
export const bufferAbove = (bytes: number): number => roundUp(bytes, SLAB_ALIGNMENT);
export const bufferBelow = (bytes: number): number => roundDown(bytes, SLAB_ALIGNMENT);

/** Pages and tensors live for very different times, so they keep to separate slabs if they can. */
export type Heap = 'pages' | 'tensors';

/** Sums over slabs, which they keep up to date. A block is *kept* unless it is evictable. */
export class Totals {
  /** The bytes of the blocks, and of the evictable ones, without rounding. */
  blockBytes = 0;
  evictableBytes = 0;
  keptBlocks = 0;
  /** Each is the sum of the slabs' figure of that name. */
  takenBytes = 0;
  keptBytes = 0;
  /** The slabs whose `leastBytes` has changed since it was last summed. */
  readonly stale: Slab[] = [];
  private least = 0;

  get leastBytes(): number {
    this.sumStale();
    return this.least;
  }

  /** Evictability changes for each page of a restore, so its slabs are summed once, afterwards. */
  sumStale(): void {
    for (let slab; (slab = this.stale.pop());) this.least += slab.changeOfLeastBytes();
  }
}

/**
 * The page in a block. It tells the slab itself when it becomes evictable or ceases to be: a restore
 * does that to each of its pages, and a visit to each block would miss the processor's cache.
 */
export interface Tenant {
  readonly evictable: boolean;
  /** That of its block. The slab sets this. */
  slab: Slab;
}

/** A range of a slab. Compaction may move it, so read `slab` and `offset` only when about to use them. */
export class Block {
  /** Its neighbors in address order, or itself while it lies in no slab. Its slab sets these. */
  previous: Block = this;
  next: Block = this;
  /** Where it is in its slab's `beforeGaps`, or -1. */
  gapIndex = -1;
  /** The room that it takes. */
  readonly size: number;
  tenant: Tenant | undefined;
  private pinCount = 0;

  constructor(
    public slab: Slab,
    public offset: number,
    readonly bytes: number,
  ) {
    this.size = footprint(bytes);
  }

  /** A block that has no address yet. */
  static unplaced(bytes: number): Block {
    return new Block(NOWHERE, 0, bytes);
  }

  get isPlaced(): boolean {
    return this.next !== this;
  }

  get end(): number {
    return this.offset + this.size;
  }

  /** The free bytes between it and the next block. */
  get gap(): number {
    return this.next.offset - this.end;
  }

  /** While above 0, the block stays where it is: somebody outside knows its address. */
  get pins(): number {
    return this.pinCount;
  }

  set pins(count: number) {
    if (this.isPlaced) this.slab.count(this, -1);
    this.pinCount = count;
    if (this.isPlaced) this.slab.count(this, 1);
  }

  /** Whether the pool's reclaimers can free it. */
  get evictable(): boolean {
    return this.tenant?.evictable ?? false;
  }
}

/** One device buffer, and a list of the blocks in it. */
export class Slab {
  /** Empty blocks that mark its two ends. */
  readonly head: Block;
  readonly tail: Block;
  /** The blocks that have a gap after them, in no order. */
  readonly beforeGaps: Block[] = [];
  /** The room that all of its blocks take, and that the kept ones take. */
  takenBytes = 0;
  keptBytes = 0;
  pins = 0;
  /** Its `leastBytes` as the totals have it, and whether they know that it may be out of date. */
  private summedLeast = 0;
  private isStale = false;
  /** No gap is larger than this. */
  private gapBound = 0;
  /** Where in `beforeGaps` a search begins: at the newest gap, whose memory is likely cached. */
  private cursor = 0;

  /**
   * `heap` is null if the buffer is released with its block. A slab that is not shared holds one
   * block, which never moves.
   */
  constructor(
    readonly buffer: number,
    readonly bytes: number,
    readonly heap: Heap | null,
    readonly isShared: boolean,
    private readonly totals = new Totals(),
  ) {
    this.head = new Block(this, 0, 0);
    this.tail = new Block(this, bytes, 0);
    this.link(this.head, this.tail);
  }

  get isIdle(): boolean {
    return this.head.next === this.tail;
  }

  get freeBytes(): number {
    return this.bytes - this.takenBytes;
  }

  /** Whether its blocks may all move, so that it can be released or replaced by a smaller one. */
  get isMovable(): boolean {
    return this.isShared && this.pins === 0;
  }

  /** The least of the limit that it would take, after all the eviction and compaction there can be. */
  get leastBytes(): number {
    return this.pins > 0 ? this.bytes : bufferAbove(this.keptBytes);
  }

  /** In address order. */
  blocks(): Block[] {
    const blocks = [];
    for (let block = this.head.next; block !== this.tail; block = block.next) blocks.push(block);
    return blocks;
  }

  /** A block that has a gap of at least `size` after it. */
  findGap(size: number): Block | undefined {
    if (size > this.gapBound) return undefined;
    const { beforeGaps } = this;
    let largest = 0;
    for (let tried = 0; tried < beforeGaps.length; tried++, this.cursor++) {
      if (this.cursor >= beforeGaps.length) this.cursor = 0;
      const block = beforeGaps[this.cursor];
      if (block.gap >= size) return block;
      largest = Math.max(largest, block.gap);
    }
    this.gapBound = largest;
    return undefined;
  }

  /** Puts a block into the gap after `previous`. */
  insert(block: Block, previous: Block, offset = previous.end): void {
    const { next } = previous;
    block.slab = this;
    if (block.tenant) block.tenant.slab = this;
    block.offset = offset;
    this.link(previous, block);
    this.link(block, next);
    this.count(block, 1);
  }

  remove(block: Block): void {
    this.count(block, -1);
    this.forgetGap(block);
    this.link(block.previous, block.next);
    block.previous = block.next = block;
  }

  /** Adds a block to its figures and to the totals, or takes it out of them. */
  count(block: Block, sign: 1 | -1): void {
    const { totals } = this;
    const size = sign * (this.isShared ? block.size : this.bytes);
    totals.blockBytes += sign * block.bytes;
    totals.takenBytes += size;
    this.takenBytes += size;
    this.pins += sign * block.pins;
    totals.evictableBytes += sign * block.bytes;
    this.markStale();
    if (!block.evictable) this.keep(block.bytes, sign);
  }

  /** Moves `count` blocks of `bytes` from the evictable ones to the kept ones; if negative, back. */
  keep(bytes: number, count: number): void {
    const { totals } = this;
    const size = count * (this.isShared ? footprint(bytes) : this.bytes);
    totals.evictableBytes -= count * bytes;
    totals.keptBlocks += count;
    totals.keptBytes += size;
    this.keptBytes += size;
    this.markStale();
  }

  /** Since the totals last asked. */
  changeOfLeastBytes(): number {
    const before = this.summedLeast;
    this.summedLeast = this.leastBytes;
    this.isStale = false;
    return this.summedLeast - before;
  }

  private markStale(): void {
    if (!this.isStale) this.totals.stale.push(this);
    this.isStale = true;
  }

  private link(block: Block, next: Block): void {
    block.next = next;
    next.previous = block;
    const { gap } = block;
    if (gap === 0) return this.forgetGap(block);
    if (block.gapIndex < 0) block.gapIndex = this.beforeGaps.push(block) - 1;
    this.cursor = block.gapIndex;
    this.gapBound = Math.max(this.gapBound, gap);
  }

  private forgetGap(block: Block): void {
    if (block.gapIndex < 0) return;
    const last = this.beforeGaps.pop() as Block;
    if (last !== block) {
      this.beforeGaps[block.gapIndex] = last;
      last.gapIndex = block.gapIndex;
    }
    block.gapIndex = -1;
  }
}

/** Native code refuses this buffer, so an address that is read too early cannot go unnoticed. */
const NOWHERE = new Slab(-2, 0, null, false);
