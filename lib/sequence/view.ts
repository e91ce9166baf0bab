// Which positions the last few columns of a layer can see, for attention, fetches and masks.

import type { QueryRun, View } from '../device/driver';
import { newHostArray } from '../device/host-data';
import type { RowExtents } from '../device/packet';
import { countPositions, type Range } from '../memory/page';
import { expected, MetalKVError } from '../util/errors';
import type { Activity } from './activity';
import type { Layer } from './layer';
import type { Row } from './row';
import type { StepLayout } from './step-layout';

/** The counters of a row that decide what can be seen: as they are, or as an append will leave them. */
export type RowCounters = Pick<Row, 'length' | 'floor' | 'savepoint'>;

/** A layer, or a forecast of one. */
export type LayerCounters = Pick<Layer, 'spec' | 'activity'> & { rows: readonly RowCounters[] };

/** The columns of a fetch: each row's positions, right-justified. */
export interface Columns {
  ranges: Range[][];
  width: number;
  leftPad: number[];
}

/** Each row's real tokens among the last `queries` columns, in a tensor with a row for each. */
function queryRuns({ activity, rows }: LayerCounters, queries: number): QueryRun[] {
  const inPrefill = activity.kind === 'prefill';
  const available = inPrefill
    ? activity.columns
    : activity.kind === 'step'
      ? appendedLayout(activity).tokens
      : rows.reduce((longest, row) => Math.max(longest, row.length), 0);
  if (available === 0) throw new MetalKVError('ERR_STATE', 'The cache is empty: append first');
  if (queries > available) {
    const where = inPrefill || activity.kind === 'step' ? ` in this ${activity.kind}` : '';
    const what = `at most the ${available} columns appended${where}`;
    throw expected('the number of queries', what, queries, 'ERR_OUT_OF_RANGE');
  }
  return rows.map(({ length, savepoint }, row) => {
    // Outside a padded prefill, every row ends at the last column.
    const before = activity.kind === 'step' ? (savepoint?.length ?? 0) : 0;
    const real =
      inPrefill && savepoint
        ? savepoint.columns
        : { start: available - (length - before), end: available };
    const first = Math.max(real.start, available - queries);
    const count = Math.max(Math.min(real.end, available) - first, 0);
    const column = count > 0 ? first - (available - queries) : 0;
    return { row, column, count, position: length - count };
  });
}

function appendedLayout({ layout, appended }: Activity & { kind: 'step' }): StepLayout {
  if (appended) return layout;
  throw new MetalKVError('ERR_STATE', "This layer lacks the step's tokens: append first");
}

/** The positions that a row's last `count` tokens see. Throws if the ring has dropped some. */
function visible({ spec }: LayerCounters, row: RowCounters, count: number, start = 0): Range[] {
  const { retention } = spec;
  const first = retention.firstSeenBy(row.length - count);
  if (Math.max(first, start) >= row.floor || !retention.needsCheckpoints) {
    return retention.sinksAnd(Math.max(first, row.floor), row.length, start);
  }
  const most = Math.max(0, row.length - row.floor - retention.window + 1);
  const why = retention.ring
    ? 'a wrapped contiguous ring has the windows of at most rewindSlack + 1 tokens'
    : 'a ring has the windows of its slack and of its last chunk';
  throw new MetalKVError(
    'ERR_OUT_OF_RANGE',
    `Expected at most ${most} queries, received ${count}: ${why}`,
  );
}

/** What attention reads for the last `queries` columns, or for all the tokens of a step. */
export function viewOf(layer: Layer, queries: number): View {
  const { activity } = layer;
  const runs = activity.kind === 'step' ? appendedLayout(activity).runs : queryRuns(layer, queries);
  const rows: RowExtents[] = [];
  layer.rows.forEach((row, index) => {
    if (runs[index].count === 0) return;
    for (const { start, end } of visible(layer, row, runs[index].count)) {
      rows.push({ row: index, column: 0, extents: row.extentsIn(start, end) });
    }
  });
  return { runs, rows };
}

/** Without `queries`, each row's latest window. */
export function columnsOf(layer: LayerCounters, queries: number | undefined, start = 0): Columns {
  const { rows, spec } = layer;
  const offset = rows.reduce((longest, row) => Math.max(longest, row.length), 0);
  if (offset === 0)
    throw new MetalKVError('ERR_STATE', 'The cache is empty: there is nothing to fetch');
  if (start > offset) throw expected('start', `at most ${offset}`, start, 'ERR_OUT_OF_RANGE');
  const runs = queries === undefined ? undefined : queryRuns(layer, queries);
  const ranges = rows.map((row, i) =>
    runs
      ? visible(layer, row, Math.max(runs[i].count, 1), start)
      : spec.retention.sinksAnd(
          Math.max(spec.retention.oldestNeededAt(row.length), row.floor),
          row.length,
          start,
        ),
  );
  const counts = ranges.map(countPositions);
  const width = counts.reduce((most, count) => Math.max(most, count));
  return { ranges, width, leftPad: counts.map((count) => width - count) };
}

/** Which of the columns of `fetch({ queries })` each query sees. */
export interface Mask {
  /** 1 where the query sees the column, else 0. */
  data: Uint8Array;
  /** Batch, queries, and the width of the fetch. */
  shape: [number, number, number];
}

export function maskOf(layer: Layer, queries: number, window: number): Mask {
  if (layer.activity.kind === 'step' && !layer.activity.layout.isCausal) {
    const message =
      'makeMask() is causal, so it cannot show trees or bidirectional spans; use attend()';
    throw new MetalKVError('ERR_UNSUPPORTED', message);
  }
  const { retention } = layer.spec;
  const { ranges, width, leftPad } = columnsOf(layer, queries);
  const data = newHostArray(Uint8Array, ranges.length * queries * width);
  queryRuns(layer, queries).forEach((run, row) => {
    for (let query = 0; query < queries; query++) {
      const line = (row * queries + query) * width;
      const position = run.position + query - run.column;
      if (query < run.column || query >= run.column + run.count) {
        data[line] = 1; // so that a padding query's softmax stays finite
        continue;
      }
      const first = Math.max(position - window + 1, retention.firstSeenBy(position));
      const seen = retention.sinksAnd(first, position + 1);
      let column = line + leftPad[row];
      for (const held of ranges[row]) {
        for (const { start, end } of seen) {
          const [from, to] = [Math.max(start, held.start), Math.min(end, held.end)];
          if (from < to) data.fill(1, column + from - held.start, column + to - held.start);
        }
        column += held.end - held.start;
      }
    }
  });
  return { data, shape: [ranges.length, queries, width] };
}
