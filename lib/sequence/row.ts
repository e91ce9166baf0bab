import type { Extent, Range } from '../memory/page';
import type { Transaction } from '../memory/transaction';

/** Positions of a row that another row takes over. */
export interface RowRange extends Range {
  readonly row: Row;
}

/** What a row is to be made of, and the oldest position that it then holds. */
export interface Contents {
  readonly ranges: RowRange[];
  readonly oldest: number;
}

export function rangesOf(row: Row, ranges: readonly Range[]): RowRange[] {
  return ranges.map(({ start, end }) => ({ row, start, end }));
}

/** The positions that a row holds: its sinks, and those from `oldest` up to `length`. */
export interface Fill {
  readonly length: number;
  readonly oldest: number;
  /** Where tokens begin that a `discard` has moved. Their state does not follow from any prompt. */
  readonly shiftedFrom?: number | undefined;
}

/** Where a row stood when something began that may be undone. See savepoint.ts. */
export interface Savepoint extends Fill {
  readonly floor: number;
  /** Of the columns that a step or a padded prefill appends, those that are this row's tokens. */
  readonly columns: Range;
  /** Whether all that the row held then is kept for it, however far its window moves on. */
  readonly isExact: boolean;
  /** Whether the row had no memory at all, as a contiguous one has none before its first write. */
  readonly wasBlank: boolean;
  /** The stored bytes of the positions that a ring is going to write over. */
  readonly overwritten: (Range & { readonly bytes: Uint8Array }) | null;
  /** Holds the shared page that a step has replaced by a copy. */
  readonly tail: Row | null;
}

/** Positions whose tokens saw each other. Rows share these lists, which run from the last span back. */
export interface Span extends Range {
  readonly earlier: Span | undefined;
}

function spansBefore(position: number, last: Span | undefined): Span | undefined {
  while (last && last.start >= position) last = last.earlier;
  return last;
}

/** One sequence. This class has its counters; a subclass knows where its tokens lie. */
export abstract class Row implements Fill {
  /** The fill: the position of the next token. */
  length = 0;
  /** Past the sinks, the first position that is held. It does not depend on the page size. */
  oldest = 0;
  /** At most `oldest`: from here on tokens can still be read, so that a long chunk can be attended. */
  floor = 0;
  shiftedFrom: number | undefined;
  lastSpan: Span | undefined;
  /** Set during a step, a padded prefill or a speculative round. */
  savepoint: Savepoint | null = null;

  /** Whether other rows can refer to its pages instead of copying them. */
  abstract readonly sharesPages: boolean;

  /** Where the positions in `[start, end)` lie, in order. The result holds no references. */
  abstract extentsIn(start: number, end: number): Extent[];

  /**
   * Makes `ranges`, which come after all that the row has, writable. Pages that lie wholly between
   * the sinks and `floor` may be reused for them. `allowance` is how many spares it may take.
   */
  abstract planAppend(
    ranges: readonly Range[],
    floor: number,
    allowance: number,
    tx: Transaction,
  ): void;

  /** Makes a position that the row has writable. */
  abstract planOverwrite(position: number, tx: Transaction): void;

  /**
   * Gives up all from `start` on, and makes `targets` writable in its place. `fill` is called at the
   * commit. A target's memory may be that of an old position up to `by` later, and of no later one.
   */
  abstract planShift(
    start: number,
    targets: readonly Range[],
    by: number,
    fill: (extents: readonly Extent[]) => void,
    tx: Transaction,
  ): void;

  protected abstract planContents(ranges: readonly RowRange[], tx: Transaction): void;

  /** Lets go of what lies past `length`, and between the sinks and `floor`. */
  protected abstract trim(): void;

  abstract release(): void;

  /** Makes `ranges`, which are in order and may be of this row, its whole contents. */
  planAssign(ranges: readonly RowRange[], tx: Transaction): void {
    const moved = ranges.find(({ row, end }) => (row.shiftedFrom ?? end) < end);
    const shiftedFrom = moved && Math.max(moved.row.shiftedFrom ?? 0, moved.start);
    const last = ranges.at(-1);
    const lastSpan = last && spansBefore(last.end, last.row.lastSpan);
    this.planContents(ranges, tx);
    tx.onCommit(() => {
      this.shiftedFrom = shiftedFrom;
      this.lastSpan = lastSpan;
    });
  }

  addSpan(start: number, end: number): void {
    this.lastSpan = { start, end, earlier: spansBefore(start, this.lastSpan) };
  }

  dropSavepoint(): void {
    this.savepoint?.tail?.release();
    this.savepoint = null;
  }

  /** Sets its counters, and lets go of what lies outside them. */
  moveTo(length: number, oldest: number, floor = oldest): void {
    this.length = length;
    this.oldest = oldest;
    this.floor = floor;
    if (this.shiftedFrom !== undefined && this.shiftedFrom >= length) this.shiftedFrom = undefined;
    this.lastSpan = spansBefore(length, this.lastSpan);
    this.trim();
  }
}
