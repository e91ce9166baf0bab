// What a row keeps as it grows. Each kind of attention has a class here, and no other code works
// out where a window begins.

import { countPositions, type Range } from '../memory/page';
import type { Row } from './row';

/** Slots that wrap: position p has slot p below `sinks`, and from there on goes round the others. */
export interface Ring {
  readonly capacity: number;
  readonly sinks: number;
}

/** The arithmetic of a window with sinks. Full attention is the window that has no end. */
export abstract class Retention {
  /** Names the kind, for file formats, which lay each out differently. */
  abstract readonly kind: 'full' | 'window' | 'state';
  /** Set if new tokens overwrite the oldest in place. */
  readonly ring: Ring | undefined;

  protected constructor(
    /** How many positions a query sees, its own included. */
    readonly window: number,
    /** How many positions from 0 on every query sees besides. */
    readonly sinks: number,
    /** How many positions are kept before the window, so that a row can be rewound. */
    readonly slack: number,
  ) {}

  /** The most tokens that a row holds at rest. */
  get mostTokens(): number {
    return this.sinks + this.window + this.slack;
  }

  /**
   * Whether it forgets. If so, a row can go on only from a position where a checkpoint was kept:
   * the ranges of `neededAt`. If not, any prefix of a row will do.
   */
  get needsCheckpoints(): boolean {
    return this.window !== Infinity;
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
    return Math.max(position - this.window + 1, this.sinks);
  }

  /** Past the sinks, the first position that a row needs in order to go on from `length`. */
  oldestNeededAt(length: number): number {
    return length <= this.sinks ? 0 : Math.max(0, length - this.window);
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
  mostPages(pageTokens: number, bound: number, maxChunk = Math.min(this.window, 512)): number {
    const pages = (tokens: number): number => Math.ceil(tokens / pageTokens);
    // A window seldom starts at the edge of a page, hence one more.
    const windowPages = pages(this.window + this.slack + maxChunk) + 1;
    return Math.min(pages(bound), pages(this.sinks) + windowPages);
  }
}

/** Keeps every token. */
export class FullRetention extends Retention {
  readonly kind = 'full';

  constructor() {
    super(Infinity, 0, 0);
  }
}

/** A sliding window on pages, which are let go as they fall behind it. */
export class WindowRetention extends Retention {
  readonly kind = 'window';

  constructor(window: number, sinks: number, slack: number) {
    super(window, sinks, slack);
  }

  override get geometry(): string[] {
    return [`window ${this.window}`, `sinks ${this.sinks}`];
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
