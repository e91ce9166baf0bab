import type { Claim, Demand } from './demand';
import { type Block, bufferAbove, bufferBelow, footprint, type Heap, Slab, Totals } from './slab';

/** A byte copy between blocks, with offsets from their starts. */
export interface BlockCopy {
  source: Block;
  sourceOffset: number;
  target: Block;
  targetOffset: number;
  bytes: number;
}

/** What the pool needs of a device. */
export interface Backing {
  allocate(bytes: number): number;
  /** Waits for queued work on the buffer first. */
  release(buffer: number): void;
  isBusy(buffer: number): boolean;
  /** In order with queued work. No target of one call may overlap a source of that call. */
  copy(copies: readonly BlockCopy[]): void;
}

export interface PoolOptions {
  /** It may be lowered at any time. What is held beyond it goes when a buffer is next needed. */
  limitBytes: number;
  /** What the device holds outside the pool. It counts toward the limit. */
  readonly fixedBytes: number;
  readonly maxBufferBytes: number;
  /** The most blocks at a time, evictable ones aside. Each costs some of JavaScript's heap. */
  readonly maxBlocks: number;
  readonly minSlabBytes: number;
  /** A new slab is this fraction of its heap, so that many pages need few slabs. */
  readonly growth: number;
  /** The bytes that the whole process may still take, on a device that has such a bound. */
  readonly headroom?: () => number;
}

const MiB = 2 ** 20;

/** The buffers of a pool. It adds and releases them, and places blocks where there is room already. */
export class Slabs {
  readonly totals = new Totals();
  /** Those of both heaps, oldest first. Buffers that go with their block are only counted. */
  readonly inHeaps: Slab[] = [];
  /** The size that shared slabs grow to. Emptying one has to be quick. */
  readonly slabBytes: number;
  count = 0;
  reservedBytes: number;
  /** Bytes moved between blocks, by copy-on-write, contiguous caches and compaction. */
  bytesCopied = 0;
  /** The most that may be reserved beside the rest of the process, when that was last measured. */
  ceilingBytes = Infinity;
  /** A larger block has a slab to itself, which is kept for another of about its size. */
  private readonly maxSharedBytes: number;
  /** Buffers whose block was freed while queued work still touched them, oldest first. */
  private readonly retired = new Set<Slab>();

  constructor(
    private readonly backing: Backing,
    readonly options: PoolOptions,
  ) {
    const most = Math.min(1024 * MiB, options.maxBufferBytes / 2);
    this.slabBytes = Math.min(options.limitBytes / 16, most);
    this.maxSharedBytes = Math.min(Math.max(this.slabBytes, MiB), most);
    this.reservedBytes = options.fixedBytes;
  }

  /** The part of the limit that is for slabs. */
  get capacityBytes(): number {
    const { limitBytes, fixedBytes } = this.options;
    return bufferBelow(Math.max(0, Math.min(limitBytes, this.ceilingBytes) - fixedBytes));
  }

  /** Called before a decision and not within one, which has to see one limit throughout. */
  measureCeiling(): void {
    const { headroom } = this.options;
    if (headroom) this.ceilingBytes = this.reservedBytes + headroom();
  }

  get unreservedBytes(): number {
    return this.capacityBytes + this.options.fixedBytes - this.reservedBytes;
  }

  /** What `pack` may lose to rounding, where the largest buffer makes it use several. */
  get packingBytes(): number {
    const buffers = this.capacityBytes / this.options.maxBufferBytes;
    return buffers > 1 ? Math.floor(2 * buffers) * bufferAbove(1) : 0;
  }

  /** Whether blocks of the demand share their slabs. */
  shares({ kind, bytes }: Demand): boolean {
    return kind !== 'own' && bytes <= this.maxSharedBytes;
  }

  /** The room that one block of the demand takes. */
  sizeOf(demand: Demand): number {
    return this.shares(demand) ? footprint(demand.bytes) : bufferAbove(demand.bytes);
  }

  bytesNeeded(demands: readonly Demand[]): number {
    return demands.reduce((sum, demand) => sum + this.sizeOf(demand) * demand.count, 0);
  }

  /** Places as much of a claim as fits into the slabs of `heap`. True if that is all of it. */
  fillGaps(claim: Claim, heap = claim.kind): boolean {
    if (claim.kind === 'own') return claim.missing === 0;
    const shares = this.shares(claim);
    const size = this.sizeOf(claim);
    for (const slab of this.inHeaps) {
      if (claim.missing === 0) break;
      if (slab.heap !== heap || slab.isShared !== shares || slab.freeBytes < size) continue;
      if (!shares && size < slab.bytes * 0.75) continue;
      for (let previous; claim.missing > 0 && (previous = slab.findGap(size));) {
        slab.insert(claim.next(), previous);
      }
    }
    return claim.missing === 0;
  }

  /** Places as much of a claim as fits into new slabs under the limit. True if that is all of it. */
  grow(claim: Claim): boolean {
    const size = this.sizeOf(claim);
    while (claim.missing > 0 && size <= this.unreservedBytes) {
      if (claim.kind !== 'own') this.releaseOutgrown(claim.kind, size);
      this.addFor(claim, this.growthFor(claim));
    }
    return claim.missing === 0;
  }

  /**
   * Places the rest of the claims in new slabs with no room to spare. What they need, and
   * `packingBytes`, has to be unreserved.
   */
  pack(claims: readonly Claim[]): void {
    const sharing = claims.filter((claim) => this.shares(claim));
    for (const claim of claims) {
      while (!this.shares(claim) && claim.missing > 0) this.addFor(claim, this.sizeOf(claim));
    }
    let left = this.bytesNeeded(sharing.map((claim) => claim.rest));
    let run: Claim[] = [];
    let bytes = 0;
    const close = (): void => {
      const slab = this.add(bufferAbove(bytes), run[0].kind as Heap, true);
      for (const claim of run) slab.insert(claim.next(), slab.tail.previous);
      [left, run, bytes] = [left - bytes, [], 0];
    };
    // Each slab is rounded up, so one ends at the usual size only if the limit can bear that.
    const canClose = (): boolean =>
      bufferAbove(bytes) + left - bytes + this.packingBytes <= this.unreservedBytes;
    for (const claim of sharing) {
      const size = this.sizeOf(claim);
      for (let count = claim.missing; count > 0; count--) {
        const isFull = bytes + size > this.options.maxBufferBytes;
        if (isFull || (bytes > 0 && bytes + size > this.slabBytes && canClose())) close();
        run.push(claim);
        bytes += size;
      }
    }
    if (bytes > 0) close();
  }

  /** It does not look at the limit. */
  add(bytes: number, heap: Heap | null, isShared: boolean): Slab {
    const slab = new Slab(this.backing.allocate(bytes), bytes, heap, isShared, this.totals);
    if (heap) this.inHeaps.push(slab);
    this.count++;
    this.reservedBytes += bytes;
    return slab;
  }

  /** Puts a block over an engine's buffer, which does not count toward the limit. */
  adopt(buffer: number, block: Block): void {
    const slab = new Slab(buffer, 0, null, false);
    slab.insert(block, slab.head);
    this.count++;
  }

  /** Takes a block out of its slab. */
  remove(block: Block): void {
    const { slab } = block;
    slab.remove(block);
    if (slab.heap) return;
    if (this.backing.isBusy(slab.buffer)) this.retired.add(slab);
    else this.release(slab);
    // Work ends in order, so the oldest tells whether it is worth asking about the others.
    for (const oldest of this.retired) {
      if (this.backing.isBusy(oldest.buffer)) break;
      this.release(oldest);
    }
  }

  copy(copies: readonly BlockCopy[]): void {
    if (copies.length === 0) return;
    this.backing.copy(copies);
    for (const { bytes } of copies) this.bytesCopied += bytes;
  }

  isBusy(slab: Slab): boolean {
    return this.backing.isBusy(slab.buffer);
  }

  /** Releases the retired buffers that queued work has finished with. */
  sweep(): void {
    for (const slab of this.retired) if (!this.backing.isBusy(slab.buffer)) this.release(slab);
  }

  /** Releases slabs that hold nothing until `bytes` are unreserved. False if they are not. */
  unreserve(bytes: number): boolean {
    if (this.unreservedBytes >= bytes) return true;
    for (const slab of [...this.retired, ...this.inHeaps]) {
      if (slab.isIdle && this.unreservedBytes < bytes) this.release(slab);
    }
    return this.unreservedBytes >= bytes;
  }

  release(slab: Slab): void {
    if (slab.heap) this.inHeaps.splice(this.inHeaps.indexOf(slab), 1);
    this.retired.delete(slab);
    this.totals.sumStale(); // Or the totals would keep every released slab alive.
    this.count--;
    this.reservedBytes -= slab.bytes;
    this.backing.release(slab.buffer);
  }

  /** Adds a slab, and fills it from the claim. */
  private addFor(claim: Claim, bytes: number): void {
    const slab = this.add(bytes, claim.kind === 'own' ? null : claim.kind, this.shares(claim));
    const size = this.sizeOf(claim);
    while (claim.missing > 0 && slab.freeBytes >= size) {
      slab.insert(claim.next(), slab.tail.previous);
    }
  }

  /** The size of the next slab for a claim, at least one block of which fits under the limit. */
  private growthFor(claim: Claim): number {
    const { maxBufferBytes, minSlabBytes, growth } = this.options;
    const size = this.sizeOf(claim);
    const room = Math.min(this.unreservedBytes, maxBufferBytes);
    // A tensor gets headroom, since the next fetch is often a little longer.
    const roomy = claim.kind === 'tensors' ? size * 1.125 : size;
    if (!this.shares(claim)) return 2 * roomy <= room ? bufferAbove(roomy) : size;

    const heapBytes = this.inHeaps.reduce(
      (sum, s) => sum + (s.heap === claim.kind ? s.bytes : 0),
      0,
    );
    const wanted = Math.max(roomy * claim.missing, minSlabBytes, heapBytes * growth);
    const bytes = Math.min(bufferAbove(Math.max(size, Math.min(wanted, this.slabBytes))), room);
    return claim.kind === 'pages' ? bufferAbove(bytes - (bytes % size)) : bytes;
  }

  /** Idle slabs that are too small for what their heap is asked for would only pile up. */
  private releaseOutgrown(heap: Heap, size: number): void {
    const outgrown = this.inHeaps.filter((s) => s.heap === heap && s.isIdle && s.bytes < size);
    for (const slab of outgrown) if (!this.backing.isBusy(slab.buffer)) this.release(slab);
  }
}
