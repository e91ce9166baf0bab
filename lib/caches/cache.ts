import type { Device } from '../device/device';
import { MAX_POSITION } from '../device/dtype';
import { assertLive, Handle, LIFETIME, type Lifetime } from '../device/handle';
import type { Rotary } from '../device/packet';
import type { Rope } from '../models/rope';
import { bytesPerToken, projectedBytes } from '../models/sizes';
import { type ActivityKind, FORWARD, IDLE, OPEN_ENDED } from '../sequence/activity';
import { discard } from '../sequence/discard';
import { type Layer, MAX_BATCH } from '../sequence/layer';
import { restoreChain, restoreWhole } from '../sequence/restore';
import { exclusiveBytes, needOf } from '../sequence/room';
import type { Row } from '../sequence/row';
import type { LayerSpec } from '../sequence/spec';
import type { Stack } from '../sequence/stack';
import { assertSteppable, OpenStep } from '../sequence/step';
import * as check from '../util/check';
import { expected, MetalKVError } from '../util/errors';
import { checkOffsets, checkPrefill, checkRows, perRow, rowsReaching } from './arguments';
import { canUndoTo, rewindTargets, rollbackTargets } from './lockstep';
import { assertGeometry, assertOneRow, imageOf, Snapshot } from './snapshot';
import { Step, type StepOptions } from './step';
import { checkLengths, checkStep, inputsOf } from './step-options';
import { warmUp, type WarmUpOptions } from './warm-up';

/** The options of `Cache.initialize`. */
export interface InitializeOptions {
  /** The longest append that a window or exact tokens reserve pages for. Default 512, or a shorter window. */
  maxChunk?: number;
}

/** Which columns of the coming appends are each row's tokens. */
export interface PrefillOptions {
  /** How many tokens each row takes. */
  lengths: readonly number[];
  /** How many columns each row skips first. Default: none. */
  leftPadding?: readonly number[];
}

/** The options of `Cache.discard`. */
export interface DiscardOptions {
  /**
   * How RoPE has turned the keys, or `null` if it has not. A model also takes a list, with an entry
   * for each of its layers. `ropeFromConfig` gives it for a model's `config.json`.
   */
  rope: RopeOption;
  /** The one row to shift. Default: every row. */
  row?: number;
}

/** A `Rope`, `null` for none, or for a model a list of these. */
export type RopeOption = Rope | null | readonly RopeOption[];

/** What `Cache.kind` can be. */
export type CacheKind = 'kv' | 'mla' | 'hidden' | 'recurrent' | 'model';

const STACK = Symbol('stack');
/** @internal */
export const SPAWN = Symbol('spawn');
/** @internal */
export const ROPES = Symbol('ropes');

/** Emptying a cache ends all that it is in the middle of, but for a restore, which locks it. */
const UNLOCKED = [...FORWARD, 'write'] as const;

/**
 * The lifecycle of every cache: a batch of rows that can be rewound, regrouped, forked and
 * snapshotted. A `ModelCache` runs it over all its layers at once, and each call is all or nothing.
 */
export abstract class Cache extends Handle {
  /** The device that holds its memory. */
  readonly device: Device;
  readonly #stack: Stack;

  /** @internal */
  constructor(device: Device, stack: Stack, lifetime: Lifetime) {
    super(lifetime);
    this.device = device;
    this.#stack = stack;
  }

  /** @internal */
  get [STACK](): Stack {
    return this.#stack;
  }

  /** Which class it is. Testing it narrows the type of an `AnyCache`. */
  abstract get kind(): CacheKind;

  /** Names the kind of cache, such as `kv:full` or `kv:mla:target:dsa`. */
  abstract signature(): string;

  /** @internal Checks the `rope` of a `discard`, and gives each layer that has one its own. */
  abstract [ROPES](name: string, given: unknown): [Layer, Rotary][];

  /** @internal A cache made with the same options. */
  abstract [SPAWN](): this;

  /** The length of the longest row. While a model's layers differ, that of the one furthest behind. */
  get offset(): number {
    return stackOf(this).laggard.offset;
  }

  /** The number of rows: 0 before the first append. */
  get batchSize(): number {
    return stackOf(this).laggard.rows.length;
  }

  /** Each row's next position, which is the one for RoPE. */
  get rowOffsets(): number[] {
    return stackOf(this).laggard.rows.map((row) => row.length);
  }

  /** How much shorter than the longest each row is. */
  get leftPad(): number[] {
    const { offset } = this;
    return this.rowOffsets.map((length) => offset - length);
  }

  /** The logical bytes that it holds, without padding, however many of them are shared. */
  get byteLength(): number {
    return stackOf(this).layers.reduce((sum, layer) => sum + layer.byteLength, 0);
  }

  /** One row's next position. */
  rowOffset(row: number): number {
    const { rows } = stackOf(this).laggard;
    return rows[check.index('row', row, rows.length)].length;
  }

  /** The bytes that one more token takes, while no window is full. Recurrent state takes none. */
  bytesPerToken(): number {
    return bytesPerToken(this.#specs());
  }

  /** The `byteLength` of one row of that many tokens. */
  projectedBytes(tokens: number): number {
    const bytes = projectedBytes(this.#specs(), check.integer('tokens', tokens));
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
    this.#ready('initialize', UNLOCKED);
    this.#stack.change((layer, tx) =>
      layer.planInitialize(batchSize, maxSequenceLength, maxChunk, tx),
    );
  }

  /**
   * Builds and checks, on another thread, the Metal kernels that its layers need. Otherwise the
   * first calls do that, and block meanwhile. It changes nothing, and on the CPU it has no work.
   */
  async warmUp(options: WarmUpOptions): Promise<void> {
    await warmUp(stackOf(this), options);
  }

  /** Empties every row. The batch size, the bound and the reserved memory stay. */
  reset(): void {
    this.#ready('reset', UNLOCKED);
    for (const layer of this.#stack.layers) layer.reset();
  }

  /** Drops all rows and memory, which leaves the cache as new. */
  clear(): void {
    this.#ready('clear', UNLOCKED).release();
  }

  /** Whether `rewind` would succeed. */
  canRewind(position: number | readonly number[]): boolean {
    return this.#planRewind(position) !== null;
  }

  /**
   * Moves the fill of every row, or of each, back to a position. False, with nothing changed, if one
   * is negative, past the fill, or needs tokens that a window has dropped. In a padded prefill or a
   * speculative round it takes only the positions at which that began, and undoes it.
   */
  rewind(position: number | readonly number[]): boolean {
    const rewind = this.#planRewind(position);
    rewind?.();
    return rewind !== null;
  }

  /** Drops the last `count` tokens of every row, or throws `ERR_OUT_OF_RANGE`. */
  trim(count: number): void {
    check.integer('count', count);
    this.#aligned('trim');
    const lengths = this.rowOffsets;
    if (this.rewind(lengths.length > 0 ? lengths.map((length) => length - count) : -count)) return;
    const why =
      lengths.length > 0 && lengths.every((length) => length >= count)
        ? 'the window or state at that position is no longer held'
        : 'a row is shorter than that';
    throw new MetalKVError('ERR_OUT_OF_RANGE', `Cannot trim ${count} tokens: ${why}`);
  }

  /**
   * Makes room in a chat that has outgrown its context. Drops the positions `[start, end)`, moves the
   * later tokens down, and turns their keys to their new positions. Forks, snapshots and prefixes that
   * share the pages keep their own tokens. A `PrefixCache` never stores what was moved.
   *
   * @example
   * ```ts
   * const rope = model.layers.map((_, i) => ropeFromConfig(config, i));
   * model.discard(systemTokens, systemTokens + 1024, { rope });
   * ```
   */
  discard(start: number, end: number, options: DiscardOptions): void {
    const given = check.options('options', options, ['rope', 'row']);
    const gap = { start: check.integer('start', start), end: check.integer('end', end, start) };
    const ropes = new Map(this[ROPES]('rope', given.rope));
    const { layers } = this.#aligned('discard tokens');
    const rows = rowsReaching(gap.end, this.rowOffsets, given.row);
    if (gap.start < gap.end) discard(layers, rows, gap, ropes);
  }

  /** An independent cache with the same rows and bound. Pages are shared until one side writes. */
  fork(): this {
    this.#aligned('fork');
    return this.#copyOf((rows) => rows);
  }

  /** A new cache of the same geometry and bound, with no rows. */
  makeEmptyBatch(): this {
    assertLive(this);
    return this.#copyOf(() => []);
  }

  /** An independent cache of that one row. */
  extractRow(row: number): this {
    this.#aligned('extract a row', OPEN_ENDED);
    check.index('row', row, this.batchSize);
    return this.#copyOf((rows) => [rows[row]]);
  }

  /** Adds the rows of `caches`, which stay intact, after its own. One with no rows adds an empty row. */
  mergeRows(caches: readonly Cache[]): void {
    const sources = check.list('caches', caches, checkCache).map((cache) => cache[STACK]);
    const stack = this.#aligned('merge rows');
    sources.forEach((source, i) => {
      stack.context.assertSame(`caches[${i}]`, source.context);
      assertGeometry(`caches[${i}]`, stack.geometry, source.geometry);
      source.assertAligned(`merge caches[${i}]`);
    });
    stack.merge(sources);
  }

  /**
   * Keeps those rows, in that order. A row may repeat, for beams or several samples, and its copies
   * share its pages. With no rows it keeps its bound and reserve, and ends a prefill or a round.
   */
  selectRows(indices: ArrayLike<number>): void {
    const rows = check.list('indices', indices, check.signedInteger);
    const stack = this.#aligned('select rows', OPEN_ENDED);
    const { batchSize } = this;
    for (const row of rows) check.index('each row in indices', row, batchSize);
    stack.select(rows);
  }

  /** Like `selectRows`, for at least one row and none that repeats. */
  filterRows(keep: readonly number[]): void {
    const indices = check.list('keep', keep, check.signedInteger);
    this.#aligned('filter rows', OPEN_ENDED);
    checkRows(indices, this.batchSize);
    this.#stack.select(indices);
  }

  /**
   * Begins one forward pass in which each row brings its own number of tokens. It takes the pages of
   * every layer now, or throws `ERR_OUT_OF_MEMORY` or `ERR_CAPACITY` with nothing changed. A cache
   * with no rows gets one for each length.
   */
  beginStep(options: StepOptions): Step {
    const given = checkStep(options);
    const stack = this.#forLengths(given.lengths);
    assertSteppable(stack, given.lengths);
    const open = new OpenStep(stack, inputsOf(given, stack.layers[0].rows));
    return Step.of(open, this[LIFETIME]);
  }

  /** Whether `beginStep` would succeed now, evicting prefixes if it has to. It changes nothing. */
  canStep(lengths: ArrayLike<number>): boolean {
    const counts = checkLengths(lengths);
    const stack = this.#forLengths(counts);
    try {
      assertSteppable(stack, counts);
      return stack.context.pool.canAllocate(needOf(stack.layers, counts).demands);
    } catch (error) {
      if (error instanceof MetalKVError) return false;
      throw error;
    }
  }

  /**
   * By how much such a step would raise `usedBytes`: its pages, whole, with the copies of shared
   * ones. Pages that `initialize` has promised to the rows count too.
   */
  bytesNeeded(lengths: ArrayLike<number>): number {
    const counts = checkLengths(lengths);
    const stack = this.#forLengths(counts);
    stack.assertAligned('size a step');
    return check.safeSize('the step', needOf(stack.layers, counts).bytes);
  }

  /** The bytes that dropping that row would free, or leave to a `PrefixCache` to evict. */
  exclusiveBytes(row: number): number {
    const { layers } = this.#aligned('size a row', OPEN_ENDED);
    return exclusiveBytes(layers, check.index('row', row, layers[0].rows.length));
  }

  /** Until `finalizePrefill`, appends are columns of a padded batch, and padding is not stored. */
  preparePrefill(options: PrefillOptions): void {
    const columns = checkPrefill(options);
    this.#aligned('begin a padded prefill');
    perRow('lengths', columns, this.batchSize || columns.length);
    this.#stack.beginPrefill(columns);
  }

  /** Ends a padded prefill. Rows keep the tokens that they have received. */
  finalizePrefill(): void {
    this.#assertIn('prefill', 'finalizePrefill() needs a preparePrefill() before it');
    this.#aligned('end the prefill', ['prefill']);
    this.#stack.endPrefill();
  }

  /** Begins a speculative round: whatever is appended from now on can be rolled back. */
  specRoundBegin(): void {
    this.#aligned('begin a speculative round');
    this.#stack.beginRound();
  }

  /** Ends the round, and keeps every token of it. */
  specRoundCommit(): void {
    this.#assertIn('round', 'specRoundCommit() needs a specRoundBegin() before it');
    this.#aligned('commit the round', ['round']);
    const stack = this.#stack;
    stack.endRound(stack.layers.map(({ rows }) => rows.map((row) => row.length)));
  }

  /** Ends the round. Every row, or each, keeps that many of the tokens appended since it began. */
  specRoundRollback(keep: number | readonly number[]): void {
    const counts = check.oneOrList('keep', keep, check.signedInteger);
    this.#assertIn('round', 'specRoundRollback() needs a specRoundBegin() before it');
    this.#stack.endRound(rollbackTargets(this.#stack.layers, counts));
  }

  /**
   * The next position at which a recurrent layer needs a state, from the end of an `update` or from
   * its `intermediates`: every position in a round, else the next scheduled one. Null if none does.
   */
  nextBoundary(): number | null {
    assertLive(this);
    let next = Infinity;
    for (const { spec, activity, schedule, offset } of this.#stack.layers) {
      if (spec.retention.kind !== 'state') continue;
      const due = activity.kind === 'round' ? offset + 1 : schedule?.due(offset, Infinity)[0];
      next = Math.min(next, due ?? Infinity);
    }
    return next === Infinity ? null : next;
  }

  /** Positions `[start, offset)`, or null if there are none. A batch can only be taken from 0. */
  snapshot(start = 0): Snapshot | null {
    check.integer('start', start);
    this.#aligned('take a snapshot', OPEN_ENDED);
    if (start > 0) assertOneRow('snapshot', this);
    return start < this.offset ? Snapshot.of(this.#stack.capture(start)) : null;
  }

  /**
   * Keeps the positions before the snapshot's start, takes the snapshot's from there to `target`,
   * and makes that the fill. False, with nothing changed, if that leaves a gap, if `target` is past
   * its end, or if the window or state there was not saved. With `null`, it is `rewind`.
   */
  restore(snapshot: Snapshot | null, target?: number): boolean {
    this.#ready('restore');
    if (snapshot === null) return this.rewind(target === undefined ? 0 : target);
    const image = imageOf('snapshot', snapshot);
    this.#stack.context.assertSame('snapshot', image.context);
    assertGeometry('snapshot', this.#stack.geometry, image.geometry);
    const fill = target === undefined ? image.end : check.signedInteger('target', target);
    if (fill <= image.start) return this.rewind(fill);
    if (fill > image.end) return false;
    this.#aligned('restore');
    if (image.start > 0) assertOneRow('restore', this);
    if (fill < image.end) assertOneRow('restore', image);
    if (image.batchSize === 1) return restoreChain(this.#stack.layers, [image], fill);
    restoreWhole(this.#stack.layers, image);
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
    this.#aligned('schedule snapshots', OPEN_ENDED);
    assertOneRow('schedule', this);
    checkOffsets(ends, this.offset);
    this.#stack.schedule(ends);
  }

  /** Ends the schedule, and gives a snapshot for each offset: null if empty or not reached. */
  takeSnapshots(): (Snapshot | null)[] {
    this.#aligned('take the scheduled snapshots', OPEN_ENDED);
    return this.#stack.takeScheduled().map((image) => image && Snapshot.of(image));
  }

  /** Its layers, if each is idle or in the middle of something in `allowed`. */
  #ready(action: string, allowed?: readonly ActivityKind[]): Stack {
    stackOf(this).assertCan(action, allowed);
    return this.#stack;
  }

  /** Like `#ready`, and they have to stand at the same offsets. */
  #aligned(action: string, allowed?: readonly ActivityKind[]): Stack {
    stackOf(this).assertAligned(action, allowed);
    return this.#stack;
  }

  #assertIn(kind: ActivityKind, message: string): void {
    if (this.#ready(`end a ${kind}`, [kind]).layers.some(({ activity }) => activity === IDLE)) {
      throw new MetalKVError('ERR_STATE', message);
    }
  }

  #specs(): LayerSpec[] {
    return stackOf(this).layers.map(({ spec }) => spec);
  }

  /** Its layers, if it has a row for each of `lengths`, or no rows. */
  #forLengths(lengths: number[]): Stack {
    perRow('lengths', lengths, this.batchSize);
    return this.#stack;
  }

  /** What does the rewind, or null if it cannot be done. */
  #planRewind(position: unknown): (() => void) | null {
    const given = check.oneOrList('position', position, check.signedInteger);
    const stack = stackOf(this);
    const undoable = canUndoTo(stack.layers, given);
    if (undoable !== undefined) {
      const keepsRows = !Array.isArray(given) || given.length > 0;
      return undoable ? () => stack.rollBack(keepsRows) : null;
    }
    stack.assertCan('rewind');
    const targets = rewindTargets(stack.layers, given);
    return targets && (() => targets.forEach((positions, i) => stack.layers[i].rewind(positions)));
  }

  #copyOf(choose: (rows: readonly Row[]) => readonly Row[]): this {
    const copy = this[SPAWN]();
    copy.#stack.copyFrom(this.#stack, choose);
    return copy;
  }
}

/** @internal The layers of a cache. Throws if it, or its device, can no longer be used. */
export function stackOf(cache: Cache): Stack {
  assertLive(cache);
  return cache[STACK];
}

/** @internal */
export function checkCache(name: string, value: unknown): Cache {
  if (!(value instanceof Cache)) throw expected(name, 'a cache', value);
  assertLive(value, name);
  return value;
}
