// Decides when a sequence's state is stored, and when a stored one is loaded into it.

import { setTimeout } from 'node:timers/promises';
import type { PrefixMatch } from '../../prefix/prompt';
import { commonLength, type Engine, firstErased } from './engine';
import type { Changes, Generation, Replacement } from './peer';
import type { Shelf } from './shelf';

/** Where the tokens that need no prefill came from. */
export type Source = 'cache' | 'sequence';

export interface Listeners {
  onRestore(tokens: number, source: Source): void;
  onError(error: unknown): void;
}

/** An evaluation that follows another this soon, as within one reply, does not wait for a save. */
const PAUSE_MS = 10;

/** A checkpoint is as large after a few tokens as after many. */
const LEAST_CHECKPOINT_GAIN = 16;

/** The engine saves and loads a state only whole, so that pays only for enough of its tokens. */
function pays(gain: number, length: number): boolean {
  return gain > length / 128;
}

/**
 * Those of the checkpoints for which it pays to interrupt a prefill, as each delays the first token
 * by one save. One that another prompt has reached is worth more than one that nobody may ask for.
 */
function worthSaving(checkpoints: number[], { matched, reusable }: PrefixMatch): number[] {
  const kept: number[] = [];
  for (const at of checkpoints) {
    const gain = at - (kept.at(-1) ?? reusable);
    const isWorth = at <= matched ? pays(gain, at) : gain >= at / 8;
    if (isWorth && gain >= LEAST_CHECKPOINT_GAIN) kept.push(at);
  }
  return kept;
}

/** Held weakly, since the engine frees a sequence that its user has dropped. */
const keepers = new Set<WeakRef<Keeper>>();

export class Keeper {
  /** The tokens of the state that was last saved or loaded, less what the shelf is known to have lost. */
  #stored: number[] = [];
  /** `#stored`, if the shelf did not keep it even when it was saved for another sequence. */
  #tooLarge: number[] | undefined;
  /** The last of the saved states on their way to the shelf, while there is one. It never rejects. */
  #inserting: Promise<void> | undefined;
  #checkpoints: number[] = [];
  #evaluations = 0;
  readonly #ref = new WeakRef(this);

  constructor(
    readonly engine: Engine,
    private readonly shelf: Shelf,
    private readonly listeners: Listeners,
  ) {
    keepers.add(this.#ref);
  }

  /** Those of all sequences that are in use, or whose last state is on its way to the shelf. */
  static all(): Keeper[] {
    for (const ref of keepers) if (!ref.deref()) keepers.delete(ref);
    return [...keepers].flatMap((ref) => ref.deref() ?? []);
  }

  /** What takes the place of the sequence's own methods. */
  changes(): Changes {
    const { engine } = this;
    const { own, sequence } = engine;
    return {
      adaptStateToTokens: (tokens, allowShift) => this.#adapt([...tokens], allowShift),
      evaluateWithMetadata: (tokens, metadata, options) =>
        this.#generate(tokens, metadata, options),
      evaluateWithoutGeneratingNewTokens: (tokens, options) => {
        const end = this.#beginEvaluation();
        return this.#passCheckpoints(tokens, tokens.length, options)
          .then((rest) => this.#prefill(rest, options))
          .finally(end);
      },
      controlledEvaluate: (input, options) => {
        const end = this.#beginEvaluation();
        return this.#extend(input.length, () => own.controlledEvaluate(input, options)).finally(
          end,
        );
      },
      eraseContextTokenRanges: async (ranges) => {
        this.#storeBeforeCut(firstErased(ranges, sequence.nextTokenIndex));
        await engine.erase(ranges);
      },
      clearHistory: () => this.#replace(own.clearHistory),
      loadStateFromFile: (path, risk) => this.#replace(() => own.loadStateFromFile(path, risk)),
      dispose: () => this.close().then(own.dispose),
    };
  }

  /** Saves what is not stored yet. After that the sequence, or its context, can be disposed. */
  async close(): Promise<void> {
    this.#storeBeforeCut(0);
    await this.engine.close();
    void Promise.resolve(this.#inserting).then(() => keepers.delete(this.#ref));
  }

  async #adapt(tokens: number[], allowShift?: boolean): Promise<void> {
    const { engine, shelf, listeners } = this;
    const { sequence } = engine;
    if (engine.busy) return engine.adapt(tokens, allowShift);
    this.#storeBeforeCut(commonLength(sequence.contextTokens, tokens));
    await engine.adapt(tokens, allowShift);
    const held = sequence.nextTokenIndex;
    const fitting = tokens.slice(0, sequence.contextSize - 1);
    if (!shelf.closed && pays(fitting.length - held, fitting.length)) {
      await this.#restore(fitting, held).catch((error) => this.#report(error));
    }
    const length = sequence.nextTokenIndex;
    listeners.onRestore(length, length > held ? 'cache' : 'sequence');
  }

  async #restore(tokens: number[], held: number): Promise<void> {
    const { engine, shelf } = this;
    const sharers = Keeper.all().filter((keeper) => keeper.shelf.isSameAs(shelf));
    // `take` makes a look-up of its own, so one is made here only if something depends on it.
    if (held > 0 || shelf.needsCheckpoints || sharers.some((keeper) => keeper.#hasTokens)) {
      const match = await this.#match(tokens, held, sharers);
      if (shelf.needsCheckpoints) {
        this.#checkpoints = worthSaving(await shelf.checkpoints(tokens, match), match);
      }
      // An empty sequence asks in any case, so that a miss is counted.
      if (held > 0 && !pays(match.reusable - held, match.reusable)) return;
    }
    using file = await shelf.take(tokens, held);
    if (!file) return;
    await engine.load(file);
    this.#stored = engine.sequence.contextTokens;
  }

  /** What the shelf knows of `tokens`, once it has what these sequences could add to that. */
  async #match(tokens: number[], held: number, sharers: Keeper[]): Promise<PrefixMatch> {
    // Noted first, since an insert may end between the look-up and its answer.
    const inserts = sharers.flatMap((other) =>
      other.#inserting
        ? { done: other.#inserting, length: commonLength(other.#stored, tokens) }
        : [],
    );
    const settled = sharers.flatMap((other) =>
      other.#inserting ? [] : { other, stored: other.#stored },
    );
    const match = await this.shelf.match(tokens);
    for (const { other, stored } of settled) {
      const wasEvicted = other.#stored === stored && commonLength(stored, tokens) > match.matched;
      if (wasEvicted && stored !== other.#tooLarge) other.#stored = stored.slice(0, match.matched);
    }
    const awaited = inserts
      .filter(({ length }) => pays(length - Math.max(held, match.reusable), length))
      .map(({ done }) => done);

    const [lender] = sharers
      .map((other) => ({ other, lent: other.#lendableTokens() }))
      .map(({ other, lent }) => ({ other, lent, length: commonLength(lent, tokens) }))
      .filter(({ lent, length }) => pays(length - Math.max(held, match.matched), lent.length))
      .sort((a, b) => b.length - a.length);
    if (lender) {
      const { other, length } = lender;
      awaited.push(other.#store(() => commonLength(other.#stored, tokens) < length));
    }
    if (awaited.length === 0) return match;
    await Promise.all(awaited);
    const after = await this.shelf.match(tokens);
    if (lender && after.matched < lender.length) lender.other.#tooLarge = lender.other.#stored;
    return after;
  }

  /** Whether it holds a state, or has one on its way to the shelf. */
  get #hasTokens(): boolean {
    const isInserting = this.#inserting !== undefined && this.#stored.length > 0;
    return isInserting || this.engine.storableTokens.length > 0;
  }

  /** None during a step with a token predictor, which may be the very one that asks for them. */
  #lendableTokens(): number[] {
    const { busy, sequence, storableTokens } = this.engine;
    return busy && sequence.tokenPredictor ? [] : storableTokens;
  }

  async *#generate(tokens: number[], metadata: object, options?: object): Generation {
    const end = this.#beginEvaluation();
    const rest = await this.#passCheckpoints(tokens, tokens.length - 1, options);
    const steps = this.engine.own.evaluateWithMetadata(rest, metadata, options);
    try {
      let replacement: Replacement;
      for (let count = rest.length; ; count = Array.isArray(replacement) ? replacement.length : 1) {
        const { done, value } = await this.#extend(count, () => steps.next(replacement));
        if (done) return;
        replacement = yield value;
      }
    } finally {
      await steps.return().finally(end);
    }
  }

  /** Evaluates at most `most` of `tokens`, up to each planned checkpoint. Gives those that are left. */
  async #passCheckpoints(tokens: number[], most: number, options?: object): Promise<number[]> {
    const { sequence, busy } = this.engine;
    if (busy) return tokens;
    const start = sequence.nextTokenIndex;
    const due = this.#checkpoints.filter((at) => at >= start && at <= start + most);
    this.#checkpoints = this.#checkpoints.filter((at) => at > start + most);
    let done = 0;
    for (const position of due) {
      const part = tokens.slice(done, position - start);
      await this.#prefill(part, options);
      done += part.length;
      void this.#store(() => true);
    }
    return tokens.slice(done);
  }

  #prefill(tokens: number[], options?: object): Promise<void> {
    const { own } = this.engine;
    return this.#extend(tokens.length, () =>
      own.evaluateWithoutGeneratingNewTokens(tokens, options),
    );
  }

  #extend<T>(count: number, call: () => Promise<T>): Promise<T> {
    const { nextTokenIndex, contextSize } = this.engine.sequence;
    const willShift = nextTokenIndex + count >= contextSize;
    if (willShift) this.#storeBeforeCut(0);
    return this.engine.extend(count, call);
  }

  #replace(call: () => Promise<void>): Promise<void> {
    this.#storeBeforeCut(0);
    return this.engine.replace(call);
  }

  /** Gives the function that ends it, which stores the state unless another soon follows. */
  #beginEvaluation(): () => void {
    if (this.engine.busy) return () => {};
    const evaluation = ++this.#evaluations;
    const storeIfLast = async (): Promise<void> => {
      await setTimeout(PAUSE_MS);
      if (this.#evaluations === evaluation) await this.#store((tokens) => this.#isNew(tokens, 0));
    };
    return () => this.shelf.expect(storeIfLast());
  }

  /** The next change waits for the save, but not for the insert. */
  #storeBeforeCut(kept: number): void {
    this.#checkpoints = [];
    if (!this.engine.busy) void this.#store((tokens) => this.#isNew(tokens, kept));
  }

  /** Whether enough of `tokens`, past the first `kept`, is not stored. */
  #isNew(tokens: number[], kept: number): boolean {
    const safe = Math.max(kept, commonLength(this.#stored, tokens));
    return pays(tokens.length - safe, tokens.length);
  }

  /** Resolves when the shelf has the state, and all saved before it. It never rejects. */
  #store(wanted: (tokens: number[]) => boolean): Promise<void> {
    const { engine, shelf } = this;
    const saving = engine.save((tokens) => {
      if (tokens.length === 0 || shelf.closed || !wanted(tokens)) return false;
      this.#stored = tokens;
      return true;
    });
    const insert = async (before: Promise<void> | undefined): Promise<void> => {
      using file = await saving.finally(() => before);
      if (file) await shelf.put(file);
    };
    const inserting = insert(this.#inserting)
      .catch((error) => {
        this.#stored = [];
        this.#report(error);
      })
      .finally(() => {
        if (this.#inserting === inserting) this.#inserting = undefined;
      });
    this.#inserting = inserting;
    shelf.expect(inserting);
    return inserting;
  }

  /** Disposing the `PrefixCache` ends what is under way, which is no fault. */
  #report(error: unknown): void {
    if (!this.shelf.closed) this.listeners.onError(error);
  }
}
