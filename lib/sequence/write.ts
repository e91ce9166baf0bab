// Every way in which tokens enter a layer.

import type { Dense, RowExtents } from '../device/packet';
import type { Range } from '../memory/page';
import type { Block } from '../memory/slab';
import { Transaction } from '../memory/transaction';
import { MetalKVError } from '../util/errors';
import type { Layer } from './layer';
import type { Row } from './row';
import type { LayerCounters } from './view';

/** The positions that a write gives the row at `index`, from the input's `column` on. */
export interface Placement extends Range {
  readonly row: Row;
  readonly index: number;
  readonly column: number;
}

/** What a row takes of the next `columns` columns: all of them, unless some are its padding. */
function placementOf({ activity }: Layer, row: Row, index: number, columns: number): Placement {
  const start = row.length;
  if (activity.kind !== 'prefill') return { row, index, column: 0, start, end: start + columns };
  const first = Math.max(row.prefillColumns.start - activity.columns, 0);
  const last = Math.min(row.prefillColumns.end - activity.columns, columns);
  return { row, index, column: first, start, end: start + Math.max(last - first, 0) };
}

function oldestAfter({ spec, activity }: Layer, { row, end }: Placement): number {
  return spec.retention.oldestAfterWrite(row, end, activity.kind === 'round');
}

/** The first position that can still be read after the write: a paged ring keeps its last chunk. */
function floorAfter(layer: Layer, placement: Placement): number {
  const { retention } = layer.spec;
  const wanted = Math.max(placement.row.floor, placement.start - retention.window + 1);
  return retention.floorOf(oldestAfter(layer, placement), wanted);
}

/** Checks the placement against the layer's limits, and gets pages for `ranges` of it. */
function planPages(
  layer: Layer,
  placement: Placement,
  ranges: readonly Range[],
  tx: Transaction,
): void {
  const { activity } = layer;
  const { ring, slack } = layer.spec.retention;
  const { row, index, end } = placement;
  layer.assertFits(end);
  const draft = end - row.roundStart;
  if (activity.kind === 'round' && ring && draft > slack) {
    throw new MetalKVError(
      'ERR_CAPACITY',
      `A draft of ${draft} tokens is longer than this contiguous ring's rewindSlack of ${slack}`,
    );
  }
  row.planAppend(ranges, floorAfter(layer, placement), layer.allowance(index, row), tx);
}

function advance(layer: Layer, placements: readonly Placement[], columns: number): void {
  for (const placement of placements) {
    placement.row.moveTo(
      placement.end,
      oldestAfter(layer, placement),
      floorAfter(layer, placement),
    );
  }
  if (layer.activity.kind === 'prefill') layer.activity.columns += columns;
  layer.changed();
}

/** Plans `write` for the placements, in parts if snapshots are due in between. */
function planWrites(
  layer: Layer,
  placements: readonly Placement[],
  write: (placements: readonly Placement[]) => void,
  tx: Transaction,
): void {
  const { schedule } = layer;
  if (placements.length === 0) return;
  if (!schedule) return tx.onCommit(() => write(placements));
  let rest = placements[0];
  for (const offset of schedule.due(rest.start, rest.end)) {
    const part = { ...rest, end: offset };
    tx.onCommit(() => write([part]));
    schedule.planCapture(rest.row, offset, tx);
    rest = { ...rest, column: rest.column + offset - rest.start, start: offset };
  }
  if (rest.start < rest.end) tx.onCommit(() => write([rest]));
}

/** The extents of a contiguous ring's placement, less the tokens that its own later ones overwrite. */
function ringExtents({ spec }: Layer, { row, index, column, start, end }: Placement): RowExtents[] {
  const { page } = row.extentsIn(0, 1)[0];
  return spec.retention.sinksAnd(spec.retention.oldestAt(end), end, start).map((range) => ({
    row: index,
    column: column + range.start - start,
    extents: [{ page, slot: 0, ...range }],
  }));
}

function writePlacements(
  layer: Layer,
  tensors: readonly Dense[],
  placements: readonly Placement[],
): void {
  const { planes, retention } = layer.spec;
  const { driver } = layer.context;
  if (retention.ring) {
    const rows = placements.flatMap((placement) => ringExtents(layer, placement));
    driver.write({ planes, tensors, rows }, retention.ring);
    return;
  }
  const rows = placements.map(({ row, index, column, start, end }) => ({
    row: index,
    column,
    extents: row.extentsIn(start, end),
  }));
  driver.write({ planes, tensors, rows });
}

function placementsOf(layer: Layer, rows: readonly Row[], columns: number): Placement[] {
  const placements: Placement[] = [];
  for (let index = 0; index < rows.length; index++) {
    const placement = placementOf(layer, rows[index], index, columns);
    if (placement.start < placement.end) placements.push(placement);
  }
  return placements;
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
  for (const placement of placements) planPages(layer, placement, [placement], tx);
  planWrites(layer, placements, (parts) => writePlacements(layer, tensors, parts), tx);
  tx.onCommit(() => advance(layer, placements, columns));
}

/** The counters that `rows` will have once `columns` more have been appended. */
export function forecast(layer: Layer, rows: readonly Row[], columns: number): LayerCounters {
  const { spec, activity } = layer;
  return {
    spec,
    activity:
      activity.kind === 'prefill' ? { ...activity, columns: activity.columns + columns } : activity,
    rows: rows.map((row, index) => {
      const placement = placementOf(layer, row, index, columns);
      if (placement.start === placement.end) return row;
      return {
        length: placement.end,
        floor: floorAfter(layer, placement),
        prefillColumns: row.prefillColumns,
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
    const placements = placementsOf(layer, layer.planRows(last.tensors[0].rows, tx), last.columns);
    const writes = steps.map((): Placement[] => []);
    const captures: number[] = [];
    for (const placement of placements) {
      const due = schedule?.due(placement.start, placement.end) ?? [];
      const ranges: Range[] = [];
      steps.forEach((step, i) => {
        const end =
          step === last ? placement.end : placement.start + step.columns - placement.column;
        const wanted = activity.kind === 'round' || due.includes(end);
        if (step !== last && (!wanted || end <= placement.start || end >= placement.end)) return;
        ranges.push({ start: end - 1, end });
        writes[i].push({ ...placement, column: 0, start: end - 1, end });
        if (due.includes(end)) captures.push(end);
      });
      planPages(layer, placement, ranges, tx);
    }
    steps.forEach(({ tensors }, i) => {
      if (writes[i].length > 0) tx.onCommit(() => writePlacements(layer, tensors, writes[i]));
    });
    for (const offset of captures) schedule?.planCapture(placements[0].row, offset, tx);
    tx.onCommit(() => advance(layer, placements, last.columns));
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
    const placement = { row, index, column: 0, start: row.length, end };
    if (position < row.length) {
      row.planOverwrite(position, tx);
      tx.onCommit(write);
    } else {
      planPages(layer, placement, [placement], tx);
      planWrites(layer, [placement], write, tx);
    }
    tx.onCommit(() => advance(layer, [placement], 0));
  });
}

/** Makes the next `columns` positions of every row private, for an engine to write. */
export function beginWrite(layer: Layer, columns: number): void {
  const { ring } = layer.spec.retention;
  const slots = ring ? ring.capacity - ring.sinks : Infinity;
  Transaction.run((tx) => {
    const placements = placementsOf(layer, layer.planRows(1, tx), columns);
    for (const placement of placements) {
      if (ring && placement.end - Math.max(placement.start, ring.sinks) > slots) {
        const message = `${columns} tokens would lap this contiguous ring of ${slots} slots`;
        throw new MetalKVError('ERR_CAPACITY', message);
      }
      planPages(layer, placement, [placement], tx);
    }
    tx.onCommit(() => {
      // The new positions may have taken the slots of the oldest.
      for (const placement of placements) placement.row.floor = floorAfter(layer, placement);
      layer.activity = { kind: 'write', columns, within: layer.activity };
    });
  });
}

export function commitWrite(layer: Layer): void {
  const { activity, schedule, spec } = layer;
  if (activity.kind !== 'write') {
    throw new MetalKVError('ERR_STATE', 'commitWrite() needs a beginWrite() before it');
  }
  const placements = placementsOf(layer, layer.rows, activity.columns);
  Transaction.run((tx) => {
    for (const { row, start, end } of placements) {
      for (const offset of schedule?.due(start, end) ?? []) {
        // In a contiguous ring, the engine's later tokens may have overwritten that window.
        if (spec.retention.canUndo(offset, end)) schedule?.planCapture(row, offset, tx);
      }
    }
    tx.onCommit(() => {
      layer.activity = activity.within;
      advance(layer, placements, 0);
    });
  });
}
