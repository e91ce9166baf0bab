// Which position each slot of an mlx-lm layer holds.

import { MAX_POSITION } from '../../device/dtype';
import { countPositions, type Range } from '../../memory/page';
import type { Fill } from '../../sequence/row';
import * as check from '../../util/check';
import { expected } from '../../util/errors';
import { unsupported } from './geometry';
import type { StoredLayer } from './parse';

/** Positions that lie in consecutive slots of a tensor, from `slot`. */
export interface Run extends Range {
  readonly slot: number;
}

/** A row, and where the positions that it holds lie. */
export interface PlacedRow extends Fill {
  readonly runs: readonly Run[];
}

const between = (start: number, end: number): Range => ({ start, end });

export const batchSizeOf = ({ planes }: StoredLayer): number => planes[0][0].shape[0];
const slotsOf = ({ planes }: StoredLayer): number => planes[0][0].shape[2];

/** Each row's fill, unless the file does not say. */
export function lengthsOf(layer: StoredLayer): number[] | undefined {
  const { className, name, fields, offsets } = layer;
  if (className === 'ArraysCache') return undefined;
  if (fields.offset === undefined && fields.startPosition) return undefined;
  const lengths =
    offsets ?? Array<number>(batchSizeOf(layer)).fill(fields.offset ?? slotsOf(layer));
  if (lengths.some((length) => length < 0)) {
    throw unsupported(layer, 'was saved in the middle of a padded prefill');
  }
  return lengths.map((length) => check.integer(`the offset of ${name}`, length, 0, MAX_POSITION));
}

/** The fill of a layer that does not give one, when no other does: what mlx-lm would take it for. */
export function guessLength(layer: StoredLayer): number {
  return layer.className === 'ArraysCache' ? 1 : slotsOf(layer);
}

export function placeRow(layer: StoredLayer, row: number, length: number): PlacedRow {
  const { className, name, fields, leftPadding } = layer;
  if (className === 'ArraysCache') return place([between(0, 1)], length, Math.min(length, 1));
  const slots = slotsOf(layer);
  const within = (what: string, value: unknown, most = slots): number =>
    check.integer(`${what} of ${name}`, value, 0, most);
  const { keep = 0, startPosition = 0, rotated } = fields;
  if (fields.maxSize === undefined && !leftPadding) {
    const held = within('the tokens', length - startPosition);
    return place([between(0, held)], length, held);
  }

  const idx = within('idx', fields.idx ?? slots);
  const wrapped = leftPadding ? rotated : idx < slots && idx < length;
  if (wrapped) within('keep', keep, idx);
  const order = wrapped
    ? [between(0, keep), between(idx, slots), between(keep, idx)]
    : [between(0, idx)];
  const padding = leftPadding ? check.signedInteger(`the padding of ${name}`, leftPadding[row]) : 0;
  const held = countPositions(order) - Math.max(0, padding);
  // All of a row's tokens are there, or for a ring at least the sinks and one more.
  const least = Math.min(length, fields.maxSize === undefined ? Infinity : keep + 1);
  if (held < least || held > length) {
    const what = least < length ? `${least} to ${length}` : String(length);
    throw expected(`the tokens in row ${row} of ${name}`, what, held);
  }
  return place(order, length, held, keep);
}

/** Of the slots in time `order`, the last `held` have the sinks and then the latest positions. */
function place(order: readonly Range[], length: number, held: number, sinks = 0): PlacedRow {
  const oldest = held === length ? 0 : length - held + sinks;
  const ranges = oldest === 0 ? [between(0, length)] : [between(0, sinks), between(oldest, length)];
  const runs: Run[] = [];
  let column = countPositions(order) - held;
  for (const { start, end } of ranges) {
    let position = start - column;
    for (const slots of order) {
      const run = { start: position, end: position + slots.end - slots.start, slot: slots.start };
      runs.push(...clipRun(run, between(start, end)));
      position = run.end;
    }
    column += end - start;
  }
  return { length, oldest, runs };
}

/** The part of a run within a range, if there is one. */
export function clipRun(run: Run, range: Range): Run[] {
  const [start, end] = [Math.max(run.start, range.start), Math.min(run.end, range.end)];
  return start < end ? [{ start, end, slot: run.slot + start - run.start }] : [];
}
