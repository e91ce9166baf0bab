// Checks of what a step is begun and committed with.

import { MAX_POSITION } from '../device/dtype';
import type { Range } from '../memory/page';
import { MAX_BATCH } from '../sequence/layer';
import type { Row } from '../sequence/row';
import type { Kept } from '../sequence/step';
import type { RowInput, StepLayout } from '../sequence/step-layout';
import * as check from '../util/check';
import { expected, MetalKVError } from '../util/errors';
import { perRow } from './arguments';

const tokenCount = (name: string, value: unknown): number =>
  check.integer(name, value, 0, MAX_POSITION);

/** A count of tokens for each row. */
export function checkLengths(value: unknown): number[] {
  const { length } = Object(value) as { length?: unknown };
  if (typeof length === 'number' && length > MAX_BATCH) {
    throw expected('the length of lengths', `at most ${MAX_BATCH}`, length, 'ERR_OUT_OF_RANGE');
  }
  const lengths = check.list('lengths', value, tokenCount);
  if (lengths.length === 0) throw expected('lengths', 'at least one row', lengths);
  return lengths;
}

/** The options of `beginStep`, checked as far as they can be without the cache. */
export interface CheckedStep {
  lengths: number[];
  parents: (number[] | undefined)[];
  spans: (Range & { row: number })[];
}

export function checkStep(options: unknown): CheckedStep {
  const given = check.options('options', options, ['lengths', 'parents', 'bidirectional']);
  const lengths = checkLengths(given.lengths);
  const { parents, bidirectional = [] } = given;
  const trees = parents === undefined ? [] : check.list('parents', parents, checkTree);
  if (parents !== undefined) perRow('parents', trees, lengths.length);
  trees.forEach((tree, row) => {
    if (!tree || tree.length === lengths[row]) return;
    const what = `${lengths[row]}, the row's tokens,`;
    throw expected(`the length of parents[${row}]`, what, tree.length, 'ERR_SHAPE_MISMATCH');
  });
  const spans = check.list('bidirectional', bidirectional, (name, value) => {
    const span = check.options(name, value, ['row', 'start', 'end']);
    const row = check.index(`${name}.row`, span.row, lengths.length);
    const start = check.signedInteger(`${name}.start`, span.start);
    return { row, start, end: check.integer(`${name}.end`, span.end, start + 1) };
  });
  return { lengths, parents: trees, spans };
}

function checkTree(name: string, value: unknown): number[] | undefined {
  if (value === null || value === undefined) return undefined;
  const parents = check.list(name, value, check.signedInteger);
  const bad = parents.findIndex((parent, token) => parent < -1 || parent >= token);
  if (bad < 0) return parents;
  const what = bad > 0 ? `-1 or an earlier token, below ${bad},` : '-1';
  throw expected(`${name}[${bad}]`, what, parents[bad], 'ERR_OUT_OF_RANGE');
}

/** What each of `rows`, of which there may be none yet, brings to the step. */
export function inputsOf(
  { lengths, parents, spans }: CheckedStep,
  rows: readonly Row[],
): RowInput[] {
  const byRow: Range[][] = [];
  for (const { row, start, end } of spans.toSorted((a, b) => a.start - b.start)) {
    const name = `a bidirectional span of row ${row}`;
    const held = rows[row]?.length ?? 0;
    if (start < held || end > held + lengths[row]) {
      const what = `positions within the step, [${held}, ${held + lengths[row]}),`;
      throw expected(name, what, { start, end }, 'ERR_OUT_OF_RANGE');
    }
    if (parents[row]) {
      const message = `Row ${row} cannot be a tree of drafts and have bidirectional spans too`;
      throw new MetalKVError('ERR_INVALID_ARGUMENT', message);
    }
    const own = (byRow[row] ??= []);
    if (start - held < (own.at(-1)?.end ?? 0)) {
      throw expected(name, 'positions that no other span has', { start, end });
    }
    own.push({ start: start - held, end: end - held });
  }
  return lengths.map((length, row) => ({
    length,
    parents: length > 0 ? parents[row] : undefined,
    spans: byRow[row],
  }));
}

/** What each row keeps. A count stands for the path of the row's first tokens. */
export function checkKeep(keep: unknown, { runs }: StepLayout): Kept[] {
  const entry = (name: string, value: unknown): Kept =>
    check.oneOrList(name, value, check.signedInteger);
  const given =
    keep === undefined
      ? runs.map(({ count }) => count)
      : perRow<Kept>('keep', check.oneOrList('keep', keep, entry), runs.length);
  return given.map((kept, row) => {
    const { count, parents } = runs[row];
    if (typeof kept === 'number') {
      if (kept < 0 || kept > count) check.index(`keep[${row}]`, kept, count + 1);
      for (let token = 0; parents && token < kept; token++) {
        if (parents[token] === token - 1) continue;
        const what = 'the indices of one path, since the row is a tree,';
        throw expected(`keep[${row}]`, what, keep === undefined ? undefined : kept);
      }
      return kept;
    }
    kept.forEach((token, place) => {
      const name = `keep[${row}][${place}]`;
      check.index(name, token, count);
      const before = place > 0 ? kept[place - 1] : -1;
      if ((parents ? parents[token] : token - 1) === before) return;
      throw expected(name, place > 0 ? `a child of token ${before}` : 'a root of the tree', token);
    });
    return kept;
  });
}
