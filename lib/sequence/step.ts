// One forward pass of a batch, from taking its pages to keeping or dropping its tokens.

import type { Resource } from '../device/context';
import { MAX_POSITION } from '../device/dtype';
import { copiesBetween } from '../memory/page';
import type { BlockCopy } from '../memory/pool';
import { Transaction } from '../memory/transaction';
import { expected, MetalKVError } from '../util/errors';
import type { Layer } from './layer';
import { needOf, rangeFor } from './room';
import { exactSavepoint, planTail, rollBack, settle, startOf } from './savepoint';
import type { Stack } from './stack';
import { type RowInput, StepLayout } from './step-layout';

/** What a row keeps of a step: its first so many tokens, or those on one path of its tree. */
export type Kept = number | readonly number[];

const countOf = (kept: Kept): number => (typeof kept === 'number' ? kept : kept.length);

/** Throws if the layers cannot take a step of these lengths, for any reason but memory. */
export function assertSteppable(stack: Stack, lengths: readonly number[]): void {
  stack.assertAligned('begin a step');
  for (const layer of stack.layers) {
    const { retention } = layer.spec;
    layer.assertCanHold(lengths.length);
    lengths.forEach((count, row) => {
      const start = layer.rows[row]?.length ?? 0;
      layer.assertFits(start + count, row);
      if (retention.canUndo(start, start + count)) return;
      const bound = Math.max(start + retention.slack, retention.mostTokens);
      const message =
        `A step of ${count} tokens in row ${row} would overwrite the window of this contiguous ` +
        `ring, whose rewindSlack is ${retention.slack}; it can take ${bound - start}`;
      throw new MetalKVError('ERR_CAPACITY', message, { details: { row, bound } });
    });
  }
  const tokens = lengths.reduce((sum, count) => sum + count);
  if (tokens > MAX_POSITION) {
    throw expected('the tokens of a step', `at most ${MAX_POSITION}`, tokens, 'ERR_OUT_OF_RANGE');
  }
}

/** A step that has its pages. Releasing it aborts it. */
export class OpenStep implements Resource {
  readonly layout: StepLayout;
  private readonly layers: readonly Layer[];
  private readonly hadRows: boolean;

  /** Takes the pages of every layer, or throws with nothing changed. */
  constructor({ layers, context }: Stack, inputs: readonly RowInput[]) {
    const { rows } = layers[0];
    const lengths = inputs.map(({ length }) => length);
    const tree = inputs.findIndex(({ parents }) => parents);
    if (tree >= 0 && layers.some(({ spec }) => spec.retention.kind === 'state')) {
      const message = `Row ${tree} is a tree of drafts, which recurrent state cannot follow`;
      throw new MetalKVError('ERR_UNSUPPORTED', message);
    }
    context.pool.assertRoom(needOf(layers, lengths).demands);
    this.layers = layers;
    this.hadRows = rows.length > 0;
    this.layout = new StepLayout(inputs, (row) => rows[row]?.length ?? 0);
    Transaction.run((tx) => layers.forEach((layer) => this.planBegin(layer, tx)));
  }

  /** `kept` has an entry for each row. It throws, and the step stays open, if a layer is not ready. */
  commit(kept: readonly Kept[]): void {
    const { layers } = this;
    const ends = kept.map((each, row) => this.layout.runs[row].position + countOf(each));
    layers.forEach((layer, index) => this.assertCanCommit(layer, index, ends));
    if (!this.layout.isCausal) this.markSpans();
    Transaction.run((tx) => {
      if (!this.layout.isCausal) tx.onCommit(() => straighten(layers, kept));
      for (const layer of layers) {
        const [row] = layer.rows;
        for (const offset of layer.schedule?.due(startOf(row), ends[0]) ?? []) {
          if (layer.spec.retention.canResume(row, offset)) {
            layer.schedule?.planCapture(row, offset, tx);
          }
        }
        tx.onCommit(() => settle(layer, ends));
      }
    });
  }

  release(): void {
    for (const layer of this.layers) if (this.holds(layer)) rollBack(layer, this.hadRows);
  }

  /** A layer leaves the step if it is emptied or disposed. */
  private holds({ activity }: Layer): boolean {
    return activity.kind === 'step' && activity.layout === this.layout;
  }

  /** A row forgets those that it does not keep, when it moves to its end. */
  private markSpans(): void {
    this.layout.runs.forEach(({ position, spans = [] }, row) => {
      for (const { start, end } of spans) {
        for (const { rows } of this.layers) rows[row].addSpan(position + start, position + end);
      }
    });
  }

  private planBegin(layer: Layer, tx: Transaction): void {
    const { layout } = this;
    const rows = layer.planRows(layout.runs.length, tx);
    const savepoints = rows.map((row, index) => {
      const { column, count } = layout.runs[index];
      const tail = count > 0 ? planTail(layer, row, tx) : undefined;
      if (count > 0) {
        row.planAppend([rangeFor(layer, row, count)], row.floor, layer.allowance(index, row), tx);
      }
      return exactSavepoint(layer, row, { start: column, end: column + count }, tail);
    });
    tx.onCommit(() => layer.begin({ kind: 'step', layout, appended: false }, savepoints));
  }

  private assertCanCommit(layer: Layer, index: number, ends: readonly number[]): void {
    const { activity, rows, spec } = layer;
    const refuse = (why: string): MetalKVError =>
      new MetalKVError('ERR_STATE', `Cannot commit the step: layer ${index} ${why}`);
    if (activity.kind !== 'step' || !this.holds(layer)) throw refuse('was emptied during it');
    if (!activity.appended && this.layout.tokens > 0) {
      throw refuse('has not appended its tokens. Append them, or abort');
    }
    const row = rows.findIndex((each, i) => !spec.retention.canResume(each, ends[i]));
    if (row < 0) return;
    throw refuse(
      `is recurrent, and has no state after ${ends[row] - startOf(rows[row])} tokens of row ` +
        `${row}. Keep all of them or none, or give update() intermediates`,
    );
  }
}

/**
 * Moves the tokens of each kept path to consecutive positions. A token can move only once the one
 * in its way has, and the copies of one operation may not overlap, so they go in waves.
 */
function straighten(layers: readonly Layer[], kept: readonly Kept[]): void {
  const waves: BlockCopy[][] = [];
  kept.forEach((path, index) => {
    if (typeof path === 'number') return;
    /** For each token that has moved, the wave after which its place is free. */
    const freedAfter = new Map<number, number>();
    path.forEach((token, place) => {
      if (token === place) return;
      const wave = (freedAfter.get(place) ?? -1) + 1;
      freedAfter.set(token, wave);
      for (const layer of layers)
        (waves[wave] ??= []).push(...copiesOf(layer, index, token, place));
    });
  });
  for (const copies of waves) layers[0].context.pool.copy(copies);
}

function copiesOf({ rows }: Layer, index: number, from: number, to: number): BlockCopy[] {
  const row = rows[index];
  const [source, target] = [from, to].map((token) => {
    const position = startOf(row) + token;
    return row.extentsIn(position, position + 1)[0];
  });
  return copiesBetween(source, target);
}
