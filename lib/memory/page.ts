import { roundUp } from '../util/numbers';
import type { BlockCopy, Pool } from './pool';
import type { Block, Slab, Tenant } from './slab';

/** All that storage needs to know of a plane. */
export interface PlaneSize {
  readonly tokenBytes: number;
  readonly alignment: number;
}

/** The layout of a page: `slots` tokens of one plane, then of the next. */
export class PageShape {
  readonly planeOffsets: number[] = [];
  readonly bytes: number;

  constructor(
    readonly planes: readonly PlaneSize[],
    readonly slots: number,
  ) {
    let end = 0;
    for (const { tokenBytes, alignment } of planes) {
      const start = roundUp(end, alignment);
      this.planeOffsets.push(start);
      end = start + slots * tokenBytes;
    }
    this.bytes = end;
  }

  /** Where a slot's token of one plane lies, in bytes from the start of the page. */
  offsetOf(plane: number, slot: number): number {
    return this.planeOffsets[plane] + slot * this.planes[plane].tokenBytes;
  }
}

export class Page implements Tenant {
  /** How many extents of rows lie on it. With more than one, nobody may write to it. */
  refs = 1;
  /** How many of `refs` a `Reclaimer` would give up. */
  softRefs = 0;
  slab: Slab;
  /** The `Tally` that keeps its count here, and that count. */
  tally: object | undefined;
  tallied = 0;

  constructor(
    readonly block: Block,
    readonly shape: PageShape,
  ) {
    this.slab = block.slab;
    block.tenant = this;
  }

  /** Whether all of its references are soft. */
  get evictable(): boolean {
    return this.softRefs === this.refs && this.refs > 0;
  }

  /** Adds a reference, which `PageSupply.drop` takes away. */
  retain(): void {
    if (this.refs++ === this.softRefs) this.slab.keep(this.shape.bytes, 1);
  }

  /** Takes a reference away, which must not be a soft one. True if it was the last. */
  release(): boolean {
    if (--this.refs === 0) return true;
    if (this.refs === this.softRefs) this.slab.keep(this.shape.bytes, -1);
    return false;
  }

  /** Makes one reference soft. Its holder has to be one of the pool's reclaimers. */
  soften(): void {
    if (++this.softRefs === this.refs) this.slab.keep(this.shape.bytes, -1);
  }

  /** Undoes one `soften`: before the reference is dropped, and while it may not be evicted. */
  harden(): void {
    if (this.softRefs-- === this.refs) this.slab.keep(this.shape.bytes, 1);
  }
}

/** Positions `[start, end)`. */
export interface Range {
  readonly start: number;
  readonly end: number;
}

/** Positions that lie in consecutive slots of one page, from `slot`. Rows share these objects. */
export interface Extent extends Range {
  readonly page: Page;
  readonly slot: number;
}

/** Bytes of a block. */
export interface ByteRange {
  readonly block: Block;
  readonly offset: number;
  readonly bytes: number;
}

/** The part of an extent within `[start, end)`, which it must overlap. */
export function clip(extent: Extent, start: number, end: number): Extent {
  if (start <= extent.start && end >= extent.end) return extent;
  const from = Math.max(start, extent.start);
  const slot = extent.slot + from - extent.start;
  return { page: extent.page, slot, start: from, end: Math.min(end, extent.end) };
}

export function countPositions(ranges: readonly Range[]): number {
  return ranges.reduce((sum, { start, end }) => sum + end - start, 0);
}

/**
 * `Page.retain` for each extent of a row. A slab is told once for a run of its pages. That keeps the
 * loop short enough for the processor to fetch many pages at a time.
 */
export function retainAll(extents: readonly Extent[]): void {
  for (let i = 0; i < extents.length;) {
    const { slab, shape } = extents[i].page;
    let kept = 0;
    for (; i < extents.length; i++) {
      const { page } = extents[i];
      if (page.slab !== slab) break;
      if (page.refs++ === page.softRefs) kept++;
    }
    if (kept > 0) slab.keep(shape.bytes, kept);
  }
}

/** Where an extent's tokens of one plane lie. */
export function byteRangeOf({ page, slot, start, end }: Extent, plane: number): ByteRange {
  const { block, shape } = page;
  const bytes = (end - start) * shape.planes[plane].tokenBytes;
  return { block, offset: shape.offsetOf(plane, slot), bytes };
}

/** A copy for each plane, between extents of one length. */
export function copiesBetween(source: Extent, target: Extent): BlockCopy[] {
  return source.page.shape.planes.map((_, plane) => {
    const [from, to] = [byteRangeOf(source, plane), byteRangeOf(target, plane)];
    return {
      source: from.block,
      sourceOffset: from.offset,
      target: to.block,
      targetOffset: to.offset,
      bytes: from.bytes,
    };
  });
}

/** Copies the tokens at each position that both lists have. Each list is in position order. */
export function copyTokens(pool: Pool, from: readonly Extent[], to: readonly Extent[]): void {
  const copies: BlockCopy[] = [];
  for (let i = 0, j = 0; i < from.length && j < to.length; from[i].end < to[j].end ? i++ : j++) {
    const start = Math.max(from[i].start, to[j].start);
    const end = Math.min(from[i].end, to[j].end);
    if (start >= end) continue;
    copies.push(...copiesBetween(clip(from[i], start, end), clip(to[j], start, end)));
  }
  pool.copy(copies);
}
