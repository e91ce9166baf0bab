// Tokens that a `discard` has moved must never be stored as a prefix. mlx-lm has no place that says
// where they begin, so a key in the user's metadata does.

import * as check from '../../util/check';
import { type Contents, leavesOf } from '../contents';
import { parseJson } from '../safetensors';

const KEY = 'metal-kv:shifted-from';

/** The entry for the metadata, whose keys begin with `prefix`, or none if nothing was moved. */
export function shiftEntries({ layers }: Contents, prefix: string): [string, string][] {
  const shifts = leavesOf(layers)[0].fills.map(({ shiftedFrom }) => shiftedFrom ?? null);
  return shifts.some((shift) => shift !== null) ? [[prefix + KEY, JSON.stringify(shifts)]] : [];
}

/** Splits a file's metadata into the user's own and each row's shift. */
export function takeShifts(
  { [KEY]: text = '[]', ...metadata }: Record<string, string>,
  lengths: readonly number[],
): { metadata: Record<string, string>; shiftedFrom: (number | undefined)[] } {
  const shifts = check.list(KEY, parseJson(KEY, text), (name, shift) =>
    shift === null ? Infinity : check.integer(name, shift),
  );
  // A program that has changed the batch may have kept the metadata. Then any row may be any other.
  const earliest = shifts.reduce((least, shift) => Math.min(least, shift), Infinity);
  const shiftedFrom = lengths.map((length, row) => {
    const shift = shifts.length === lengths.length ? shifts[row] : earliest;
    return shift < length ? shift : undefined;
  });
  return { metadata, shiftedFrom };
}
