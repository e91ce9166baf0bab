// The ways in which an engine with buffers of its own puts tokens into a layer.

import type { Dense } from '../device/packet';
import type { Range } from '../memory/page';
import type { Block } from '../memory/slab';
import { Transaction } from '../memory/transaction';
import { MetalKVError } from '../util/errors';
import { assertAppendable } from './activity';
import type { Layer } from './layer';
import { advance, floorAfter, placementsOf, planPages } from './placement';
import { planWrites } from './write';

/** Past its sinks, the positions of a row that an engine can find, with those that it is to write. */
export function locatable({ activity, rows, spec: { retention } }: Layer, index: number): Range {
  const row = rows[index];
  let end = row.length + (activity.kind === 'write' ? activity.columns : 0);
  if (activity.kind === 'step') {
    const { position, count } = activity.layout.runs[index];
    end = position + count;
  }
  return { start: retention.floorOf(retention.oldestAfterWrite(row, end, true), row.floor), end };
}

/** Plans the write of one token, from device tensors, at a position that is the row's fill or before. */
export function planStore(
  layer: Layer,
  index: number,
  position: number,
  tensors: readonly Dense[],
  tx: Transaction,
): void {
  const { planes, retention } = layer.spec;
  const { driver } = layer.context;
  const row = layer.planRows(1, tx)[index];
  // Exact copies do not reach as far back as the tokens that they copy.
  if (position >= retention.sinks && position < row.floor) return;
  const queue = (): void => {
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
  const placement = { row, index, source: 0, column: 0, start: row.length, end };
  if (position < row.length) {
    row.planOverwrite(position, tx);
    tx.onCommit(queue);
  } else {
    planPages(layer, placement, [placement], tx);
    planWrites(layer, [placement], queue, tx);
  }
  tx.onCommit(() => advance(layer, [placement], 0));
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
        const details = {
          row: placement.index,
          bound: Math.max(placement.start, ring.sinks) + slots,
        };
        throw new MetalKVError('ERR_CAPACITY', message, { details });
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

/** Moves the rows on over what the engine has written: after `beginWrite`, or the tokens of a step. */
export function commitWrite(layer: Layer): void {
  const { activity, schedule, spec } = layer;
  if (activity.kind === 'step') {
    const { tokens } = activity.layout;
    assertAppendable(activity);
    return advance(layer, placementsOf(layer, layer.rows, tokens), tokens);
  }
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
