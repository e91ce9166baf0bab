import type { Context, Resource } from '../device/context';
import type { Range } from '../memory/page';
import { Transaction } from '../memory/transaction';
import { MetalKVError } from '../util/errors';
import { type ActivityKind, IDLE } from './activity';
import { Image, type LayerImage } from './image';
import type { Layer } from './layer';
import { demandsOfFills } from './room';
import type { Fill, Row } from './row';
import { bareSavepoint, exactSavepoint, rollBack, settle } from './savepoint';
import { Schedule } from './schedule';

/**
 * The layers of one cache, which change together or not at all. Its methods trust their arguments,
 * and that the layers are in a state to do what is asked: `assertCan` and `assertAligned` check that.
 */
export class Stack implements Resource {
  readonly context: Context;
  /** One layer, or all those of a model. Exact copies come last, so the others keep their numbers. */
  readonly layers: readonly Layer[];
  /** The `version` at which the layers were last known to stand at the same offsets. */
  private alignedAt = -1;

  constructor(
    layers: readonly Layer[],
    /** Equal for caches that can exchange rows. It is part of the keys of stored prefixes. */
    readonly geometry: string,
  ) {
    const isCopy = ({ spec }: Layer): number => Number(spec.retention.kind === 'exact');
    this.layers = layers.toSorted((a, b) => isCopy(a) - isCopy(b));
    this.context = layers[0].context;
  }

  /** The layer that is furthest behind. In the middle of a forward pass it speaks for them all. */
  get laggard(): Layer {
    return this.layers.reduce((behind, layer) =>
      layer.progress < behind.progress ? layer : behind,
    );
  }

  /** The most tokens that a row may have. */
  get bound(): number {
    return this.layers.reduce((least, layer) => Math.min(least, layer.bound), Infinity);
  }

  private get version(): number {
    return this.layers.reduce((sum, layer) => sum + layer.version, 0);
  }

  /** Where the tokens of a row begin that a `discard` has moved, if it has any. */
  shiftedFrom(row: number): number | undefined {
    const marks = this.layers.flatMap(({ rows }) => rows.at(row)?.shiftedFrom ?? []);
    return marks.length > 0 ? marks.reduce((a, b) => Math.min(a, b)) : undefined;
  }

  /** Throws unless every layer is idle, or in the middle of something in `allowed`. */
  assertCan(action: string, allowed?: readonly ActivityKind[]): void {
    for (const layer of this.layers) layer.assertCan(action, allowed);
  }

  /** Like `assertCan`, and every layer has to stand at the same offsets. */
  assertAligned(action: string, allowed?: readonly ActivityKind[]): void {
    this.assertCan(action, allowed);
    if (this.alignedAt === this.version) return;
    const { layers } = this;
    const first = layers[0].rows;
    const odd = layers.findIndex(
      ({ rows }) =>
        rows.length !== first.length || rows.some((row, i) => row.length !== first[i].length),
    );
    if (odd < 0) return void (this.alignedAt = this.version);
    const offsets = ({ rows }: Layer): string => `[${rows.map((row) => row.length).join(', ')}]`;
    throw new MetalKVError(
      'ERR_STATE',
      `Cannot ${action} while layer 0 stands at ${offsets(layers[0])} and layer ${odd} at ` +
        `${offsets(layers[odd])}; finish the step, or rewind`,
    );
  }

  release(): void {
    for (const layer of this.layers) layer.release();
  }

  reset(): void {
    for (const layer of this.layers) layer.reset();
    this.dropLoneRows();
  }

  /** `positions` has each layer's for each row. */
  rewind(positions: readonly (readonly number[])[]): void {
    this.forgetFailedPass();
    this.layers.forEach((layer, i) => layer.rewind(positions[i]));
    this.dropLoneRows();
  }

  /** A pass that failed has left snapshots in its first layers only, which can never be whole. */
  forgetFailedPass(): void {
    const { schedule, offset } = this.laggard;
    if (!schedule) return;
    const unreached = schedule.due(offset, Infinity).at(0) ?? Infinity;
    for (const layer of this.layers) {
      if (layer.offset > offset && layer.schedule?.offsets === schedule.offsets) {
        layer.schedule.forgetAfter(unreached - 1);
      }
    }
  }

  /** Plans a change of each layer, and commits them all or none. */
  change(plan: (layer: Layer, tx: Transaction, index: number) => void): void {
    Transaction.run((tx) => this.layers.forEach((layer, index) => plan(layer, tx, index)));
  }

  /** Keeps all calls off the cache until the result is called. */
  lock(): () => void {
    for (const layer of this.layers) layer.activity = { kind: 'restore' };
    return () => this.layers.forEach((layer) => (layer.activity = IDLE));
  }

  /** Takes the bounds of `source`, and a copy of the rows that `choose` gives of each layer. */
  copyFrom(source: Stack, choose: (rows: readonly Row[]) => readonly Row[]): void {
    this.change((layer, tx, index) => {
      layer.bound = source.layers[index].bound;
      const rows = choose(source.layers[index].rows).map((row) => layer.planCopy(row, tx));
      tx.onCommit(() => layer.replaceRows(rows));
    });
  }

  /** Adds a copy of the rows of each source. One with no rows adds an empty row. */
  merge(sources: readonly Stack[]): void {
    this.change((layer, tx, index) => {
      const added = sources.flatMap(({ layers }) => {
        const { rows } = layers[index];
        return rows.length > 0 ? rows : [layer.newRow()];
      });
      layer.assertCanHold(layer.rows.length + added.length);
      const rows = added.map((row, i) => layer.planCopy(row, tx, undefined, layer.rows.length + i));
      tx.onCommit(() => layer.addRows(rows));
    });
    this.alignedAt = this.version;
  }

  /** Keeps those rows, in that order. A row that repeats is copied. With none, any activity ends. */
  select(indices: readonly number[]): void {
    const firsts = new Map(indices.map((index, place) => [index, place] as const).reverse());
    this.change((layer, tx) => {
      layer.assertCanHold(indices.length);
      const rows = indices.map((index, place) =>
        firsts.get(index) === place ? layer.rows[index] : layer.planTwin(layer.rows[index], tx),
      );
      tx.onCommit(() => {
        layer.replaceRows(rows);
        if (rows.length === 0) layer.end();
      });
    });
  }

  /** `columns` has, for each row, those of the coming appends that are its tokens. */
  beginPrefill(columns: readonly Range[]): void {
    this.change((layer, tx) => {
      const hadRows = layer.rows.length > 0;
      const savepoints = layer.planRows(columns.length, tx).map((row, i) => {
        layer.assertFits(row.length + columns[i].end - columns[i].start, i);
        return exactSavepoint(layer, row, columns[i]);
      });
      tx.onCommit(() => layer.begin({ kind: 'prefill', columns: 0, hadRows }, savepoints));
    });
  }

  /** The last chunk stays readable, as after any append. */
  endPrefill(): void {
    for (const layer of this.layers) {
      for (const row of layer.rows) {
        row.dropSavepoint();
        row.moveTo(row.length, row.oldest, row.floor);
      }
      layer.end();
    }
  }

  beginRound(): void {
    for (const layer of this.layers) {
      for (const row of layer.rows) row.moveTo(row.length, row.oldest);
      layer.changed();
      layer.begin({ kind: 'round', hadRows: layer.rows.length > 0 }, layer.rows.map(bareSavepoint));
    }
  }

  /** `positions` has each layer's for each row. Rejected drafts leave no scheduled snapshot. */
  endRound(positions: readonly (readonly number[])[]): void {
    this.layers.forEach((layer, i) => {
      settle(layer, positions[i]);
      layer.schedule?.forgetAfter(layer.offset);
    });
    this.dropLoneRows();
  }

  /** Undoes a padded prefill or a round. */
  rollBack(keepsRows: boolean): void {
    for (const layer of this.layers) {
      rollBack(layer, keepsRows);
      layer.schedule?.forgetAfter(layer.offset);
    }
    this.dropLoneRows();
  }

  /** Positions from `start` up to each row's fill. The caller owns the image. */
  capture(start: number): Image {
    const parts = Transaction.run((tx) =>
      this.layers.map((layer) => layer.bareImage().planRows(layer.rows, start, Infinity, tx)),
    );
    return new Image(this.context, this.geometry, start, this.laggard.offset, parts);
  }

  /** All that the rows hold, with the slack of their windows. The caller releases the images. */
  captureHeld(): LayerImage[] {
    return Transaction.run((tx) =>
      this.layers.map((layer) => layer.bareImage().planHeld(layer.rows, tx)),
    );
  }

  /** Gives each layer of a new cache its rows, which `write` fills before their lengths are set. */
  async populate(fills: readonly (readonly Fill[])[], write: () => Promise<void>): Promise<void> {
    // Nothing is evicted for rows that cannot fit.
    this.context.pool.assertRoom(
      this.layers.flatMap((layer, i) => demandsOfFills(layer, fills[i])),
    );
    this.layers.forEach((layer, i) => layer.replaceRows(fills[i].map(() => layer.newRow())));
    await write();
    this.layers.forEach((layer, i) => {
      layer.rows.forEach((row, r) => {
        const { length, oldest, shiftedFrom } = fills[i][r];
        row.shiftedFrom = shiftedFrom;
        row.moveTo(length, oldest);
      });
      layer.changed();
    });
  }

  /** Has a snapshot captured at each of the ascending `offsets`, as the one row reaches it. */
  schedule(offsets: readonly number[]): void {
    if (this.layers.some((layer) => layer.schedule)) {
      const message = 'Snapshots are already scheduled; call takeSnapshots() first';
      throw new MetalKVError('ERR_STATE', message);
    }
    for (const layer of this.layers) {
      layer.schedule = new Schedule(layer.bareImage(), layer.offset, offsets);
    }
  }

  /** Ends the schedule. An offset gives null unless all layers have captured it, recurrent ones aside. */
  takeScheduled(): (Image | null)[] {
    const { layers } = this;
    const { schedule } = layers[0];
    if (layers.some((layer) => layer.schedule?.offsets !== schedule?.offsets)) {
      throw new MetalKVError('ERR_STATE', "The model's layers do not have the same schedule");
    }
    const images = schedule?.offsets.map((end, i) => {
      const captures = layers.map((layer) => layer.schedule?.captures[i]);
      const isLost = layers.some(
        ({ spec }, at) => !captures[at] && spec.retention.kind !== 'state',
      );
      if (isLost || !captures.some(Boolean)) {
        for (const capture of captures) capture?.release();
        return null;
      }
      // A recurrent layer that had no state there leaves a bare range, which can still be merged.
      const parts = captures.map((capture, index) => capture ?? layers[index].bareImage());
      return new Image(this.context, this.geometry, schedule.startOf(i), end, parts);
    });
    for (const layer of layers) layer.schedule = null;
    return images ?? [];
  }

  /** A first pass that failed and was undone leaves empty rows in the layers that it reached. */
  private dropLoneRows(): void {
    const { layers } = this;
    if (layers.every(({ rows }) => rows.length > 0)) return;
    if (layers.every(({ offset }) => offset === 0))
      for (const layer of layers) layer.replaceRows([]);
  }
}
