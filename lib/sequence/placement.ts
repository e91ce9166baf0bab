// Where the tokens of a write come from and go to, and what that does to their rows. Plain appends,
// padded prefills and steps differ only in the placements that `placementOf` gives.

import type { Dense, RowExtents } from '../device/packet';
import type { Range } from '../memory/page';
import { Transaction } from '../memory/transaction';
import { hasCode, MetalKVError } from '../util/errors';
import { afterColumns, isTentative } from './activity';
import type { Layer } from './layer';
import type { Row } from './row';
import { startOf } from './savepoint';

/** The positions that the row at `index` gets, from `column` on in the tensors' row `source`. */
export interface Placement extends Range {
  readonly row: Row;
  readonly index: number;
  readonly source: number;
  readonly column: number;
}

/** What a row takes of the next `columns` columns. */
export function placementOf(layer: Layer, row: Row, index: number, columns: number): Placement {
  const { activity } = layer;
  const { length: start, savepoint } = row;
  if (!savepoint || (activity.kind !== 'prefill' && activity.kind !== 'step')) {
    return { row, index, source: index, column: 0, start, end: start + columns };
  }
  const done = activity.kind === 'prefill' ? activity.columns : 0;
  const column = Math.max(savepoint.columns.start - done, 0);
  const count = Math.max(Math.min(savepoint.columns.end - done, columns) - column, 0);
  const source = activity.kind === 'step' ? 0 : index;
  return { row, index, source, column, start, end: start + count };
}

/** Those of the rows that take any token. */
export function placementsOf(layer: Layer, rows: readonly Row[], columns: number): Placement[] {
  const placements: Placement[] = [];
  for (let index = 0; index < rows.length; index++) {
    const placement = placementOf(layer, rows[index], index, columns);
    if (placement.start < placement.end) placements.push(placement);
  }
  return placements;
}

function oldestAfter({ spec, activity }: Layer, { row, end }: Placement): number {
  return spec.retention.oldestAfterWrite(row, end, isTentative(activity));
}

/** The first position that can still be read after the write. */
export function floorAfter(layer: Layer, placement: Placement): number {
  const { retention } = layer.spec;
  const wanted = Math.max(placement.row.floor, placement.start - retention.window + 1);
  return retention.floorOf(oldestAfter(layer, placement), wanted);
}

/** Checks the placement against the layer's limits, and gets pages for `ranges` of it. */
export function planPages(
  layer: Layer,
  placement: Placement,
  ranges: readonly Range[],
  tx: Transaction,
): void {
  const { ring, slack } = layer.spec.retention;
  const { row, index, end } = placement;
  layer.assertFits(end, index);
  const bound = startOf(row) + slack;
  if (layer.activity.kind === 'round' && ring && end > bound) {
    const message =
      `A draft of ${end - startOf(row)} tokens is longer than this contiguous ring's ` +
      `rewindSlack of ${slack}`;
    throw new MetalKVError('ERR_CAPACITY', message, { details: { row: index, bound } });
  }
  row.planAppend(ranges, floorAfter(layer, placement), layer.allowance(index, row), tx);
}

/**
 * Runs the transaction of a write. `initialize` has promised that it cannot run out of memory, so
 * if nothing else is left, a padded prefill gives up the pages that were its way back.
 */
export function transact<T>(layers: readonly Layer[], plan: (tx: Transaction) => T): T {
  layers[0].context.pool.keepWorkingSet();
  try {
    return Transaction.run(plan);
  } catch (error) {
    const mayRetry = layers[0].activity.kind === 'prefill' && layers.some((each) => each.hasQuota);
    if (!mayRetry || !hasCode(error, 'ERR_OUT_OF_MEMORY')) throw error;
  }
  return Transaction.run((tx) => {
    for (const row of layers.flatMap(({ rows }) => rows)) {
      const { savepoint } = row;
      row.savepoint &&= { ...row.savepoint, isExact: false };
      tx.onAbort(() => (row.savepoint = savepoint));
    }
    return plan(tx);
  });
}

/** Moves the rows on over tokens that have been written, from `columns` columns. */
export function advance(layer: Layer, placements: readonly Placement[], columns: number): void {
  for (const placement of placements) {
    const oldest = oldestAfter(layer, placement);
    placement.row.moveTo(placement.end, oldest, floorAfter(layer, placement));
  }
  layer.activity = afterColumns(layer.activity, columns);
  layer.changed();
}

/** The extents of a placement in a ring, less the tokens that its own later ones overwrite. */
function ringExtents({ spec: { retention } }: Layer, placement: Placement): RowExtents[] {
  const { row, source, column, start, end } = placement;
  const { page } = row.extentsIn(0, 1)[0];
  return retention.sinksAnd(retention.oldestAt(end), end, start).map((range) => ({
    row: source,
    column: column + range.start - start,
    extents: [{ page, slot: 0, ...range }],
  }));
}

/** Queues the write of all the placements, which have their pages, as one operation. */
export function write(layer: Layer, tensors: readonly Dense[], all: readonly Placement[]): void {
  if (all.length === 0) return;
  const { planes, retention } = layer.spec;
  const rows = retention.ring
    ? all.flatMap((placement) => ringExtents(layer, placement))
    : all.map(({ row, source, column, start, end }) => ({
        row: source,
        column,
        extents: row.extentsIn(start, end),
      }));
  layer.context.driver.write({ planes, tensors, rows }, retention.ring);
}
