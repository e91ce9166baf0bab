// Checks of the lifecycle's arguments that take more than a line.

import { MAX_POSITION } from '../device/dtype';
import type { Range } from '../memory/page';
import * as check from '../util/check';
import { expected } from '../util/errors';

/** A value for each row, from one for all or from a list. A layer with no rows takes any list. */
export function perRow<T>(name: string, given: T | T[], batchSize: number): T[] {
  if (!Array.isArray(given)) return new Array<T>(batchSize).fill(given);
  if (given.length === batchSize) return given;
  if (batchSize === 0) return [];
  const what = `${batchSize}, the batch size,`;
  throw expected(`the length of ${name}`, what, given.length, 'ERR_SHAPE_MISMATCH');
}

export function checkRows(keep: readonly number[], batchSize: number): void {
  if (keep.length === 0)
    throw expected('keep', 'at least one row (selectRows() and clear() can retire the last)', keep);
  for (const row of keep) check.index('each row in keep', row, batchSize);
  if (new Set(keep).size < keep.length) throw expected('keep', 'rows that do not repeat', keep);
}

/** The rows that a `discard` changes: `row`, or else all. Throws if one is shorter than `end`. */
export function rowsReaching(end: number, lengths: readonly number[], row: unknown): number[] {
  const rows = row === undefined ? [...lengths.keys()] : [check.index('row', row, lengths.length)];
  const short = rows.find((index) => lengths[index] < end);
  if (short === undefined && (rows.length > 0 || end === 0)) return rows;
  const what = `at most ${lengths[short ?? 0] ?? 0}, the length of row ${short ?? 0},`;
  throw expected('end', what, end, 'ERR_OUT_OF_RANGE');
}

/** For each row, the columns that are its tokens. */
export function checkPrefill(options: unknown): Range[] {
  const given = check.options('options', options, ['lengths', 'leftPadding']);
  const count = (name: string, value: unknown): number =>
    check.integer(name, value, 0, MAX_POSITION);
  const lengths = check.list('lengths', given.lengths, count);
  if (lengths.length === 0) throw expected('lengths', 'at least one row', lengths);
  const padding =
    given.leftPadding === undefined ? 0 : check.list('leftPadding', given.leftPadding, count);
  return perRow('leftPadding', padding, lengths.length).map((start, row) => ({
    start,
    end: start + lengths[row],
  }));
}

export function checkOffsets(offsets: readonly number[], length: number): void {
  if (offsets.some((offset, i) => i > 0 && offset < offsets[i - 1])) {
    throw expected('offsets', 'ascending positions', offsets);
  }
  if (offsets[0] < length) {
    const what = `positions from the row's length, ${length}, on`;
    throw expected('offsets', what, offsets, 'ERR_OUT_OF_RANGE');
  }
}

/** Other calls take `{ row }`. Where it is passed by mistake, every row would lose tokens. */
export function assertNoRow(method: string, stray: unknown): void {
  if (typeof stray !== 'object' || stray === null || !('row' in stray)) return;
  const what = 'nothing (for one row, give rewind() a position for each)';
  throw expected(`the last argument of ${method}()`, what, stray);
}
