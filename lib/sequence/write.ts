// Every way in which tokens enter a layer.

import type { Dense, RowExtents } from '../device/packet';
import { MetalKVError } from '../util/errors';
import type { Range } from '../memory/page';
import type { Row } from './row';
import type { Block } from '../memory/slab';
import { Transaction } from '../memory/transaction';
import type { Layer } from './layer';
import { isWindowed, oldestAt, sinksAnd } from './spec';

/** The positions that a write gives the row at `index`, from the input's `column` on. */
export interface Span extends Range {
  readonly row: Row;
  readonly index: number;
  readonly column: number;
}

/** What a row takes of the next `columns` columns: all of them, unless some are its padding. */
export function spanOf({ activity }: Layer, row: Row, index: number, columns: number): Span {
  const start = row.length;
  if (activity.kind !== 'prefill') return { row, index, column: 0, start, end: start + columns };
  const first = Math.max(row.prefillColumns.start - activity.columns, 0);
  const last = Math.min(row.prefillColumns.end - activity.columns, columns);
  return { row, index, column: first, start, end: start + Math.max(last - first, 0) };
}

function oldestAfter({ spec, activity }: Layer, { row, end }: Span): number {
  // A round keeps all that a rollback may need, unless the write itself overwrites it.
  if (activity.kind === 'round' && !spec.contiguous) return row.oldest;
  return Math.max(row.oldest, oldestAt(spec, end));
}

/** The first position that can still be read after the write: a paged ring keeps its last chunk. */
export function floorAfter(layer: Layer, span: Span): number {
  const { contiguous, recurrent, window } = layer.spec;
  const oldest = oldestAfter(layer, span);
  if (contiguous || recurrent) return oldest;
  return Math.min(oldest, Math.max(span.row.floor, span.start - window + 1));
}

/** Checks the span against the layer's limits, and gets pages for `ranges` of it. */
function planPages(layer: Layer, span: Span, ranges: readonly Range[], tx: Transaction): void {
  const { spec, activity } = layer;
  const { row, index, end } = span;
  layer.assertFits(end);
  const draft = end - row.roundStart;
  if (activity.kind === 'round' && spec.contiguous && isWindowed(spec) && draft > spec.slack) {
    throw new MetalKVError(
      'ERR_CAPACITY',
      `A draft of ${draft} tokens is longer than this contiguous ring's rewindSlack of ${spec.slack}`,
    );
  }
  row.planAppend(ranges, floorAfter(layer, span), layer.allowance(index, row), tx);
}

function advance(layer: Layer, spans: readonly Span[], columns: number): void {
  for (const span of spans) {
    const { row } = span;
    row.floor = floorAfter(layer, span);
    row.oldest = oldestAfter(layer, span);
    row.length = span.end;
    row.trim();
  }
  if (layer.activity.kind === 'prefill') layer.activity.columns += columns;
  layer.changed();
}

/** Plans `write` for the spans, in parts if snapshots are due in between. */
function planWrites(
  layer: Layer,
  spans: readonly Span[],
  write: (spans: readonly Span[]) => void,
  tx: Transaction,
): void {
  const { schedule } = layer;
  if (spans.length === 0) return;
  if (!schedule) return tx.onCommit(() => write(spans));
  let rest = spans[0];
  for (const offset of schedule.due(rest.start, rest.end)) {
    const part = { ...rest, end: offset };
    tx.onCommit(() => write([part]));
    schedule.planCapture(layer, rest.row, offset, tx);
    rest = { ...rest, column: rest.column + offset - rest.start, start: offset };
  }
  if (rest.start < rest.end) tx.onCommit(() => write([rest]));
}

/** The extents of a contiguous ring's span, less the tokens that its own later ones overwrite. */
function ringExtents({ spec }: Layer, { row, index, column, start, end }: Span): RowExtents[] {
  const { page } = row.extentsIn(0, 1)[0];
  return sinksAnd(spec, oldestAt(spec, end), end, start).map((range) => ({
    row: index,
    column: column + range.start - start,
    extents: [{ page, slot: 0, ...range }],
  }));
}

function writeSpans(layer: Layer, tensors: readonly Dense[], spans: readonly Span[]): void {
  const { planes, contiguous, sinks, window, slack } = layer.spec;
  const { driver } = layer.context;
  if (contiguous && isWindowed(layer.spec)) {
    const rows = spans.flatMap((span) => ringExtents(layer, span));
    driver.write({ planes, tensors, rows }, { capacity: sinks + window + slack, sinks });
    return;
  }
  const rows = spans.map(({ row, index, column, start, end }) => ({
    row: index,
    column,
    extents: row.extentsIn(start, end),
  }));
  driver.write({ planes, tensors, rows });
}

function spansOf(layer: Layer, rows: readonly Row[], columns: number): Span[] {
  const spans: Span[] = [];
  for (let index = 0; index < rows.length; index++) {
    const span = spanOf(layer, rows[index], index, columns);
    if (span.start < span.end) spans.push(span);
  }
  return spans;
}

/** Appends a tensor to each plane of `rows`, which are the layer's by the time this commits. */
export function planAppend(
  layer: Layer,
  rows: readonly Row[],
  tensors: readonly Dense[],
  tx: Transaction,
): void {
  const { columns } = tensors[0];
  const spans = spansOf(layer, rows, columns);
  for (const span of spans) planPages(layer, span, [span], tx);
  planWrites(layer, spans, (parts) => writeSpans(layer, tensors, parts), tx);
  tx.onCommit(() => advance(layer, spans, columns));
}

/** A recurrent layer's states after the first `columns` columns of an update. */
export interface States {
  readonly columns: number;
  readonly tensors: readonly Dense[];
}

/** Moves a recurrent layer on. `steps` ascend, and the last of them ends the update. */
export function update(layer: Layer, steps: readonly States[]): void {
  const last = steps[steps.length - 1];
  const { schedule, activity } = layer;
  Transaction.run((tx) => {
    const spans = spansOf(layer, layer.planRows(last.tensors[0].rows, tx), last.columns);
    const writes = steps.map((): Span[] => []);
    const captures: number[] = [];
    for (const span of spans) {
      const due = schedule?.due(span.start, span.end) ?? [];
      const ranges: Range[] = [];
      steps.forEach((step, i) => {
        const end = step === last ? span.end : span.start + step.columns - span.column;
        const wanted = activity.kind === 'round' || due.includes(end);
        if (step !== last && (!wanted || end <= span.start || end >= span.end)) return;
        ranges.push({ start: end - 1, end });
        writes[i].push({ ...span, column: 0, start: end - 1, end });
        if (due.includes(end)) captures.push(end);
      });
      planPages(layer, span, ranges, tx);
    }
    steps.forEach(({ tensors }, i) => {
      if (writes[i].length > 0) tx.onCommit(() => writeSpans(layer, tensors, writes[i]));
    });
    for (const offset of captures) schedule?.planCapture(layer, spans[0].row, offset, tx);
    tx.onCommit(() => advance(layer, spans, last.columns));
  });
}

/** Writes one token, from device tensors, at a position that is held or is the row's fill. */
export function store(
  layer: Layer,
  index: number,
  position: number,
  tensors: readonly Dense[],
): void {
  const { planes } = layer.spec;
  const { driver } = layer.context;
  Transaction.run((tx) => {
    const row = layer.planRows(1, tx)[index];
    const write = (): void => {
      const extents = row.extentsIn(position, position + 1);
      if (planes.some((plane, i) => plane.dtype !== tensors[i].dtype)) {
        return driver.write({ planes, tensors, rows: [{ row: 0, column: 0, extents }] });
      }
      const { page, slot } = extents[0];
      driver.copy(
        planes.map(({ tokenBytes }, i) => ({
          source: tensors[i].source as Block,
          sourceOffset: tensors[i].offset,
          target: page.block,
          targetOffset: page.shape.offsetOf(i, slot),
          bytes: tokenBytes,
        })),
      );
    };
    const end = Math.max(row.length, position + 1);
    const span = { row, index, column: 0, start: row.length, end };
    if (position < row.length) {
      row.planOverwrite(position, tx);
      tx.onCommit(write);
    } else {
      planPages(layer, span, [span], tx);
      planWrites(layer, [span], write, tx);
    }
    tx.onCommit(() => advance(layer, [span], 0));
  });
}

/** Makes the next `columns` positions of every row private, for an engine to write. */
export function beginWrite(layer: Layer, columns: number): void {
  const { spec } = layer;
  const slots = spec.window + spec.slack;
  Transaction.run((tx) => {
    const spans = spansOf(layer, layer.planRows(1, tx), columns);
    for (const span of spans) {
      if (spec.contiguous && span.end - Math.max(span.start, spec.sinks) > slots) {
        const message = `${columns} tokens would lap this contiguous ring of ${slots} slots`;
        throw new MetalKVError('ERR_CAPACITY', message);
      }
      planPages(layer, span, [span], tx);
    }
    tx.onCommit(() => {
      // The new positions may have taken the slots of the oldest.
      for (const span of spans) span.row.floor = floorAfter(layer, span);
      layer.activity = { kind: 'write', columns, within: layer.activity };
    });
  });
}

export function commitWrite(layer: Layer): void {
  const { activity, schedule, spec } = layer;
  if (activity.kind !== 'write') {
    throw new MetalKVError('ERR_STATE', 'commitWrite() needs a beginWrite() before it');
  }
  const spans = spansOf(layer, layer.rows, activity.columns);
  Transaction.run((tx) => {
    for (const { row, start, end } of spans) {
      for (const offset of schedule?.due(start, end) ?? []) {
        // In a contiguous ring, the engine's later tokens may have overwritten that window.
        if (spec.contiguous && Math.max(offset - spec.window, spec.sinks) < oldestAt(spec, end))
          continue;
        schedule?.planCapture(layer, row, offset, tx);
      }
    }
    tx.onCommit(() => {
      layer.activity = activity.within;
      advance(layer, spans, 0);
    });
  });
}
