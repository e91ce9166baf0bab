import type { Device } from '../device/device';
import { MAX_POSITION } from '../device/dtype';
import { assertLive, Handle, LIFETIME, type Lifetime, SUMMARY } from '../device/handle';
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
import {
  assertNoRow,
  checkOffsets,
  checkPrefill,
  checkRows,
  perRow,
  rowsReaching,
} from './arguments';
import { canUndoTo, rewindTargets, rollbackTargets } from './lockstep';
import { assertGeometry, assertOneRow, imageOf, Snapshot } from './snapshot';
import { Step, type StepOptions } from './step';
import { checkLengths, checkStep, inputsOf } from './step-options';
import { warmUp, type WarmUpOptions } from './warm-up';

/** The options of `Cache.initialize`. */
export interface InitializeOptions {
  /**
   * The most tokens that one append will bring. A window, and a cache with `exactTokens`, reserve
   * pages for that many on top of what they keep. Default: 512, or the window if that is shorter.
   */
  maxChunk?: number | undefined;
}

/** The options of `Cache.preparePrefill`: which columns of the padded batch are real tokens. */
export interface PrefillOptions<List extends ArrayLike<number> = readonly number[]> {
  /** How many tokens each row has. */
  lengths: List;
  /** How many columns of padding come before each row's tokens. Default: none. */
  leftPadding?: List | undefined;
}

/** The options of `Cache.discard`. */
export interface DiscardOptions {
  /**
   * How RoPE has turned the keys, or `null` if it has not. `ropeFromConfig` gives it for a model's
   * `config.json`. A model also takes a list, with an entry for each layer of the decoder, or for
   * each of its `layers`.
   */
  rope: RopeOption;
  /** The one row to shift. Default: every row. */
  row?: number | undefined;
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

/** What a cache may be in the middle of when it is emptied: anything but a prefix's restore. */
const UNLOCKED = [...FORWARD, 'write'] as const;

/**
 * What every kind of cache can do. A cache is a batch of rows, one for each sequence, which can be
 * rewound, regrouped, forked and snapshotted. A `ModelCache` does each of these to all its layers
 * at once. A call that fails has changed nothing.
 *
 * `Cache` is a base class: make a `KVCache`, `MLACache`, `HiddenCache`, `RecurrentCache` or
 * `ModelCache`.
 *
 * @example
 * ```ts
 * console.log(cache instanceof Cache, cache.kind, cache.device === device); // true kv true
 * ```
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

  /** @internal */
  override get [SUMMARY](): object {
    const { rows, offset } = this.#stack.laggard;
    return { batchSize: rows.length, offset };
  }

  /** Which class it is. Testing it narrows the type of an `AnyCache`. */
  abstract get kind(): CacheKind;

  /**
   * Names the kind of attention: `kv:full`, `kv:sliding`, `kv:chunked`, `kv:mla:target`,
   * `kv:mla:target:dsa`, `kv:mla:mtp`, `hidden` or `recurrent`. A model gives `model(…)` around
   * those of its layers.
   *
   * @example
   * ```ts
   * console.log(cache.signature()); // kv:full
   * ```
   */
  abstract signature(): string;

  /** @internal Checks the `rope` of a `discard`, and gives each layer that has one its own. */
  abstract [ROPES](name: string, given: unknown): [Layer, Rotary][];

  /** @internal A cache made with the same options. */
  abstract [SPAWN](): this;

  /**
   * The length of the longest row: the number of tokens that it has seen, whether or not a window
   * still holds them. In the middle of a forward pass a model's layers differ, and it reports the
   * one that is furthest behind.
   *
   * @example
   * ```ts
   * cache.append(keys, values);
   * console.log(cache.offset); // 11
   * ```
   */
  get offset(): number {
    return stackOf(this).laggard.offset;
  }

  /**
   * The number of rows. A new cache has none until `initialize`, an append or a step.
   *
   * @example
   * ```ts
   * console.log(cache.batchSize, cache.makeEmptyBatch().batchSize); // 1 0
   * ```
   */
  get batchSize(): number {
    return stackOf(this).laggard.rows.length;
  }

  /**
   * Each row's length. That is also the position of its next token, which RoPE needs.
   *
   * @example
   * ```ts
   * cache.selectRows([0, 0]);
   * cache.rewind([10, 4]);
   * console.log(cache.rowOffsets); // [ 10, 4 ]
   * ```
   */
  get rowOffsets(): number[] {
    return stackOf(this).laggard.rows.map((row) => row.length);
  }

  /**
   * How much shorter than the longest row each row is.
   *
   * @example
   * ```ts
   * cache.selectRows([0, 0]);
   * cache.rewind([10, 4]);
   * console.log(cache.leftPad); // [ 0, 6 ]
   * ```
   */
  get leftPad(): number[] {
    const { offset } = this;
    return this.rowOffsets.map((length) => offset - length);
  }

  /**
   * The size of the tokens or states that it holds. Shared tokens count for each row that has them,
   * and the unused parts of pages do not count. `device.memory()` has the memory that is really
   * used.
   *
   * @example
   * ```ts
   * console.log(cache.byteLength); // 5120
   * ```
   */
  get byteLength(): number {
    return stackOf(this).layers.reduce((sum, layer) => sum + layer.byteLength, 0);
  }

  /**
   * One row's length, which is the position of its next token.
   *
   * @example
   * ```ts
   * console.log(cache.rowOffset(0)); // 10
   * ```
   */
  rowOffset(row: number): number {
    const { rows } = stackOf(this).laggard;
    return rows[check.index('row', row, rows.length)].length;
  }

  /**
   * How much one more token adds to `byteLength`, as long as no window is full. Recurrent state has
   * a fixed size, and adds nothing.
   *
   * @example
   * ```ts
   * console.log(cache.bytesPerToken()); // 512
   * ```
   */
  bytesPerToken(): number {
    return bytesPerToken(this.#specs());
  }

  /**
   * The `byteLength` that one row of that many tokens would have. It counts tokens and not pages,
   * so use it to size a machine, and `canStep` to admit a request.
   *
   * @example
   * ```ts
   * console.log(cache.projectedBytes(8192) / 2 ** 20, 'MiB'); // 4 MiB
   * ```
   */
  projectedBytes(tokens: number): number {
    const bytes = projectedBytes(this.#specs(), check.integer('tokens', tokens));
    return check.safeSize(`${tokens} tokens`, bytes);
  }

  /**
   * Empties the cache, gives it `batchSize` rows of at most `maxSequenceLength` tokens, and
   * reserves their memory. Appends to rows that share no pages then cannot run out. Calling it is
   * optional: otherwise the first append sets the batch size, and memory is taken as it is needed.
   *
   * @example
   * ```ts
   * cache.initialize(2, 4096);
   * console.log(cache.rowOffsets, device.memory().promisedBytes); // [ 0, 0 ] 4194304
   * ```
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
   * Builds and checks, on another thread, the Metal kernels that this cache needs. Without it the
   * first calls do that, and block meanwhile. It changes nothing, and has no work to do on the CPU.
   *
   * @example
   * ```ts
   * await cache.warmUp({ queryHeads: 8 });
   * ```
   */
  async warmUp(options: WarmUpOptions): Promise<void> {
    await warmUp(stackOf(this), options);
  }

  /**
   * Empties every row. The number of rows, their token bound and the reserved memory stay.
   *
   * @example
   * ```ts
   * cache.reset();
   * console.log(cache.rowOffsets); // [ 0 ]
   * ```
   */
  reset(): void {
    this.#ready('reset', UNLOCKED).reset();
  }

  /**
   * Drops all rows, all memory and what `initialize` set, which leaves the cache as new.
   *
   * @example
   * ```ts
   * cache.clear();
   * console.log(cache.rowOffsets); // []
   * ```
   */
  clear(): void {
    this.#ready('clear', UNLOCKED).release();
  }

  /**
   * Whether `rewind` would succeed. It changes nothing.
   *
   * @example
   * ```ts
   * console.log(cache.canRewind(4), cache.canRewind(11)); // true false
   * ```
   */
  canRewind(position: number | ArrayLike<number>): boolean {
    return this.#planRewind(position) !== null;
  }

  /**
   * Shortens every row to `position` tokens, or each row to its own entry of a list. It returns
   * false, and changes nothing, if a position is negative or past the row's end, or if it needs
   * tokens that a window has dropped or a recurrent state that was not kept.
   *
   * During a padded prefill or a speculative round it takes only the positions at which that began,
   * and undoes it.
   *
   * @example
   * ```ts
   * console.log(cache.rewind(4), cache.offset); // true 4
   * ```
   */
  rewind(position: number | ArrayLike<number>): boolean;
  rewind(position: number | ArrayLike<number>, stray?: unknown): boolean {
    assertNoRow('rewind', stray);
    const rewind = this.#planRewind(position);
    rewind?.();
    return rewind !== null;
  }

  /**
   * Drops the last `count` tokens of every row. Where `rewind` would return false, it throws
   * `ERR_OUT_OF_RANGE`.
   *
   * @example
   * ```ts
   * cache.trim(3);
   * console.log(cache.offset); // 7
   * ```
   */
  trim(count: number): void;
  trim(count: number, stray?: unknown): void {
    assertNoRow('trim', stray);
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
   * Makes room in a chat that has outgrown its context. It drops the positions `[start, end)`,
   * moves the later tokens down, and turns their keys to their new positions. Forks, snapshots and
   * prefixes that share the pages keep their own tokens. The moved keys and values are no longer
   * what a prefill would give, so a `PrefixCache` never stores them.
   *
   * @example
   * ```ts
   * const frequencies = Array.from({ length: 32 }, (_, i) => 10_000 ** (-i / 32));
   * cache.discard(2, 6, { rope: { frequencies } });
   * console.log(cache.offset); // 6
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

  /**
   * An independent cache with the same rows and token bound. It copies nothing: the two share their
   * pages until one of them writes to one. A `contiguous` cache is copied.
   *
   * @example
   * ```ts
   * using branch = cache.fork();
   * branch.append(keys, values);
   * console.log(cache.offset, branch.offset); // 10 11
   * ```
   */
  fork(): this {
    this.#aligned('fork');
    return this.#copyOf((rows) => rows);
  }

  /**
   * A new cache with the same options and token bound, and no rows.
   *
   * @example
   * ```ts
   * using batch = cache.makeEmptyBatch();
   * console.log(batch.batchSize, batch.headDim); // 0 64
   * ```
   */
  makeEmptyBatch(): this {
    assertLive(this);
    return this.#copyOf(() => []);
  }

  /**
   * An independent cache of one row, which shares that row's pages. The row also stays here.
   *
   * @example
   * ```ts
   * using request = cache.extractRow(0);
   * console.log(request.rowOffsets); // [ 10 ]
   * ```
   */
  extractRow(row: number): this {
    this.#aligned('extract a row', OPEN_ENDED);
    check.index('row', row, this.batchSize);
    return this.#copyOf((rows) => [rows[row]]);
  }

  /**
   * Adds the rows of other caches after its own, which is how a request joins a batch. The others
   * stay intact. A cache with no rows adds one empty row.
   *
   * @example
   * ```ts
   * using newcomer = cache.makeEmptyBatch();
   * cache.mergeRows([newcomer]);
   * console.log(cache.rowOffsets); // [ 10, 0 ]
   * ```
   */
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
   * Keeps only those rows, in that order, which is how a request leaves a batch. A row may repeat,
   * for beams or several samples, and its copies share its pages. An empty list drops all rows and
   * ends a padded prefill or a round; the token bound and the reserved memory stay.
   *
   * @example
   * ```ts
   * cache.selectRows([0, 0, 0]);
   * console.log(cache.rowOffsets); // [ 10, 10, 10 ]
   * ```
   */
  selectRows(indices: ArrayLike<number>): void {
    const rows = check.list('indices', indices, check.signedInteger);
    const stack = this.#aligned('select rows', OPEN_ENDED);
    const { batchSize } = this;
    for (const row of rows) check.index('each row in indices', row, batchSize);
    stack.select(rows);
  }

  /**
   * Like `selectRows`, but it refuses an empty list and a row that repeats.
   *
   * @example
   * ```ts
   * cache.initialize(3, 100);
   * cache.filterRows([2, 0]);
   * console.log(cache.batchSize); // 2
   * ```
   */
  filterRows(keep: ArrayLike<number>): void {
    const indices = check.list('keep', keep, check.signedInteger);
    this.#aligned('filter rows', OPEN_ENDED);
    checkRows(indices, this.batchSize);
    this.#stack.select(indices);
  }

  /**
   * Begins one forward pass in which each row brings its own number of tokens. It takes the pages
   * of every layer now, or throws `ERR_OUT_OF_MEMORY` or `ERR_CAPACITY` with nothing changed, so
   * the step's appends cannot run out. A cache with no rows gets one for each length.
   *
   * @example
   * ```ts
   * using step = cache.beginStep({ lengths: [1] });
   * cache.append(keys, values);
   * step.commit();
   * console.log(cache.offset); // 11
   * ```
   */
  beginStep(options: StepOptions): Step {
    const given = checkStep(options);
    const stack = this.#forLengths(given.lengths);
    assertSteppable(stack, given.lengths);
    const open = new OpenStep(stack, inputsOf(given, stack.layers[0].rows));
    return Step.of(open, this[LIFETIME]);
  }

  /**
   * Whether `beginStep` would succeed now with those lengths, evicting prefixes if it had to. The
   * answer is exact, and asking changes nothing.
   *
   * @example
   * ```ts
   * console.log(cache.canStep([512]), cache.canStep([2 ** 31 - 1])); // true false
   * ```
   */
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
   * By how much a step of those lengths would raise the device's `usedBytes`. It counts whole
   * pages, the copies of shared pages that would be written to, and pages that `initialize` has
   * reserved.
   *
   * @example
   * ```ts
   * // The row's first page has room for 22 more tokens.
   * console.log(cache.bytesNeeded([22]), cache.bytesNeeded([23])); // 0 16384
   * ```
   */
  bytesNeeded(lengths: ArrayLike<number>): number {
    const counts = checkLengths(lengths);
    const stack = this.#forLengths(counts);
    stack.assertAligned('size a step');
    return check.safeSize('the step', needOf(stack.layers, counts).bytes);
  }

  /**
   * The bytes that dropping a row would free, or leave to a `PrefixCache` to evict. Pages that it
   * shares with other rows do not count. It tells a scheduler which row is worth preempting. Pages
   * that `initialize` has reserved count too, and go back to that reserve.
   *
   * @example
   * ```ts
   * console.log(cache.exclusiveBytes(0)); // 16384
   * using branch = cache.fork();
   * console.log(cache.exclusiveBytes(0)); // 0
   * ```
   */
  exclusiveBytes(row: number): number {
    const { layers } = this.#aligned('size a row', OPEN_ENDED);
    return exclusiveBytes(layers, check.index('row', row, layers[0].rows.length));
  }

  /**
   * Begins a padded prefill, for an engine whose tensors are rectangular. Until `finalizePrefill`,
   * appends bring the columns of a padded batch, in as many chunks as you like. Each row stores
   * only its own tokens, and none of the padding.
   *
   * @example
   * ```ts
   * using batch = cache.makeEmptyBatch();
   * batch.preparePrefill({ lengths: [2, 5], leftPadding: [3, 0] });
   * batch.append(ones(2, 5, 2, 64), ones(2, 5, 2, 64));
   * batch.finalizePrefill();
   * console.log(batch.rowOffsets); // [ 2, 5 ]
   * ```
   */
  preparePrefill(options: PrefillOptions<ArrayLike<number>>): void {
    const columns = checkPrefill(options);
    this.#aligned('begin a padded prefill');
    perRow('lengths', columns, this.batchSize || columns.length);
    this.#stack.beginPrefill(columns);
  }

  /**
   * Ends a padded prefill. It may end early: rows keep the tokens that they have received.
   *
   * @example
   * ```ts
   * cache.preparePrefill({ lengths: [5] });
   * cache.append(keys, values);
   * cache.finalizePrefill();
   * console.log(cache.offset); // 11
   * ```
   */
  finalizePrefill(): void {
    this.#assertIn('prefill', 'finalizePrefill() needs a preparePrefill() before it');
    this.#aligned('end the prefill', ['prefill']);
    this.#stack.endPrefill();
  }

  /**
   * Begins a speculative round: whatever is appended from now on can be rolled back, even in a
   * window. It is for a draft model, which appends several times before it knows what will be kept.
   *
   * @example
   * ```ts
   * cache.specRoundBegin();
   * cache.append(keys, values);
   * cache.specRoundRollback(0);
   * console.log(cache.offset); // 10
   * ```
   */
  specRoundBegin(): void {
    this.#aligned('begin a speculative round');
    this.#stack.beginRound();
  }

  /**
   * Ends the round, and keeps every token of it.
   *
   * @example
   * ```ts
   * cache.specRoundBegin();
   * cache.append(keys, values);
   * cache.specRoundCommit();
   * console.log(cache.offset); // 11
   * ```
   */
  specRoundCommit(): void {
    this.#assertIn('round', 'specRoundCommit() needs a specRoundBegin() before it');
    this.#aligned('commit the round', ['round']);
    const stack = this.#stack;
    stack.endRound(stack.layers.map(({ rows }) => rows.map((row) => row.length)));
  }

  /**
   * Ends the round, and keeps only the first `keep` of its tokens: one number for all rows, or one
   * for each.
   *
   * @example
   * ```ts
   * cache.specRoundBegin();
   * for (let draft = 0; draft < 4; draft++) cache.append(keys, values);
   * cache.specRoundRollback(3);
   * console.log(cache.offset); // 13
   * ```
   */
  specRoundRollback(keep: number | ArrayLike<number>): void {
    const counts = check.oneOrList('keep', keep, check.signedInteger);
    this.#assertIn('round', 'specRoundRollback() needs a specRoundBegin() before it');
    this.#stack.endRound(rollbackTargets(this.#stack.layers, counts));
  }

  /**
   * The next position at which a recurrent layer has to be given its state, or null if there is
   * none. In a speculative round that is every position, and otherwise the next one of
   * `prepareSnapshots`. End an `update` there, or pass that state in its `intermediates`.
   *
   * @example
   * ```ts
   * using state = new RecurrentCache(device, { shapes: [[16]] });
   * state.prepareSnapshots([100]);
   * console.log(state.nextBoundary()); // 100
   * ```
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

  /**
   * Keeps the positions from `start` to the end, to `restore` later. It gives null if there are
   * none. A cache of several rows can only be taken whole, from 0.
   *
   * @example
   * ```ts
   * using snapshot = cache.snapshot(4);
   * console.log(snapshot?.start, snapshot?.end); // 4 10
   * ```
   */
  snapshot(start = 0): Snapshot | null {
    check.integer('start', start);
    this.#aligned('take a snapshot', OPEN_ENDED);
    if (start > 0) assertOneRow('snapshot', this);
    return start < this.offset ? Snapshot.of(this.#stack.capture(start)) : null;
  }

  /**
   * Puts a snapshot's tokens back. The cache keeps its own positions before the snapshot's start,
   * and takes the snapshot's from there up to `target`, which is by default the snapshot's end. A
   * window comes whole from the snapshot. A snapshot can be restored any number of times, in any
   * cache of the same geometry.
   *
   * It returns false, and changes nothing, if that would leave a gap, if `target` is past the
   * snapshot's end, or if the window or recurrent state at `target` was not saved. With `null`, or
   * a `target` at or before the snapshot's start, it is `rewind`.
   *
   * @example
   * ```ts
   * using snapshot = cache.snapshot();
   * cache.reset();
   * console.log(cache.restore(snapshot), cache.offset); // true 10
   * ```
   */
  restore(snapshot: Snapshot | null, target?: number): boolean {
    this.#ready('restore');
    if (snapshot === null) return this.rewind(target === undefined ? 0 : target);
    const image = imageOf('snapshot', snapshot);
    this.#stack.context.assertSame('snapshot', image.context);
    assertGeometry('snapshot', this.#stack.geometry, image.geometry);
    const end = target === undefined ? image.end : check.signedInteger('target', target);
    if (end <= image.start) return this.rewind(end);
    if (end > image.end) return false;
    this.#aligned('restore');
    if (image.start > 0) assertOneRow('restore', this);
    if (end < image.end) assertOneRow('restore', image);
    if (image.batchSize === 1) return restoreChain(this.#stack.layers, [image], end);
    restoreWhole(this.#stack.layers, image);
    return true;
  }

  /**
   * Schedules a snapshot at each of the ascending `offsets`, in a cache of one row. Each is
   * captured when the row reaches that length, even in the middle of an append, which is the only
   * time that a window still holds the right tokens. Each starts where the one before ends. After a
   * pass that fails halfway, rewind the model and not its layers, so that it forgets that pass's.
   *
   * @example
   * ```ts
   * cache.prepareSnapshots([16]);
   * cache.append(ones(1, 20, 2, 64), ones(1, 20, 2, 64));
   * console.log(cache.takeSnapshots()); // [ Snapshot { start: 10, end: 16 } ]
   * ```
   */
  prepareSnapshots(offsets: ArrayLike<number>): void {
    const ends = check.list('offsets', offsets, (name, at) =>
      check.integer(name, at, 0, MAX_POSITION),
    );
    this.#aligned('schedule snapshots', OPEN_ENDED);
    assertOneRow('schedule', this);
    checkOffsets(ends, this.offset);
    this.#stack.schedule(ends);
  }

  /**
   * Ends the schedule of `prepareSnapshots`, and gives a snapshot for each of its offsets. One that
   * is empty, or that the row has not reached, is null. So is one that a `discard` or a failed pass
   * has undone, unless the row has reached it again.
   *
   * @example
   * ```ts
   * cache.prepareSnapshots([11, 50]);
   * cache.append(keys, values);
   * console.log(cache.takeSnapshots()); // [ Snapshot { start: 10, end: 11 }, null ]
   * ```
   */
  takeSnapshots(): (Snapshot | null)[] {
    this.#aligned('take the scheduled snapshots', OPEN_ENDED);
    return this.#stack.takeScheduled().map((image) => image && Snapshot.of(image));
  }

  /** Its layers. Throws unless each is idle, or in the middle of something in `allowed`. */
  #ready(action: string, allowed?: readonly ActivityKind[]): Stack {
    stackOf(this).assertCan(action, allowed);
    return this.#stack;
  }

  /** Like `#ready`, and it also throws unless all layers have the same row lengths. */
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

  /** Its layers. Throws unless it has a row for each of `lengths`, or no rows yet. */
  #forLengths(lengths: number[]): Stack {
    perRow('lengths', lengths, this.batchSize);
    return this.#stack;
  }

  /** A function that does the rewind, or null if it cannot be done. */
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
    return targets && (() => stack.rewind(targets));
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
