import type { Transaction } from '../memory/transaction';
import type { LayerImage } from './image';
import type { Row } from './row';

/** The offsets at which a one-row layer takes snapshots, and those that it has taken. */
export class Schedule {
  /** For each offset; null until it is reached. Whoever takes them owns them. */
  readonly captures: (LayerImage | null)[];

  constructor(
    /** An image of the layer with no rows, which each capture starts from. */
    private readonly bare: LayerImage,
    private readonly start: number,
    readonly offsets: readonly number[],
  ) {
    this.captures = offsets.map(() => null);
  }

  startOf(index: number): number {
    return index > 0 ? this.offsets[index - 1] : this.start;
  }

  /** The offsets in `(from, to]` that are still to be captured. */
  due(from: number, to: number): number[] {
    return this.offsets.filter(
      (offset, i) => offset > from && offset <= to && offset > this.startOf(i) && !this.captures[i],
    );
  }

  /** Captures `row` as it is at the commit, by when it must be written up to `offset`. */
  planCapture(row: Row, offset: number, tx: Transaction): void {
    const index = this.offsets.indexOf(offset);
    const image = this.bare.empty().planRows([row], this.startOf(index), offset, tx);
    tx.onCommit(() => (this.captures[index] = image));
  }

  /** The tokens past `position` are no part of the row any more, so their offsets are reached anew. */
  forgetAfter(position: number): void {
    this.offsets.forEach((offset, i) => {
      if (offset <= position) return;
      this.captures[i]?.release();
      this.captures[i] = null;
    });
  }

  release(): void {
    this.forgetAfter(-1);
  }
}
