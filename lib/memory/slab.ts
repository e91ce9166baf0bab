import { firstWhere, roundDown, roundUp } from '../util/numbers';

/** A range of a slab. Compaction may move it, so read `slab` and `offset` only when about to use them. */
export class Block {
  /** While above 0, the block stays where it is: somebody outside knows its address. */
  pins = 0;

  constructor(
    public slab: Slab,
    public offset: number,
    readonly bytes: number,
  ) {}
}

const BLOCK_ALIGNMENT = 256;
const SLAB_ALIGNMENT = 16384;

/** The room that a block of `bytes` takes in a slab. */
export const footprint = (bytes: number): number => roundUp(bytes, BLOCK_ALIGNMENT);

/** The smallest buffer that holds `bytes`, and the largest that fits in them. */
export const bufferAbove = (bytes: number): number => roundUp(bytes, SLAB_ALIGNMENT);
export const bufferBelow = (bytes: number): number => roundDown(bytes, SLAB_ALIGNMENT);

interface Hole {
  start: number;
  end: number;
}

/** One device buffer, handed out first-fit. */
export class Slab {
  readonly blocks = new Set<Block>();
  freeBytes: number;
  /** In address order, and never adjacent. */
  private readonly holes: Hole[];

  /** `kind` is `'own'` for the buffer of a single block, and `'foreign'` for an engine's. */
  constructor(
    readonly buffer: number,
    readonly bytes: number,
    readonly kind: 'pages' | 'tensors' | 'own' | 'foreign',
    readonly tally: { evictableBytes: number },
  ) {
    this.freeBytes = bytes;
    this.holes = [{ start: 0, end: bytes }];
  }

  /** The offset of newly taken room for `bytes`, or -1. */
  take(bytes: number): number {
    const size = footprint(bytes);
    if (size > this.freeBytes) return -1;
    const index = this.holes.findIndex((hole) => hole.end - hole.start >= size);
    if (index < 0) return -1;
    const hole = this.holes[index];
    const offset = hole.start;
    hole.start += size;
    if (hole.start === hole.end) this.holes.splice(index, 1);
    this.freeBytes -= size;
    return offset;
  }

  giveBack(start: number, bytes: number): void {
    const { holes } = this;
    const end = start + footprint(bytes);
    this.freeBytes += end - start;
    const index = firstWhere(holes, (hole) => hole.start >= end);
    const before = index > 0 && holes[index - 1].end === start ? holes[index - 1] : undefined;
    const after = holes[index]?.start === end ? holes[index] : undefined;
    if (before && after) {
      before.end = after.end;
      holes.splice(index, 1);
    } else if (before) before.end = end;
    else if (after) after.start = start;
    else holes.splice(index, 0, { start, end });
  }
}
