import { Image, type LayerImage } from '../sequence/image';
import { restoreChain } from '../sequence/restore';
import { SharedImage } from '../sequence/shared-image';
import type { Stack } from '../sequence/stack';
import { firstWhere, roundDown } from '../util/numbers';
import type { Prompt } from './prompt';
import type { Scheme } from './scheme';

/**
 * The state of a prompt from position 0, with no gap. It is what passes between caches, the tree and
 * a store. It holds its own share of each image, so nothing that happens to the tree can change it,
 * and it costs as much to make as it has images, not pages.
 *
 * Those images count as evictable. So a chain that lives past a call must belong to a `Reclaimer`.
 */
export class Chain {
  /** Its ranges reach this far. */
  end = 0;
  /** The last one that it knows of, at `end` or before. */
  checkpoint: SharedImage | undefined;
  /** Each has the ranges from its start up to the start of the next. */
  private pieces: SharedImage[] = [];

  constructor(
    readonly scheme: Scheme,
    readonly prompt: Prompt,
  ) {}

  /** The longest prefix that every layer can go on from. */
  get reusable(): number {
    if (this.scheme.needsCheckpoints) return this.checkpoint?.image.end ?? 0;
    return this.prompt.passage.outsideMedia(this.end);
  }

  /** At least those of its pages. */
  get bytes(): number {
    return this.pieces.reduce((sum, { bytes }) => sum + bytes, this.checkpoint?.bytes ?? 0);
  }

  /** Its checkpoint, if that is the one for `position`. */
  checkpointAt(position: number): SharedImage | undefined {
    return this.checkpoint?.image.end === position ? this.checkpoint : undefined;
  }

  /** How far the two prompts can share state. */
  sharedEnd({ scheme, prompt }: Chain): number {
    const isKin = scheme.keyOf(prompt) === this.scheme.keyOf(this.prompt);
    return isKin ? prompt.passage.sharedEnd(this.prompt.passage) : 0;
  }

  /** Takes over an image, and keeps what it lacks. Of one that starts past its end, that is nothing. */
  add(image: Image): void {
    if (image.start > this.end) return image.release();
    const [ranges, checkpoint] = image.separate().map((part) => new SharedImage(part));
    if (image.end > this.end) this.addPiece(ranges);
    if (image.layers.some((layer) => layer.isCheckpoint && layer.rows.length > 0)) {
      this.addCheckpoint(checkpoint);
    }
    ranges.release();
    checkpoint.release();
  }

  /** Takes a share of ranges that start at its end or before, and go further. */
  addPiece(piece: SharedImage): void {
    piece.retain();
    if (piece.image.start < this.end) this.dropPiecesFrom(piece.image.start);
    this.pieces.push(piece);
    this.end = piece.image.end;
  }

  /** Takes a share of a checkpoint within its ranges, unless it has one as good. */
  addCheckpoint(checkpoint: SharedImage): void {
    if (!isBetter(checkpoint, this.checkpoint)) return;
    this.checkpoint?.release();
    this.checkpoint = checkpoint.retain();
  }

  /** Takes what a later checkpoint has of the exact copies before the chain's end, if anything. */
  addExactCopies(later: Image): void {
    const { end } = this;
    if (!later.layers.some(({ rows }) => rows.some(({ oldest }) => oldest < end))) return;
    this.add(later.derive(end, end, (layer) => layer.slice(end, end)));
  }

  /** Takes a share of what `other` has before `limit` and it lacks. They must agree that far. */
  absorb(other: Chain, limit: number): void {
    const end = Math.min(other.end, limit);
    if (end > this.end) {
      for (const piece of other.piecesOver(this.end, end)) this.addPiece(piece);
      this.end = end;
    }
    const { checkpoint } = other;
    if (checkpoint && checkpoint.image.end <= end) this.addCheckpoint(checkpoint);
  }

  /** Lets go of all that lies past `end`. */
  cut(end: number): void {
    this.dropPiecesFrom(end);
    this.end = Math.min(this.end, end);
    if (!this.checkpoint || this.checkpoint.image.end <= end) return;
    this.checkpoint.release();
    this.checkpoint = undefined;
  }

  /** Lets go of its last piece. */
  shorten(): void {
    this.cut(this.pieces.at(-1)?.image.start ?? 0);
  }

  release(): void {
    this.cut(0);
  }

  /** The images that have the ranges of `[start, end)`. They stay the chain's. */
  imagesOver(start: number, end: number): Image[] {
    return this.piecesOver(start, end).map(({ image }) => image);
  }

  /** The ranges of `[start, end)` as one image, which the caller owns. */
  ranges(start: number, end: number): Image {
    return Image.rangesOf(this.imagesOver(start, end), start, end);
  }

  /** What one layer has in `[start, end)`, in ranges or in the checkpoint. The caller owns it. */
  excerpt(layer: number, start: number, end: number): LayerImage {
    const bare = this.scheme.bare.layers[layer];
    const window = this.checkpoint?.image.layers[layer];
    if (window?.isCheckpoint) return window.excerpt(start, end);
    return bare.joined(this.imagesOver(start, end), layer, start, end);
  }

  /** Adds what it lacks of a row's first `end` tokens. */
  capture(stack: Stack, row: number, end: number): void {
    // From the start of a page, so that the tree can move to that page.
    const start = this.end < end ? roundDown(this.end, stack.context.pageTokens) : end;
    this.add(this.exchange(stack, () => this.scheme.capture(stack, row, start, end)));
  }

  /** Makes a one-row cache hold the reusable tokens. */
  restoreTo(stack: Stack): void {
    const target = this.reusable;
    if (target === 0) return stack.rewind(stack.layers.map(() => [0]));
    stack.forgetFailedPass();
    const images = this.imagesOver(0, target);
    const checkpoint = this.checkpointAt(target);
    if (checkpoint) images.push(checkpoint.image);
    this.exchange(stack, () => restoreChain(stack.layers, images, target));
  }

  /**
   * Runs `work`, which moves state to or from a cache. A contiguous row is copied, which allocates,
   * and the pool must not count on evicting this chain's pages for that.
   */
  private exchange<T>({ layers }: Stack, work: () => T): T {
    if (!layers.some(({ spec }) => spec.contiguous)) return work();
    const unpins = [...this.pieces, this.checkpoint].map((shared) => shared?.pin());
    try {
      return work();
    } finally {
      for (const unpin of unpins) unpin?.();
    }
  }

  private piecesOver(start: number, end: number): SharedImage[] {
    const first = firstWhere(this.pieces, ({ image }) => image.start > start) - 1;
    return this.pieces.slice(first, this.indexFrom(end));
  }

  private dropPiecesFrom(position: number): void {
    for (const piece of this.pieces.splice(this.indexFrom(position))) piece.release();
  }

  private indexFrom(position: number): number {
    return firstWhere(this.pieces, ({ image }) => image.start >= position);
  }
}

/** The one with the most reusable tokens. Of equals, the first. */
export function longestOf(chains: readonly Chain[]): Chain {
  return chains.reduce((best, chain) => (chain.reusable > best.reusable ? chain : best));
}

/** Whether a checkpoint lies later than another, or at the same position has more exact copies. */
export function isBetter({ image }: SharedImage, other: SharedImage | undefined): boolean {
  if (image.end !== other?.image.end) return image.end > (other?.image.end ?? 0);
  return image !== other.image && exactCopiesIn(image) > exactCopiesIn(other.image);
}

function exactCopiesIn({ layers }: Image): number {
  return layers
    .flatMap(({ spec, rows }) => (spec.retention.kind === 'exact' ? rows : []))
    .reduce((sum, { length, oldest }) => sum + length - oldest, 0);
}
