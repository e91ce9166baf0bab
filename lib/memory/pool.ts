import { MetalKVError } from '../util/errors';
import { Block, bufferAbove, bufferBelow, footprint, Slab } from './slab';
import type { Transaction } from './transaction';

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
  copy(copies: readonly BlockCopy[]): void;
}

/** Holds memory that it would rather lose than see a request fail. */
export interface Reclaimer {
  /** Gives up its least valuable entry. False if it has none to give. */
  evictOne(): boolean;
}

export interface PoolOptions {
  limitBytes: number;
  /** What the device holds outside the pool. It counts toward the limit. */
  fixedBytes: number;
  maxBufferBytes: number;
  minSlabBytes: number;
  /** A new slab is this fraction of its heap, so that many pages need few slabs. */
  growth: number;
}

/** Pages and tensors live for very different times, so they keep to separate slabs if they can. */
export type Heap = 'pages' | 'tensors';

/** `count` blocks of `bytes` each: pages in shared buffers, or blocks with a buffer each. */
export interface Demand {
  kind: 'pages' | 'own';
  bytes: number;
  count: number;
}

const MAX_SLAB_BYTES = 2 ** 30;

/** Device memory under a limit: blocks in a few large slabs. Growth adds a slab and copies nothing. */
export class Pool {
  readonly reclaimers = new Set<Reclaimer>();
  reservedBytes: number;
  /** Bytes moved between blocks, by copy-on-write, contiguous caches and compaction. */
  bytesCopied = 0;
  /** Bytes of blocks that quotas keep for later. They are allocated, but not in use. */
  spareBytes = 0;
  private allocatedBytes = 0;
  private readonly tally = { evictableBytes: 0 };
  private slabs: Slab[] = [];
  /** Single-block buffers that were freed while queued work still touched them. */
  private readonly retired = new Set<Slab>();
  /** Freed blocks that their slabs have not been told of: most are taken again as they are. */
  private readonly freed: Record<Heap, Block[]> = { pages: [], tensors: [] };

  constructor(
    private readonly backing: Backing,
    readonly options: PoolOptions,
  ) {
    this.reservedBytes = options.fixedBytes;
  }

  get usedBytes(): number {
    return this.allocatedBytes - this.spareBytes;
  }

  get evictableBytes(): number {
    return this.tally.evictableBytes;
  }

  get availableBytes(): number {
    const { limitBytes, fixedBytes } = this.options;
    return bufferBelow(limitBytes - fixedBytes - this.allocatedBytes + this.evictableBytes);
  }

  /** What the demands take out of `availableBytes`, with their rounding. */
  bytesNeeded(demands: readonly Demand[]): number {
    const sizeOf = ({ kind, bytes }: Demand): number =>
      kind === 'own' ? bufferAbove(bytes) : footprint(bytes);
    return demands.reduce((sum, demand) => sum + sizeOf(demand) * demand.count, 0);
  }

  canAllocate(demands: readonly Demand[]): boolean {
    return this.bytesNeeded(demands) <= this.availableBytes;
  }

  assertRoom(demands: readonly Demand[]): void {
    if (!this.canAllocate(demands)) throw this.outOfMemory(this.bytesNeeded(demands));
  }

  get buffers(): number {
    return this.slabs.length;
  }

  /** `count` blocks or none. At the limit this may evict prefixes and move unpinned blocks. */
  allocate(heap: Heap, bytes: number, count: number, _tx?: Transaction): Block[] {
    const blocks: Block[] = [];
    try {
      this.checkPossible(bytes, count);
      while (!this.fill(blocks, heap, bytes, count) && !this.takeHoles(blocks, bytes, count)) {
        if (!this.makeRoom((count - blocks.length) * footprint(bytes))) {
          throw this.outOfMemory(bytes * count, bytes * blocks.length);
        }
      }
    } catch (error) {
      for (const block of blocks) this.free(block);
      throw error;
    }
    return blocks;
  }

  /** As many of `count` blocks as there is room for, with nothing evicted or moved. */
  allocateSome(heap: Heap, bytes: number, count: number): Block[] {
    const blocks: Block[] = [];
    try {
      this.fill(blocks, heap, bytes, count);
    } catch (error) {
      if (!(error instanceof MetalKVError)) throw error;
    }
    return blocks;
  }

  /** A block with a buffer to itself, at offset 0, which never moves. */
  allocateOwn(bytes: number): Block {
    const size = bufferAbove(bytes);
    this.checkPossible(size, 1);
    this.sweep();
    while (size > this.unreservedBytes) {
      if (!this.makeRoom(size)) throw this.outOfMemory(bytes);
    }
    return this.place(this.addSlab(size, 'own'), 0, bytes);
  }

  /** A block over an engine's buffer, which does not count toward the limit. */
  adopt(buffer: number, bytes: number): Block {
    const slab = new Slab(buffer, 0, 'foreign', this.tally);
    this.slabs.push(slab);
    const block = new Block(slab, 0, bytes);
    slab.blocks.add(block);
    return block;
  }

  free(block: Block): void {
    const { kind } = block.slab;
    if (kind !== 'foreign') this.allocatedBytes -= block.bytes;
    if (kind === 'pages' || kind === 'tensors') {
      this.freed[kind].push(block);
    } else {
      block.slab.blocks.clear();
      this.retired.add(block.slab);
      this.sweep();
    }
  }

  /** `free` for a page of `bytes`. It never looks at the block, which would be a cache miss. */
  freePage(block: Block, bytes: number): void {
    this.allocatedBytes -= bytes;
    this.freed.pages.push(block);
  }

  copy(copies: readonly BlockCopy[]): void {
    if (copies.length === 0) return;
    this.backing.copy(copies);
    for (const { bytes } of copies) this.bytesCopied += bytes;
  }

  /** Releases the single-block buffers that were freed and that queued work has finished with. */
  sweep(): void {
    if (this.retired.size === 0) return;
    this.releaseIdle((slab) => this.retired.has(slab) && !this.backing.isBusy(slab.buffer));
  }

  /** Releases every slab that holds nothing. False if there was none. */
  releaseAllIdle(): boolean {
    this.drain();
    return this.releaseIdle(() => true);
  }

  private get unreservedBytes(): number {
    return this.options.limitBytes - this.reservedBytes;
  }

  /** Refuses at once, before anything is evicted, what no eviction could make room for. */
  checkPossible(bytes: number, count: number): void {
    const { limitBytes, fixedBytes, maxBufferBytes } = this.options;
    let shortfall = this.allocatedBytes + bytes * count - (limitBytes - fixedBytes);
    if (shortfall > 0 && this.reclaimers.size > 0) shortfall -= this.allocatedBytes;
    if (shortfall > 0) throw this.outOfMemory(bytes * count);
    if (bytes > maxBufferBytes) {
      throw new MetalKVError(
        'ERR_OUT_OF_MEMORY',
        `Cannot allocate ${bytes} bytes in one piece: the device's largest buffer is ${maxBufferBytes}`,
        { details: { neededBytes: bytes * count, availableBytes: this.availableBytes } },
      );
    }
  }

  /** Brings `blocks` up to `count` from the heap, growing it within the limit. */
  private fill(blocks: Block[], heap: Heap, bytes: number, count: number): boolean {
    const freed = this.freed[heap];
    while (blocks.length < count && freed.at(-1)?.bytes === bytes) {
      blocks.push(freed.pop() as Block);
      this.allocatedBytes += bytes;
    }
    while (blocks.length < count && !this.takeHoles(blocks, bytes, count, heap)) {
      if (!this.grow(heap, footprint(bytes), count - blocks.length)) return false;
    }
    return true;
  }

  private takeHoles(blocks: Block[], bytes: number, count: number, heap?: Heap): boolean {
    this.drain();
    for (const slab of this.slabs) {
      if (heap ? slab.kind !== heap : !isShared(slab)) continue;
      for (let offset; blocks.length < count && (offset = slab.take(bytes)) >= 0;) {
        blocks.push(this.place(slab, offset, bytes));
      }
    }
    return blocks.length === count;
  }

  private grow(heap: Heap, size: number, count: number): boolean {
    const { limitBytes, maxBufferBytes, minSlabBytes, growth } = this.options;
    const heapBytes = this.slabs.reduce((sum, s) => sum + (s.kind === heap ? s.bytes : 0), 0);
    // The heap's idle slabs are too small for this block, and would only pile up.
    this.releaseIdle((slab) => slab.kind === heap && !this.backing.isBusy(slab.buffer));

    // A tensor gets headroom, since the next fetch is often a little longer.
    const needed = heap === 'tensors' ? size * 1.125 : size * count;
    const wanted = Math.max(needed, minSlabBytes, heapBytes * growth);
    const largest = Math.min(limitBytes / 8, MAX_SLAB_BYTES);
    const room = bufferBelow(Math.min(this.unreservedBytes, maxBufferBytes));
    let bytes = Math.min(bufferAbove(Math.max(size, Math.min(wanted, largest))), room);
    if (bytes < size) return false;
    if (heap === 'pages') bytes = bufferAbove(bytes - (bytes % size));
    this.addSlab(bytes, heap);
    return true;
  }

  /** One step toward room for `bytes`, the cheapest first. False when no step is left. */
  private makeRoom(bytes: number): boolean {
    if (this.releaseAllIdle()) return true;
    const slack = this.options.limitBytes - this.options.fixedBytes - this.allocatedBytes;
    if (slack >= bytes && this.evacuateOne()) return true;
    for (const reclaimer of this.reclaimers) if (reclaimer.evictOne()) return true;
    return false;
  }

  /** Empties the most thinly used slab whose blocks fit into the holes of the others. */
  private evacuateOne(): boolean {
    const used = (slab: Slab): number => slab.bytes - slab.freeBytes;
    const slabs = this.slabs.filter(isShared).sort((a, b) => used(a) - used(b));
    const freeBytes = slabs.reduce((sum, slab) => sum + slab.freeBytes, 0);
    return slabs.some((slab) => {
      if (used(slab) > freeBytes - slab.freeBytes) return false;
      return this.evacuate(slab, slabs.filter((other) => other !== slab).reverse());
    });
  }

  private evacuate(slab: Slab, others: Slab[]): boolean {
    const copies: BlockCopy[] = [];
    for (const source of [...slab.blocks].sort((a, b) => b.bytes - a.bytes)) {
      let offset = -1;
      const home = source.pins === 0 && others.find((o) => (offset = o.take(source.bytes)) >= 0);
      if (!home) {
        for (const { target } of copies) target.slab.giveBack(target.offset, target.bytes);
        return false;
      }
      const target = new Block(home, offset, source.bytes);
      copies.push({ source, sourceOffset: 0, target, targetOffset: 0, bytes: source.bytes });
    }
    this.copy(copies);
    for (const { source, target } of copies) {
      slab.blocks.delete(source);
      slab.giveBack(source.offset, source.bytes);
      source.slab = target.slab;
      source.offset = target.offset;
      target.slab.blocks.add(source);
    }
    return true;
  }

  private place(slab: Slab, offset: number, bytes: number): Block {
    const block = new Block(slab, offset, bytes);
    slab.blocks.add(block);
    this.allocatedBytes += bytes;
    return block;
  }

  private addSlab(bytes: number, kind: Slab['kind']): Slab {
    const slab = new Slab(this.backing.allocate(bytes), bytes, kind, this.tally);
    this.slabs.push(slab);
    this.reservedBytes += bytes;
    return slab;
  }

  private drain(): void {
    for (const freed of [this.freed.pages, this.freed.tensors]) {
      for (let block; (block = freed.pop());) {
        block.slab.blocks.delete(block);
        block.slab.giveBack(block.offset, block.bytes);
      }
    }
  }

  private releaseIdle(allowed: (slab: Slab) => boolean): boolean {
    const idle = new Set(this.slabs.filter((slab) => slab.blocks.size === 0 && allowed(slab)));
    if (idle.size === 0) return false;
    this.slabs = this.slabs.filter((slab) => !idle.has(slab));
    for (const slab of idle) {
      this.retired.delete(slab);
      this.reservedBytes -= slab.bytes;
      this.backing.release(slab.buffer);
    }
    return true;
  }

  private outOfMemory(bytes: number, takenSoFar = 0): MetalKVError {
    const { limitBytes, fixedBytes } = this.options;
    return new MetalKVError(
      'ERR_OUT_OF_MEMORY',
      `Cannot allocate ${bytes} bytes under the memory limit of ${limitBytes}: ` +
        `${this.usedBytes - takenSoFar} are in use, ${this.spareBytes} are reserved by ` +
        `initialize(), and ${fixedBytes} are the device's own`,
      { details: { neededBytes: bytes, availableBytes: this.availableBytes + takenSoFar } },
    );
  }
}

function isShared(slab: Slab): boolean {
  return slab.kind === 'pages' || slab.kind === 'tensors';
}
