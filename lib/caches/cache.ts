import * as check from '../util/check';
import type { Resource } from '../device/context';
import type { Device } from '../device/device';
import { MAX_POSITION } from '../device/dtype';
import { Handle } from '../device/handle';
import { expected, MetalKVError } from '../util/errors';
import { Image, LayerImage, restoreChain, restoreWhole } from '../sequence/image';
import { type Activity, IDLE, type Layer, MAX_BATCH } from '../sequence/layer';
import { Schedule, takeScheduled } from '../sequence/schedule';
import { tokenBytes } from '../sequence/spec';
import type { Row } from '../sequence/row';
import { Transaction } from '../memory/transaction';
import { checkOffsets, checkPrefill, checkRows, perRow } from './arguments';
import { assertSameOffsets, rewindTargets, rollbackTargets } from './lockstep';
import { assertGeometry, assertOneRow, imageOf, Snapshot } from './snapshot';

/** The options of `Cache.initialize`. */
export interface InitializeOptions {
  /** The longest append that a ring reserves pages for. Default: its window, up to 512. */
  maxChunk?: number;
}

/** Which columns of the coming appends are each row's tokens. */
export interface PrefillOptions {
  /** How many tokens each row takes. */
  lengths: readonly number[];
  /** How many columns each row skips first. Default: none. */
  leftPadding?: readonly number[];
}

/** @internal What may be in progress around a call that only reads, appends or drops rows. */
export const MID_STEP = ['prefill', 'round'] as const;

/** Emptying a cache ends all that it is in the middle of, but for a restore, which locks it. */
const UNLOCKED = [...MID_STEP, 'write'] as const;

/**
 * The lifecycle of every cache: a batch of rows that can be rewound, regrouped, forked and
 * snapshotted. A `ModelCache` runs it over all its layers at once, and each call is all or nothing.
 */
export abstract class Cache extends Handle {
  /** The device that holds its memory. */
  readonly device: Device;
  /** @internal One layer, or all those of a model. */
  readonly leaves: readonly Layer[];
  /** @internal Equal for caches that can exchange rows. It is part of the keys of stored prefixes. */
  readonly geometry: string;

  /** @internal */
  constructor(device: Device, leaves: readonly Layer[], geometry: string, resource: Resource) {
    super(device.context, 'cache', resource);
    this.device = device;
    this.leaves = leaves;
    this.geometry = geometry;
  }

  /** Names the kind of cache, such as `kv:full` or `kv:mla:target:dsa`. */
  abstract signature(): string;

  /** @internal A cache made with the same options. */
  abstract spawn(): this;

  /** The length of the longest row. While a model's layers differ, that of the one furthest behind. */
  get offset(): number {
    return this.#laggard().offset;
  }

  /** The number of rows: 0 before the first append. */
  get batchSize(): number {
    return this.#laggard().rows.length;
  }

  /** Each row's next position, which is the one for RoPE. */
  get rowOffsets(): number[] {
    return this.#laggard().rows.map((row) => row.length);
  }

  /** How much shorter than the longest each row is. */
  get leftPad(): number[] {
    const { offset } = this;
    return this.rowOffsets.map((length) => offset - length);
  }

  /** The logical bytes that it holds, without padding, however many of them are shared. */
  get byteLength(): number {
    this.assertLive();
    return this.#sum((layer) => layer.byteLength);
  }

  /** One row's next position. */
  rowOffset(row: number): number {
    const { rows } = this.#laggard();
    return rows[check.index('row', row, rows.length)].length;
  }

  /** The bytes that one more token takes, while no window is full. Recurrent state takes none. */
  bytesPerToken(): number {
    this.assertLive();
    return this.#sum(({ spec }) => (spec.recurrent ? 0 : tokenBytes(spec)));
  }

  /** The `byteLength` of one row of that many tokens. */
  projectedBytes(tokens: number): number {
    this.assertLive();
    check.integer('tokens', tokens);
    const bytes = this.#sum(
      ({ spec }) => Math.min(tokens, spec.sinks + spec.window + spec.slack) * tokenBytes(spec),
    );
    return check.safeSize(`${tokens} tokens`, bytes);
  }

  /**
   * Empties the cache, sets its batch size and token bound, and reserves memory, so that appends to
   * unshared rows allocate no buffer and cannot run out. Without it, memory is taken as needed.
   */
  initialize(batchSize: number, maxSequenceLength: number, options?: InitializeOptions): void {
    check.integer('batchSize', batchSize, 1, MAX_BATCH);
    check.integer('maxSequenceLength', maxSequenceLength, 1);
    const given = check.options('options', options, ['maxChunk']).maxChunk;
    const maxChunk = given === undefined ? undefined : check.integer('maxChunk', given, 1);
    this.assertCan('initialize', UNLOCKED);
    this.#plan((layer, tx) => layer.planInitialize(batchSize, maxSequenceLength, maxChunk, tx));
  }

  /** Empties every row. The batch size, the bound and the reserved memory stay. */
  reset(): void {
    this.assertCan('reset', UNLOCKED);
    for (const layer of this.leaves) layer.reset();
  }

  /** Drops all rows and memory, which leaves the cache as new. */
  clear(): void {
    this.assertCan('clear', UNLOCKED);
    for (const layer of this.leaves) layer.release();
  }

  /** Whether `rewind` would succeed. */
  canRewind(position: number | readonly number[]): boolean {
    return this.#rewindTargets(position) !== null;
  }

  /**
   * Moves the fill of every row, or of each, back to a position. False, with nothing changed, if one
   * is negative, past the fill, or needs tokens that a window has dropped.
   */
  rewind(position: number | readonly number[]): boolean {
    const targets = this.#rewindTargets(position);
    targets?.forEach((positions, i) => this.leaves[i].rewind(positions));
    return targets !== null;
  }

  /** Drops the last `count` tokens of every row, or throws `ERR_OUT_OF_RANGE`. */
  trim(count: number): void {
    check.integer('count', count);
    this.assertAligned('trim');
    const lengths = this.rowOffsets;
    if (this.rewind(lengths.length > 0 ? lengths.map((length) => length - count) : -count)) return;
    const why =
      lengths.length > 0 && lengths.every((length) => length >= count)
        ? 'the window or state at that position is no longer held'
        : 'a row is shorter than that';
    throw new MetalKVError('ERR_OUT_OF_RANGE', `Cannot trim ${count} tokens: ${why}`);
  }

  /** An independent cache with the same rows and bound. Pages are shared until one side writes. */
  fork(): this {
    this.assertAligned('fork');
    return this.#copyOf((layer) => layer.rows);
  }

  /** A new cache of the same geometry and bound, with no rows. */
  makeEmptyBatch(): this {
    this.assertLive();
    return this.#copyOf(() => []);
  }

  /** An independent cache of that one row. */
  extractRow(row: number): this {
    this.assertAligned('extract a row', MID_STEP);
    check.index('row', row, this.batchSize);
    return this.#copyOf((layer) => [layer.rows[row]]);
  }

  /** Adds the rows of `caches`, which stay intact, after its own. One with no rows adds an empty row. */
  mergeRows(caches: readonly Cache[]): void {
    const sources = check.list('caches', caches, checkCache);
    this.assertAligned('merge rows');
    sources.forEach((source, i) => {
      this.context.assertSame(`caches[${i}]`, source.context);
      assertGeometry(`caches[${i}]`, this.geometry, source.geometry);
      source.assertAligned(`merge caches[${i}]`);
    });
    this.#plan((layer, tx, index) => {
      const added = sources.flatMap(({ leaves }) => {
        const { rows } = leaves[index];
        return rows.length > 0 ? rows : [layer.newRow()];
      });
      layer.assertCanHold(layer.rows.length + added.length);
      const rows = layer.rows.concat(added.map((row) => layer.planCopy(row, tx)));
      tx.onCommit(() => layer.replaceRows(rows));
    });
  }

  /** Keeps those rows, in that order. To retire the last row, call `clear`. */
  filterRows(keep: readonly number[]): void {
    const indices = check.list('keep', keep, check.signedInteger);
    this.assertAligned('filter rows', MID_STEP);
    checkRows(indices, this.batchSize);
    for (const layer of this.leaves) layer.replaceRows(indices.map((index) => layer.rows[index]));
  }

  /** Until `finalizePrefill`, appends are columns of a padded batch, and padding is not stored. */
  preparePrefill(options: PrefillOptions): void {
    const columns = checkPrefill(options);
    this.assertAligned('begin a padded prefill');
    perRow('lengths', columns, this.batchSize || columns.length);
    this.#plan((layer, tx) => {
      const rows = layer.planRows(columns.length, tx);
      rows.forEach((row, i) => layer.assertFits(row.length + columns[i].end - columns[i].start));
      tx.onCommit(() => {
        rows.forEach((row, i) => (row.prefillColumns = columns[i]));
        layer.activity = { kind: 'prefill', columns: 0 };
      });
    });
  }

  /** Ends a padded prefill. Rows keep the tokens that they have received. */
  finalizePrefill(): void {
    this.#assertIn('prefill', 'finalizePrefill() needs a preparePrefill() before it');
    this.assertAligned('end the prefill', ['prefill']);
    for (const layer of this.leaves) layer.activity = IDLE;
  }

  /** Begins a speculative round: whatever is appended from now on can be rolled back. */
  specRoundBegin(): void {
    this.assertAligned('begin a speculative round');
    for (const layer of this.leaves) layer.beginRound();
  }

  /** Ends the round, and keeps every token of it. */
  specRoundCommit(): void {
    this.#assertIn('round', 'specRoundCommit() needs a specRoundBegin() before it');
    this.assertAligned('commit the round', ['round']);
    for (const layer of this.leaves) layer.endRound(layer.rows.map((row) => row.length));
  }

  /** Ends the round. Every row, or each, keeps that many of the tokens appended since it began. */
  specRoundRollback(keep: number | readonly number[]): void {
    const counts = check.oneOrList('keep', keep, check.signedInteger);
    this.#assertIn('round', 'specRoundRollback() needs a specRoundBegin() before it');
    const targets = rollbackTargets(this.leaves, counts);
    targets.forEach((positions, i) => this.leaves[i].endRound(positions));
  }

  /**
   * The next position at which a recurrent layer needs a state, from the end of an `update` or from
   * its `intermediates`: every position in a round, else the next scheduled one. Null if none does.
   */
  nextBoundary(): number | null {
    this.assertLive();
    let next = Infinity;
    for (const { spec, activity, schedule, offset } of this.leaves) {
      if (!spec.recurrent) continue;
      const due = activity.kind === 'round' ? offset + 1 : schedule?.due(offset, Infinity)[0];
      next = Math.min(next, due ?? Infinity);
    }
    return next === Infinity ? null : next;
  }

  /** Positions `[start, offset)`, or null if there are none. A batch can only be taken from 0. */
  snapshot(start = 0): Snapshot | null {
    check.integer('start', start);
    this.assertAligned('take a snapshot', MID_STEP);
    if (start > 0) assertOneRow('snapshot', this);
    return start < this.offset ? Snapshot.of(this.capture(start)) : null;
  }

  /**
   * Keeps the positions before the snapshot's start, takes the snapshot's from there to `target`,
   * and makes that the fill. False, with nothing changed, if that leaves a gap, if `target` is past
   * its end, or if the window or state there was not saved. With `null`, it is `rewind`.
   */
  restore(snapshot: Snapshot | null, target?: number): boolean {
    this.assertCan('restore');
    if (snapshot === null) return this.rewind(target === undefined ? 0 : target);
    const image = imageOf('snapshot', snapshot);
    this.context.assertSame('snapshot', image.context);
    assertGeometry('snapshot', this.geometry, image.geometry);
    const fill = target === undefined ? image.end : check.signedInteger('target', target);
    if (fill <= image.start) return this.rewind(fill);
    if (fill > image.end) return false;
    this.assertAligned('restore');
    if (image.start > 0) assertOneRow('restore', this);
    if (fill < image.end) assertOneRow('restore', image);
    if (image.batchSize === 1) return restoreChain(this.leaves, [image], fill);
    restoreWhole(this.leaves, image);
    return true;
  }

  /**
   * Schedules a snapshot at each of the ascending `offsets`, to be captured as the fill reaches it,
   * even in the middle of an append. Each starts where the one before ends. It needs one row.
   */
  prepareSnapshots(offsets: readonly number[]): void {
    const ends = check.list('offsets', offsets, (name, at) =>
      check.integer(name, at, 0, MAX_POSITION),
    );
    this.assertAligned('schedule snapshots', MID_STEP);
    assertOneRow('schedule', this);
    checkOffsets(ends, this.offset);
    if (this.leaves.some((layer) => layer.schedule)) {
      throw new MetalKVError(
        'ERR_STATE',
        'Snapshots are already scheduled; call takeSnapshots() first',
      );
    }
    for (const layer of this.leaves) layer.schedule = new Schedule(layer.offset, ends);
  }

  /** Ends the schedule, and gives a snapshot for each offset: null if empty or not reached. */
  takeSnapshots(): (Snapshot | null)[] {
    this.assertAligned('take the scheduled snapshots', MID_STEP);
    return takeScheduled(this.leaves, this.geometry).map((image) => image && Snapshot.of(image));
  }

  /** @internal Positions from `start` up to each row's fill. The caller owns the image. */
  capture(start: number): Image {
    const parts = Transaction.run((tx) =>
      this.leaves.map((layer) => LayerImage.plan(layer, layer.rows, start, Infinity, tx)),
    );
    return new Image(this.context, this.geometry, start, this.offset, parts);
  }

  /** @internal Throws unless every layer is idle, or in the middle of something in `allowed`. */
  assertCan(action: string, allowed?: readonly Activity['kind'][]): void {
    this.assertLive();
    for (const layer of this.leaves) layer.assertCan(action, allowed);
  }

  /** @internal Like `assertCan`, and every layer has to stand at the same offsets. */
  assertAligned(action: string, allowed?: readonly Activity['kind'][]): void {
    this.assertCan(action, allowed);
    assertSameOffsets(this.leaves, action);
  }

  #assertIn(kind: Activity['kind'], message: string): void {
    this.assertCan(`end a ${kind}`, [kind]);
    if (this.leaves.some(({ activity }) => activity === IDLE))
      throw new MetalKVError('ERR_STATE', message);
  }

  #laggard(): Layer {
    this.assertLive();
    return this.leaves.reduce((behind, layer) => (layer.offset < behind.offset ? layer : behind));
  }

  #sum(measure: (layer: Layer) => number): number {
    return this.leaves.reduce((sum, layer) => sum + measure(layer), 0);
  }

  #plan(step: (layer: Layer, tx: Transaction, index: number) => void): void {
    Transaction.run((tx) => this.leaves.forEach((layer, index) => step(layer, tx, index)));
  }

  #rewindTargets(position: unknown): number[][] | null {
    const given = check.oneOrList('position', position, check.signedInteger);
    this.assertCan('rewind');
    return rewindTargets(this.leaves, given);
  }

  #copyOf(rowsOf: (layer: Layer) => readonly Row[]): this {
    const copy = this.spawn();
    this.#plan((source, tx, index) => {
      const layer = copy.leaves[index];
      layer.bound = source.bound;
      const rows = rowsOf(source).map((row) => layer.planCopy(row, tx));
      tx.onCommit(() => layer.replaceRows(rows));
    });
    return copy;
  }
}

/** @internal */
export function checkCache(name: string, value: unknown): Cache {
  if (!(value instanceof Cache)) throw expected(name, 'a cache', value);
  value.assertLive(name);
  return value;
}
