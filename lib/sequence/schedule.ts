import { MetalKVError } from '../util/errors';
import type { Row } from './row';
import type { Transaction } from '../memory/transaction';
import { Image, LayerImage } from './image';
import type { Layer } from './layer';

/** The offsets at which a one-row layer takes snapshots, and those that it has taken. */
export class Schedule {
  /** For each offset; null until it is reached. Whoever takes them owns them. */
  readonly captures: (LayerImage | null)[];

  constructor(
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

  /** Captures `row` as it is when this step commits, by when it must be written up to `offset`. */
  planCapture(layer: Layer, row: Row, offset: number, tx: Transaction): void {
    const index = this.offsets.indexOf(offset);
    const image = LayerImage.plan(layer, [row], this.startOf(index), offset, tx);
    tx.onCommit(() => (this.captures[index] = image));
  }

  /** Rejected draft tokens were never part of the row, so their offsets are reached anew. */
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

/** Ends the schedule that the layers share. An offset that none of them captured gives null. */
export function takeScheduled(layers: readonly Layer[], geometry: string): (Image | null)[] {
  const { schedule, context } = layers[0];
  if (layers.some((layer) => layer.schedule?.offsets !== schedule?.offsets)) {
    throw new MetalKVError('ERR_STATE', "The model's layers do not have the same schedule");
  }
  const images = schedule?.offsets.map((end, i) => {
    const captures = layers.map((layer) => layer.schedule?.captures[i]);
    if (!captures.some(Boolean)) return null;
    // A recurrent layer that had no state there leaves a bare range, which can still be merged.
    const parts = captures.map((capture, index) => capture ?? LayerImage.bare(layers[index]));
    return new Image(context, geometry, schedule.startOf(i), end, parts);
  });
  for (const layer of layers) layer.schedule = null;
  return images ?? [];
}
