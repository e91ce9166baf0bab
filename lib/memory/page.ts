import { roundUp } from '../util/numbers';
import type { BlockCopy, Pool } from './pool';
import type { Block } from './slab';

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

export class Page {
  /** How many extents of rows lie on it. With more than one, nobody may write to it. */
  refs = 1;
  /** How many of `refs` a `Reclaimer` would give up. With all of them, the page is evictable. */
  softRefs = 0;

  constructor(
    readonly block: Block,
    readonly shape: PageShape,
  ) {}

  /** Adds a reference, which `PageSupply.drop` takes away. */
  retain(): void {
    if (this.refs++ === this.softRefs) this.block.evictable = false;
  }

  /** Takes a reference away, which must not be a soft one. True if it was the last. */
  release(): boolean {
    if (--this.refs === 0) return true;
    if (this.refs === this.softRefs) this.block.evictable = true;
    return false;
  }

  /** Makes one reference soft. Its holder has to be one of the pool's reclaimers. */
  soften(): void {
    if (++this.softRefs === this.refs) this.block.evictable = true;
  }

  /** Undoes one `soften`: before the reference is dropped, and while it may not be evicted. */
  harden(): void {
    if (this.softRefs-- === this.refs) this.block.evictable = false;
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

/** Copies the tokens at each position that both lists have. Each list is in position order. */
export function copyTokens(pool: Pool, from: readonly Extent[], to: readonly Extent[]): void {
  const copies: BlockCopy[] = [];
  for (let i = 0, j = 0; i < from.length && j < to.length; from[i].end < to[j].end ? i++ : j++) {
    const start = Math.max(from[i].start, to[j].start);
    const end = Math.min(from[i].end, to[j].end);
    if (start >= end) continue;
    const source = clip(from[i], start, end);
    const target = clip(to[j], start, end);
    source.page.shape.planes.forEach(({ tokenBytes }, plane) => {
      copies.push({
        source: source.page.block,
        sourceOffset: source.page.shape.offsetOf(plane, source.slot),
        target: target.page.block,
        targetOffset: target.page.shape.offsetOf(plane, target.slot),
        bytes: (end - start) * tokenBytes,
      });
    });
  }
  pool.copy(copies);
}
