// The way back from a step, a padded prefill or a speculative round.
//
// Each of them gives every row a savepoint when it begins. It ends with `settle`, which keeps some
// of the new tokens, or with `rollBack`, which leaves the row as it was.

import { type Driver, rawBytes } from '../device/driver';
import { newHostArray } from '../device/host-data';
import { type ByteRange, byteRangeOf, type Range } from '../memory/page';
import { Transaction } from '../memory/transaction';
import { hasCode } from '../util/errors';
import type { Layer } from './layer';
import { PagedRow } from './paged-row';
import type { Row, Savepoint } from './row';

/** The length of a row at its savepoint. A row that was made since has none. */
export const startOf = (row: Row): number => row.savepoint?.length ?? 0;

/** A savepoint that protects nothing, for a row whose drafts push nothing out of its window. */
export function bareSavepoint({ length, oldest, floor }: Row): Savepoint {
  const columns = { start: 0, end: 0 };
  return {
    length,
    oldest,
    floor,
    columns,
    isExact: false,
    wasBlank: false,
    overwritten: null,
    tail: null,
  };
}

/** A savepoint that keeps all that `row` holds, while it takes `columns` of the coming appends. */
export function exactSavepoint(layer: Layer, row: Row, columns: Range, tail?: Row): Savepoint {
  const { length, oldest, floor } = row;
  const overwritten = readOverwritten(layer, row, length + columns.end - columns.start);
  const wasBlank = length === 0 && row.extentsIn(0, 1).length === 0;
  return {
    length,
    oldest,
    floor,
    columns,
    isExact: true,
    wasBlank,
    overwritten,
    tail: tail ?? null,
  };
}

/** The row's last page, if an append is going to replace it by a copy. The caller releases it. */
export function planTail(layer: Layer, row: Row, tx: Transaction): Row | undefined {
  const shared = row instanceof PagedRow && row.sharedTail();
  if (!shared) return undefined;
  const tail = layer.newRow();
  tail.planAssign([{ row, ...shared }], tx);
  return tail;
}

/** Whether `rollBack` can bring the row to its savepoint. */
export function canRollBack({ spec }: Layer, row: Row): boolean {
  return row.savepoint?.isExact || spec.retention.canResume(row, startOf(row));
}

/** Ends the layer's activity with each row at its savepoint; or with no rows, if it began so. */
export function rollBack(layer: Layer, keepsRows: boolean): void {
  for (const row of layer.rows) rollBackRow(layer, row);
  if (!keepsRows) layer.replaceRows([]);
  layer.end();
}

/** Ends the layer's activity as if plain appends had written each row up to its position. */
export function settle(layer: Layer, positions: readonly number[]): void {
  layer.rows.forEach((row, i) => settleRow(layer, row, positions[i]));
  layer.end();
}

function rollBackRow(layer: Layer, row: Row): void {
  const { savepoint } = row;
  if (!savepoint?.isExact) return settleRow(layer, row, startOf(row));
  const { length, oldest, floor, overwritten, tail } = savepoint;
  row.moveTo(length, oldest, floor);
  if (tail) {
    const { start } = tail.extentsIn(0, length)[0];
    const before = { row, start: 0, end: start };
    Transaction.run((tx) => row.planAssign([before, { row: tail, start, end: length }], tx));
  }
  if (savepoint.wasBlank) row.release();
  row.dropSavepoint();
  if (overwritten) writeBack(layer.context.driver, rangesIn(row, overwritten), overwritten.bytes);
}

function settleRow({ spec: { retention } }: Layer, row: Row, position: number): void {
  row.dropSavepoint();
  const oldest = retention.oldestAfterRewind(row, position);
  row.moveTo(position, Math.max(oldest, retention.oldestAt(position)));
}

function rangesIn(row: Row, { start, end }: Range): ByteRange[] {
  return row
    .extentsIn(start, end)
    .flatMap((extent) => extent.page.shape.planes.map((_, plane) => byteRangeOf(extent, plane)));
}

/** The tokens that a ring loses if it is written up to `end`. The host keeps them, as it has room. */
function readOverwritten(layer: Layer, row: Row, end: number): Savepoint['overwritten'] {
  const { retention } = layer.spec;
  if (!retention.ring) return null;
  const start = Math.max(row.oldest, retention.sinks);
  const lost = { start, end: Math.min(row.length, retention.oldestAt(end)) };
  const ranges = rangesIn(row, lost);
  if (ranges.length === 0) return null;
  const size = ranges.reduce((sum, range) => sum + range.bytes, 0);
  const bytes = newHostArray(Uint8Array, size);
  layer.context.driver.download(rawBytes(ranges, bytes));
  return { ...lost, bytes };
}

function writeBack(driver: Driver, ranges: ByteRange[], bytes: Uint8Array): void {
  try {
    driver.upload(rawBytes(ranges, bytes));
  } catch (error) {
    // Nothing can be read from a device that has failed, so only the bookkeeping matters there.
    if (!hasCode(error, 'ERR_DEVICE')) throw error;
  }
}
