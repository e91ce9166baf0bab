// What a row keeps as it grows. Each kind of attention has a class here, and no other code works
// out where a window begins.

import { countPositions, type Range } from '../memory/page';
import { roundUp } from '../util/numbers';
import type { Row } from './row';

/** The longest append that `initialize` reserves pages for, unless it is told. */
const USUAL_CHUNK = 512;

/** Slots that wrap: position p has slot p below `sinks`, and from there on goes round the others. */
export interface Ring {
  readonly capacity: number;
  readonly sinks: number;
}

/** The arithmetic of a window with sinks. Full attention is the window that has no end. */
export abstract class Retention {
  /** Names the kind, for file formats, which lay each out differently. */
  abstract readonly kind: 'full' | 'window' | 'state' | 'exact';
  /** Set if new tokens overwrite the oldest in place. */
  readonly ring: Ring | undefined;

  protected constructor(
    /** How many positions a query sees, its own included. */
    readonly window: number,
    /** How many positions from 0 on every query sees besides. */
    readonly sinks: number,
    /** How many positions are kept before the window, so that a row can be rewound. */
    readonly slack: number,
    /** A window begins at a multiple of this. With its own size, it is a chunk. */
    readonly stride = 1,
  ) {}

  /** The most tokens that a row holds at rest. */
  get mostTokens(): number {
    return this.sinks + this.window + this.slack;
  }

  /** Whether it drops old tokens. What is saved of such a row is a checkpoint: the ranges of `neededAt`. */
  get forgets(): boolean {
    return this.window !== Infinity;
  }

  /** Whether a row can go on only from where a checkpoint was kept. If not, any prefix will do. */
  get needsCheckpoints(): boolean {
    return this.forgets;
  }

  /** Its part of a layer's geometry. Stores hash this text into their keys, so it must not change. */
  get geometry(): string[] {
    return [];
  }

  /** The sinks and the positions from `first` on, within `[start, end)`. The ranges never touch. */
  sinksAnd(first: number, end: number, start = 0): Range[] {
    if (first <= this.sinks) return start < end ? [{ start, end }] : [];
    const ranges = [
      { start, end: Math.min(this.sinks, end) },
      { start: Math.max(first, start), end },
    ];
    return ranges.filter((range) => range.start < range.end);
  }

  /** Past the sinks, the first position that the query at `position` sees. */
  firstSeenBy(position: number): number {
    return Math.max(this.startOfWindow(position), this.sinks);
  }

  /** Past the sinks, the first position that a row needs in order to go on from `length`. */
  oldestNeededAt(length: number): number {
    return length <= this.sinks ? 0 : this.startOfWindow(length - 1);
  }

  /** All that a row needs in order to go on from `length`. */
  neededAt(length: number): Range[] {
    return this.sinksAnd(this.oldestNeededAt(length), length);
  }

  /** The oldest position that a row of `length` tokens keeps, with its slack. */
  oldestAt(length: number): number {
    return Math.max(0, length - this.window - this.slack);
  }

  /** Whether a row that holds its sinks and all from `oldest` on has the window at `length`. */
  covers(oldest: number, length: number): boolean {
    return oldest <= this.firstSeenBy(length - 1);
  }

  /** Whether `row` can go on from `position`. */
  canResume(row: Row, position: number): boolean {
    if (position < 0 || position > row.length) return false;
    return position <= this.sinks || position === row.length || this.covers(row.oldest, position);
  }

  /** A row's oldest position once it is cut back to `length`. Only an empty window lowers it. */
  oldestAfterRewind(row: Row, length: number): number {
    return length <= this.sinks ? 0 : row.oldest;
  }

  /** A row's oldest position once `[start, end)` is cut out of it, or null if it could not go on. */
  oldestAfterDiscard(row: Row, { start, end }: Range): number | null {
    const length = row.length - (end - start);
    const held = row.oldest > this.sinks ? row.oldest : 0;
    // Tokens that the window has dropped would have to become sinks.
    if (held > end && start < this.sinks) return null;
    const oldest = held > end ? held - (end - start) : Math.min(held, start);
    if (this.needsCheckpoints && !this.covers(oldest, length)) return null;
    return length <= this.sinks ? 0 : Math.max(oldest, this.oldestAt(length));
  }

  /** A row's oldest position once it is written up to `end`. A tentative write drops nothing. */
  oldestAfterWrite(row: Row, end: number, isTentative: boolean): number {
    return isTentative ? row.oldest : Math.max(row.oldest, this.oldestAt(end));
  }

  /**
   * The floor of a row that holds all from `oldest` on, if it would like to read from `wanted` on
   * too. That is how a chunk longer than the window stays readable until it has been attended.
   */
  floorOf(oldest: number, wanted: number): number {
    return Math.min(oldest, wanted);
  }

  /** Whether a row can be written up to `end` and still go on from `start`, where it stands now. */
  // eslint-disable-next-line @typescript-eslint/no-unused-vars -- only a ring needs them
  canUndo(_start: number, _end: number): boolean {
    return true;
  }

  /** Of positions that are written together, those that take a slot. */
  storedOf(written: Range): Range {
    return written;
  }

  tokensHeldBy(row: Row): number {
    return countPositions(this.sinksAnd(row.oldest, row.length));
  }

  /** The tokens in one of its pages, on a device that would have `usual`. */
  pageTokens(usual: number): number {
    return usual;
  }

  /** The most pages that an unshared row needs, up to `bound` tokens in appends of `maxChunk`. */
  mostPages(
    pageTokens: number,
    bound: number,
    maxChunk = Math.min(this.window, USUAL_CHUNK),
  ): number {
    const pages = (tokens: number): number => Math.ceil(tokens / pageTokens);
    // A window seldom starts at the edge of a page, hence one more.
    const windowPages = pages(this.window + this.slack + maxChunk) + 1;
    return Math.min(pages(bound), pages(this.sinks) + windowPages);
  }

  private startOfWindow(position: number): number {
    return roundUp(Math.max(0, position - this.window + 1), this.stride);
  }
}

/** Keeps every token. */
export class FullRetention extends Retention {
  readonly kind = 'full';

  constructor() {
    super(Infinity, 0, 0);
  }
}

/** A sliding window or a chunk, on pages that are let go as they fall behind it. */
export class WindowRetention extends Retention {
  readonly kind = 'window';

  constructor(window: number, sinks: number, slack: number, stride = 1) {
    super(window, sinks, slack, stride);
  }

  override get geometry(): string[] {
    const { window, sinks, stride } = this;
    return [`window ${window}`, `sinks ${sinks}`, ...(stride > 1 ? [`stride ${stride}`] : [])];
  }
}

/** A sliding window in a fixed number of slots, so that whatever is written destroys the oldest. */
export class RingRetention extends WindowRetention {
  override readonly ring: Ring = { capacity: this.mostTokens, sinks: this.sinks };

  override oldestAfterWrite(row: Row, end: number): number {
    return super.oldestAfterWrite(row, end, false);
  }

  override floorOf(oldest: number): number {
    return oldest;
  }

  override canUndo(start: number, end: number): boolean {
    return this.covers(this.oldestAt(end), start);
  }
}

/**
 * Unquantized copies of the latest tokens of another layer. It is a window that can do without what
 * it has dropped, since the other layer still has those tokens.
 */
export class ExactRetention extends Retention {
  readonly kind = 'exact';

  constructor(
    /** That of the layer whose tokens it copies. */
    readonly original: Retention,
    tokens: number,
    slack: number,
  ) {
    super(Math.min(tokens, original.window), 0, slack);
  }

  override get needsCheckpoints(): boolean {
    return false;
  }

  override get geometry(): string[] {
    return [`last ${this.window}`];
  }

  override canResume(row: Row, position: number): boolean {
    return position >= 0 && position <= row.length;
  }

  override oldestAfterRewind(row: Row, length: number): number {
    return Math.min(row.oldest, length);
  }

  override mostPages(pageTokens: number, bound: number, maxChunk = USUAL_CHUNK): number {
    return super.mostPages(pageTokens, bound, maxChunk);
  }
}

/**
 * Recurrent state, as a window of one token with no slack: the state after p tokens is stored as the
 * token at p - 1, in a page of its own. Most positions are never written.
 */
export class StateRetention extends Retention {
  readonly kind = 'state';

  constructor() {
    super(1, 0, 0);
  }

  override canResume(row: Row, position: number): boolean {
    if (!super.canResume(row, position)) return false;
    if (position === 0 || position === row.length) return true;
    return row.extentsIn(position - 1, position).length > 0;
  }

  override floorOf(oldest: number): number {
    return oldest;
  }

  override storedOf({ end }: Range): Range {
    return { start: end - 1, end };
  }

  override tokensHeldBy(row: Row): number {
    return countPositions(row.extentsIn(row.oldest, row.length));
  }

  override pageTokens(): number {
    return 1;
  }

  override mostPages(): number {
    return 1;
  }
}
