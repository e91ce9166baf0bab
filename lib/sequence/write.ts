// Appends tensors to the rows of a layer.

import type { Dense } from '../device/packet';
import { Transaction } from '../memory/transaction';
import { afterColumns } from './activity';
import type { Layer } from './layer';
import {
  advance,
  floorAfter,
  type Placement,
  placementOf,
  placementsOf,
  planPages,
  write,
} from './placement';
import type { Row } from './row';
import type { LayerCounters } from './view';

/** Plans `queue` for the placements, in parts if snapshots are due in between. */
export function planWrites(
  layer: Layer,
  placements: readonly Placement[],
  queue: (placements: readonly Placement[]) => void,
  tx: Transaction,
): void {
  const { schedule } = layer;
  if (placements.length === 0) return;
  if (!schedule) return tx.onCommit(() => queue(placements));
  let rest = placements[0];
  for (const offset of schedule.due(rest.start, rest.end)) {
    const part = { ...rest, end: offset };
    tx.onCommit(() => queue([part]));
    schedule.planCapture(rest.row, offset, tx);
    rest = { ...rest, column: rest.column + offset - rest.start, start: offset };
  }
  if (rest.start < rest.end) tx.onCommit(() => queue([rest]));
}

/** Appends a tensor to each plane of `rows`, which are the layer's by the time this commits. */
export function planAppend(
  layer: Layer,
  rows: readonly Row[],
  tensors: readonly Dense[],
  tx: Transaction,
): void {
  const { columns } = tensors[0];
  const placements = placementsOf(layer, rows, columns);
  if (layer.activity.kind === 'step') {
    // A step took its pages when it began, and captures snapshots when it is committed.
    tx.onCommit(() => write(layer, tensors, placements));
  } else {
    for (const placement of placements) planPages(layer, placement, [placement], tx);
    planWrites(layer, placements, (parts) => write(layer, tensors, parts), tx);
  }
  tx.onCommit(() => advance(layer, placements, columns));
}

/** The counters that `rows` will have once `columns` more have been appended. */
export function forecast(layer: Layer, rows: readonly Row[], columns: number): LayerCounters {
  return {
    spec: layer.spec,
    activity: afterColumns(layer.activity, columns),
    rows: rows.map((row, index) => {
      const placement = placementOf(layer, row, index, columns);
      if (placement.start === placement.end) return row;
      return {
        length: placement.end,
        floor: floorAfter(layer, placement),
        savepoint: row.savepoint,
      };
    }),
  };
}

/** Replaces all rows by new ones that hold the tensors. */
export function replaceWith(layer: Layer, tensors: readonly Dense[]): void {
  layer.assertCanHold(tensors[0].rows);
  Transaction.run((tx) => {
    const rows = Array.from({ length: tensors[0].rows }, () => layer.newRow());
    planAppend(layer, rows, tensors, tx);
    tx.onCommit(() => layer.replaceRows(rows));
  });
}
