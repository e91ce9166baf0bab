// Context shift: cuts positions out of rows, and moves the later tokens down into the gap.

import type { Rotary } from '../device/packet';
import type { Extent, Range } from '../memory/page';
import { Transaction } from '../memory/transaction';
import { MetalKVError } from '../util/errors';
import type { Layer } from './layer';
import { rangesOf, type Row } from './row';

/** How to turn the keys of each layer that has RoPE. */
export type Ropes = ReadonlyMap<Layer, Rotary>;

/** Cuts `gap`, which they all reach the end of, out of those rows of every layer, or of none. */
export function discard(
  layers: readonly Layer[],
  rows: readonly number[],
  gap: Range,
  ropes: Ropes,
): void {
  Transaction.run((tx) => {
    layers.forEach((layer, number) => {
      for (const index of rows) {
        const row = layer.rows[index];
        const oldest = layer.spec.retention.oldestAfterDiscard(row, gap);
        if (oldest === null) throw lostWindow(number, index, gap);
        planDiscard(layer, row, gap, oldest, ropes.get(layer), tx);
      }
      tx.onCommit(() => {
        layer.schedule?.forgetAfter(gap.start);
        layer.changed();
      });
    });
  });
}

function lostWindow(layer: number, row: number, { start, end }: Range): MetalKVError {
  return new MetalKVError(
    'ERR_OUT_OF_RANGE',
    `Cannot discard [${start}, ${end}) of row ${row}: layer ${layer} would then attend tokens ` +
      'that its window has dropped. Keep its sinks, and a whole window after the gap',
  );
}

function planDiscard(
  layer: Layer,
  row: Row,
  gap: Range,
  oldest: number,
  rope: Rotary | undefined,
  tx: Transaction,
): void {
  const { planes, retention, ropePlane = 0 } = layer.spec;
  const by = gap.end - gap.start;
  const length = row.length - by;
  const targets = retention.sinksAnd(oldest, length, gap.start);
  const sources = targets.map(({ start, end }) => ({ start: start + by, end: end + by }));

  // In a ring, tokens would go round onto others that have not moved yet. So they move from a copy.
  const copy = retention.ring && layer.bareImage();
  copy?.planRanges(rangesOf(row, sources), row.length, 0, tx);
  const fill = (to: readonly Extent[]): void => {
    const source = copy?.rows[0] ?? row;
    const from = sources.flatMap(({ start, end }) => source.extentsIn(start, end));
    const turn = rope && { plane: ropePlane, rope, by: -by };
    if (to.length > 0) layer.context.driver.relocate(planes, from, to, turn);
  };
  row.planShift(gap.start, targets, by, fill, tx);
  tx.onCommit(() => {
    copy?.release();
    row.shiftedFrom = Math.min(row.shiftedFrom ?? Infinity, gap.start);
    row.moveTo(length, oldest);
  });
}
