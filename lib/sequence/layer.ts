import type { Context } from '../device/context';
import { MAX_POSITION } from '../device/dtype';
import { PageShape } from '../memory/page';
import type { Block } from '../memory/slab';
import { PageSupply } from '../memory/supply';
import type { Transaction } from '../memory/transaction';
import { expected, MetalKVError } from '../util/errors';
import { type Activity, type ActivityKind, assertAllows, IDLE } from './activity';
import { ContiguousRow } from './contiguous-row';
import { LayerImage } from './image';
import { PagedRow } from './paged-row';
import { rangesOf, type Row, type Savepoint } from './row';
import type { Schedule } from './schedule';
import { type LayerSpec, tokenBytes } from './spec';

export const MAX_BATCH = 65536;

/**
 * The rows of one layer of any kind: all the state behind a cache. Its methods trust their
 * arguments. Of those that change it, only those named `plan` can fail, for lack of memory.
 */
export class Layer {
  rows: Row[] = [];
  /** Counts the changes of its rows, so that what is worked out from them can be remembered. */
  version = 0;
  /** The most tokens that a row may have. */
  bound: number;
  activity = IDLE;
  schedule: Schedule | null = null;
  /** For the rows of snapshots, which have no share in the quota. */
  private readonly snapshotSupply: PageSupply;
  private readonly supply: PageSupply;
  /** Each of the first `rows` rows is sure of `pages` pages. */
  private quota: { rows: number; pages: number } | null = null;
  /** The spare pages that the quota owes its rows. */
  private owed = 0;
  private lengths = { version: 0, longest: 0, sum: 0 };
  private readonly pinned = new Set<Block>();

  constructor(
    readonly context: Context,
    readonly spec: LayerSpec,
  ) {
    const shape = new PageShape(spec.planes, spec.retention.pageTokens(context.pageTokens));
    this.supply = new PageSupply(context.pool, shape);
    this.snapshotSupply = new PageSupply(context.pool, shape);
    this.bound = spec.maxTokens;
  }

  get offset(): number {
    return this.measure().longest;
  }

  /** The lengths of its rows together. It grows with every append, whichever rows take tokens. */
  get progress(): number {
    return this.measure().sum;
  }

  get hasQuota(): boolean {
    return this.quota !== null;
  }

  get spareCount(): number {
    return this.supply.spareCount;
  }

  /** That of its pages, or of the one page of a contiguous row. */
  get pageShape(): PageShape {
    return this.spec.contiguous ? this.contiguousShape(this.bound) : this.supply.shape;
  }

  get byteLength(): number {
    const { retention } = this.spec;
    const tokens = this.rows.reduce((sum, row) => sum + retention.tokensHeldBy(row), 0);
    return tokens * tokenBytes(this.spec);
  }

  /** Throws unless the layer is idle, or in the middle of something in `allowed`. */
  assertCan(action: string, allowed?: readonly ActivityKind[]): void {
    assertAllows(this.activity, action, allowed);
  }

  assertFits(length: number, row = 0): void {
    const bound = Math.min(this.bound, MAX_POSITION);
    if (length <= bound) return;
    const message = `A row of ${length} tokens would pass the cache's bound of ${bound}`;
    throw new MetalKVError('ERR_CAPACITY', message, { details: { row, bound } });
  }

  /** Throws if snapshots are scheduled and the batch would have more than one row. */
  assertCanHold(batchSize: number): void {
    if (batchSize > MAX_BATCH) {
      throw expected('the batch size', `at most ${MAX_BATCH}`, batchSize, 'ERR_OUT_OF_RANGE');
    }
    if (batchSize <= 1 || !this.schedule) return;
    const message = `Scheduled snapshots need one row, not ${batchSize}; call takeSnapshots() first`;
    throw new MetalKVError('ERR_STATE', message);
  }

  /** Sets the bound of a new layer, as a file gives it. */
  limit(bound: number): void {
    this.bound = bound;
  }

  /** Whether it needs a token bound, which it lacks, to know the size of a row's buffer. */
  get lacksBound(): boolean {
    return this.spec.contiguous && this.contiguousSlots(this.bound) === Infinity;
  }

  /** An image of this layer with no rows. */
  bareImage(): LayerImage {
    return new LayerImage(this.spec, this.snapshotSupply);
  }

  newRow(): Row {
    const { sinks } = this.spec.retention;
    if (!this.spec.contiguous) return new PagedRow(this.supply, sinks);
    return new ContiguousRow(this.context.pool, () => this.contiguousShape(this.bound), sinks);
  }

  /** Its rows; or, if it has none yet, `batchSize` new ones that are its own after the commit. */
  planRows(batchSize: number, tx: Transaction): Row[] {
    if (this.rows.length > 0) return this.rows;
    this.assertCanHold(batchSize);
    const rows = Array.from({ length: batchSize }, () => this.newRow());
    tx.onCommit(() => {
      this.rows = rows;
      this.version++;
    });
    return rows;
  }

  /** How many spare pages the quota still owes the row at `index`. */
  allowance(index: number, row: Row | undefined): number {
    if (!this.quota || index >= this.quota.rows) return 0;
    return Math.max(0, this.quota.pages - (row instanceof PagedRow ? row.pageCount : 0));
  }

  planInitialize(
    batchSize: number,
    bound: number,
    maxChunk: number | undefined,
    tx: Transaction,
  ): void {
    if (bound > this.spec.maxTokens) {
      const what = `at most the cache's maxTokens, ${this.spec.maxTokens},`;
      const { message } = expected('maxSequenceLength', what, bound);
      const details = { row: 0, bound: this.spec.maxTokens };
      throw new MetalKVError('ERR_CAPACITY', message, { details });
    }
    const quota = this.spec.contiguous
      ? null
      : {
          rows: batchSize,
          pages: this.spec.retention.mostPages(this.supply.shape.slots, bound, maxChunk),
        };
    if (quota) this.supply.planSpares(quota.rows * quota.pages - this.reusablePages(), tx);
    const rows = quota
      ? Array.from({ length: batchSize }, () => this.newRow())
      : this.planContiguousRows(batchSize, bound, tx);
    tx.onCommit(() => {
      this.bound = bound;
      this.quota = quota;
      this.supply.keepsSpares = quota !== null;
      this.replaceRows(rows);
      this.reset();
    });
  }

  reset(): void {
    for (const row of this.rows) {
      row.dropSavepoint();
      row.moveTo(0, 0);
    }
    this.activity = IDLE;
    this.schedule?.release();
    this.schedule = null;
    this.changed();
  }

  release(): void {
    this.bound = this.spec.maxTokens;
    this.quota = null;
    this.supply.keepsSpares = false;
    this.replaceRows([]);
    this.reset();
    this.supply.settle(0);
  }

  /** Rows that are not among `rows` are released. */
  replaceRows(rows: Row[]): void {
    const kept = new Set(rows);
    for (const row of this.rows) {
      if (kept.has(row)) continue;
      row.dropSavepoint();
      row.release();
    }
    this.rows = rows;
    this.changed();
  }

  /** It looks at none of the rows that are there, so that admitting one costs the same in any batch. */
  addRows(rows: readonly Row[]): void {
    const lengths = this.measure();
    for (const row of rows) {
      const index = this.rows.push(row) - 1;
      lengths.longest = Math.max(lengths.longest, row.length);
      lengths.sum += row.length;
      this.owed += this.allowance(index, row) - this.allowance(index, undefined);
    }
    lengths.version = ++this.version;
    this.unpinAll();
    if (this.quota) this.supply.settle(this.owed);
  }

  rewind(positions: readonly number[]): void {
    this.rows.forEach((row, i) => {
      row.moveTo(positions[i], this.spec.retention.oldestAfterRewind(row, positions[i]));
    });
    this.changed();
  }

  /** Makes `target` a copy of `source`, a whole row of a compatible layer or image, for `index`. */
  planCopy(source: Row, tx: Transaction, target = this.newRow(), index = 0): Row {
    const { retention } = this.spec;
    const { length } = source;
    this.assertFits(length, index);
    const oldest = Math.max(source.oldest, retention.oldestAt(length));
    const floor = retention.floorOf(oldest, source.floor);
    target.planAssign(rangesOf(source, retention.sinksAnd(floor, length)), tx);
    tx.onCommit(() => target.moveTo(length, oldest, floor));
    return target;
  }

  /** A second row like one of its own, with all that a prefill or a round keeps for that. */
  planTwin(row: Row, tx: Transaction): Row {
    const { length, oldest, floor } = row;
    const twin = this.newRow();
    twin.savepoint = row.savepoint;
    const held = this.spec.retention.sinksAnd(row.sharesPages ? 0 : floor, length);
    twin.planAssign(rangesOf(row, held), tx);
    tx.onCommit(() => twin.moveTo(length, oldest, floor));
    return twin;
  }

  /** Begins something that can be undone, with a savepoint for each row. */
  begin(activity: Activity, savepoints: readonly Savepoint[]): void {
    this.rows.forEach((row, i) => (row.savepoint = savepoints[i]));
    this.activity = activity;
  }

  /** Ends what was begun, once the rows have been given their new lengths. */
  end(): void {
    this.activity = IDLE;
    this.changed();
  }

  /** Keeps a block where it is until the layer next changes. */
  pin(block: Block): void {
    if (!this.pinned.has(block)) block.pins++;
    this.pinned.add(block);
  }

  /** Ends every change: addresses that were given out expire, and the quota is put right. */
  changed(): void {
    this.version++;
    this.unpinAll();
    if (!this.quota) return;
    this.owed = 0;
    for (let i = 0; i < this.quota.rows; i++) this.owed += this.allowance(i, this.rows[i]);
    this.supply.settle(this.owed);
  }

  private measure(): Layer['lengths'] {
    const { lengths, rows, version } = this;
    if (lengths.version === version) return lengths;
    lengths.version = version;
    lengths.longest = rows.reduce((most, row) => Math.max(most, row.length), 0);
    lengths.sum = rows.reduce((sum, row) => sum + row.length, 0);
    return lengths;
  }

  private unpinAll(): void {
    if (this.pinned.size === 0) return;
    for (const block of this.pinned) block.pins--;
    this.pinned.clear();
  }

  /** The spares that it would have if it were emptied, at least. */
  private reusablePages(): number {
    const extents = this.rows.flatMap((row) => row.extentsIn(0, Infinity));
    return this.supply.spareCount + extents.filter(({ page }) => page.refs === 1).length;
  }

  /** Rows whose buffers have the right size already are kept. */
  private planContiguousRows(batchSize: number, bound: number, tx: Transaction): Row[] {
    const shape = this.contiguousShape(bound);
    return Array.from({ length: batchSize }, (_, i) => {
      const old = this.rows[i] as ContiguousRow | undefined;
      if (old?.page?.shape.slots === shape.slots) return old;
      const row = this.newRow() as ContiguousRow;
      row.planPage(tx, shape);
      return row;
    });
  }

  private contiguousSlots(bound: number): number {
    return this.spec.retention.ring?.capacity ?? bound;
  }

  private contiguousShape(bound: number): PageShape {
    const slots = this.contiguousSlots(bound);
    if (slots !== Infinity) return new PageShape(this.spec.planes, slots);
    const message = 'A contiguous cache needs a token bound: give maxTokens, or call initialize()';
    throw new MetalKVError('ERR_STATE', message);
  }
}
