import { type Changes, changesOf, type PeerRange, type PeerSequence } from './peer';
import { StateFile } from './state-file';

/** How many leading tokens two lists share. */
export function commonLength(a: readonly number[], b: readonly number[]): number {
  let length = 0;
  while (length < a.length && a[length] === b[length]) length++;
  return length;
}

/**
 * One sequence of the engine. Every change goes through here, so that saves and loads can run
 * between changes, and so that it is known whether the state still follows from the tokens.
 */
export class Engine {
  /** The sequence's own methods. */
  readonly own: Changes;
  /** Changes under way. They nest, since the engine calls some of its own public methods. */
  #changes = 0;
  #onIdle: (() => void) | undefined;
  /** The last of the saves and loads that are under way or waiting. It never rejects. */
  #transfer: Promise<void> | undefined;
  #closed = false;
  /** The length that the last change left. Any other means a change that did not go through here. */
  #length = 0;
  /** From this position on, keys and values were computed after other tokens, and then moved. */
  #shiftedFrom = Infinity;

  /** `sequence` is empty. `window` is that of its sliding layers, if it has any. */
  constructor(
    readonly sequence: PeerSequence,
    private readonly window: number | undefined,
  ) {
    this.own = changesOf(sequence);
  }

  /** If so, the caller may itself be part of a change, and must not wait for a save or a load. */
  get busy(): boolean {
    return this.#changes > 0;
  }

  /** Its tokens, or none if its state does not follow from them. */
  get storableTokens(): number[] {
    return this.#closed || this.#shiftedFrom < Infinity ? [] : this.sequence.contextTokens;
  }

  /** Runs a call that evaluates `count` tokens. If they do not fit, the engine shifts to make room. */
  extend<T>(count: number, call: () => Promise<T>): Promise<T> {
    return this.#change(async () => {
      const expected = this.sequence.nextTokenIndex + count;
      try {
        return await call();
      } finally {
        if (this.sequence.nextTokenIndex !== expected) this.#shiftedFrom = 0;
      }
    });
  }

  adapt(tokens: number[], allowShift?: boolean): Promise<void> {
    return this.#change(async () => {
      const before = this.sequence.contextTokens;
      const common = commonLength(before, tokens);
      // Nothing is stored while shifted tokens remain. So they go, unless they are much of the prompt.
      const worthKeeping =
        common < tokens.length / 2 ? Math.min(common, this.#shiftedFrom) : common;
      const cut = this.#safeCut(worthKeeping);
      if (cut < common) return this.own.adaptStateToTokens(tokens.slice(0, cut), false);
      await this.own.adaptStateToTokens(tokens, allowShift);
      if (this.sequence.nextTokenIndex < before.length) this.#noteShift(common);
    });
  }

  erase(ranges: PeerRange[]): Promise<void> {
    return this.#change(async () => {
      const start = firstErased(ranges, this.sequence.nextTokenIndex);
      const cut = this.#safeCut(start);
      if (cut === start) {
        await this.own.eraseContextTokenRanges(ranges);
        return this.#noteShift(start);
      }
      const kept = this.sequence.contextTokens.filter((_, at) => !isErased(ranges, at));
      await this.own.adaptStateToTokens(kept.slice(0, cut), false);
      await this.own.evaluateWithoutGeneratingNewTokens(kept.slice(this.sequence.nextTokenIndex));
    });
  }

  /** Runs a call that empties the sequence, or gives it a state whose history is unknown. */
  replace(call: () => Promise<void>): Promise<void> {
    return this.#change(() => {
      this.#shiftedFrom = 0;
      return call();
    });
  }

  /** The state as it is between two changes, if `wanted` says yes to its storable tokens. */
  save(wanted: (tokens: number[]) => boolean): Promise<StateFile | undefined> {
    return this.#betweenChanges(async () => {
      this.#noticeUnseenChange();
      if (!wanted(this.storableTokens)) return undefined;
      return StateFile.create(({ path }) => this.sequence.saveStateToFile(path));
    });
  }

  /** If this fails, the sequence is empty. */
  load({ path }: StateFile): Promise<void> {
    return this.#betweenChanges(async () => {
      if (this.#closed) return;
      // Loading alone would keep the engine's checkpoints, which are those of other tokens.
      await this.own.clearHistory();
      try {
        await this.own.loadStateFromFile(path, { acceptRisk: true });
      } catch (error) {
        // The engine now counts no tokens, but may have cells left, on which each evaluation would
        // fail. It skips an empty range, as in `clearHistory`; this one makes it drop every cell.
        await this.own.eraseContextTokenRanges([{ start: -1, end: 0 }]);
        throw error;
      } finally {
        this.#length = this.sequence.nextTokenIndex;
        this.#shiftedFrom = Infinity;
      }
    });
  }

  /** Ends saves and loads. The engine would free its memory under one that is running. */
  async close(): Promise<void> {
    while (this.#transfer) await this.#transfer;
    this.#closed = true;
  }

  async #change<T>(call: () => Promise<T>): Promise<T> {
    while (this.#transfer && !this.busy) await this.#transfer;
    this.#noticeUnseenChange();
    this.#changes++;
    try {
      return await call();
    } finally {
      if (--this.#changes === 0) {
        this.#length = this.sequence.nextTokenIndex;
        if (this.#length <= this.#shiftedFrom) this.#shiftedFrom = Infinity;
        this.#onIdle?.();
      }
    }
  }

  /** Changes that begin after this call wait for `work`. */
  #betweenChanges<T>(work: () => Promise<T>): Promise<T> {
    const result = Promise.resolve(this.#transfer).then(async () => {
      while (this.busy) await new Promise<void>((resolve) => (this.#onIdle = resolve));
      return work();
    });
    const transfer = Promise.allSettled([result]).then(() => {
      if (this.#transfer === transfer) this.#transfer = undefined;
    });
    this.#transfer = transfer;
    return result;
  }

  #noticeUnseenChange(): void {
    if (!this.busy && this.sequence.nextTokenIndex !== this.#length) this.#shiftedFrom = 0;
  }

  /** After tokens were erased from `start` on: any that are left past it were moved. */
  #noteShift(start: number): void {
    if (this.sequence.nextTokenIndex > start)
      this.#shiftedFrom = Math.min(this.#shiftedFrom, start);
  }

  /**
   * Where to cut the sequence, so as to keep at most `length` tokens. The engine rewinds to any
   * position that it holds, even if the window before that is gone, as it is after a load. Asked
   * for its oldest position instead, it falls back to a checkpoint of its own, or starts over.
   */
  #safeCut(length: number): number {
    if (!this.window || length >= this.sequence.nextTokenIndex) return length;
    const oldest = this.sequence.stateCellsStartIndex;
    return oldest <= Math.max(0, length - this.window + 1) ? length : Math.min(length, oldest);
  }
}

/** The engine takes a range's ends in either order. */
function isErased(ranges: PeerRange[], position: number): boolean {
  return ranges.some(({ start, end }) => start <= position !== end <= position);
}

export function firstErased(ranges: PeerRange[], length: number): number {
  const starts = ranges.flatMap(({ start, end }) => (start === end ? [] : [start, end]));
  return Math.min(length, ...starts);
}
