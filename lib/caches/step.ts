import { checkOwn } from '../device/context';
import { Handle, LIFETIME, Lifetime } from '../device/handle';
import { newHostArray } from '../device/host-data';
import type { OpenStep } from '../sequence/step';
import { MetalKVError } from '../util/errors';
import { checkKeep } from './step-options';

/** Tokens of one row that all see each other, such as those of an image. */
export interface BidirectionalSpan {
  /** The row that they belong to. */
  row: number;
  /** The position of the first, as `step.positions` has it. It lies within the step. */
  start: number;
  /** The position after the last. */
  end: number;
}

/** The options of `Cache.beginStep`. */
export interface StepOptions {
  /** How many tokens each row brings. A row with 0 sits the step out. */
  lengths: ArrayLike<number>;
  /**
   * For each row, `null` or a tree of draft tokens. A tree lists each token's parent: the index of
   * an earlier token of the row in this step, or -1 for the last token that the row already held. A
   * token sees what the row held, its ancestors and itself.
   */
  parents?: readonly (ArrayLike<number> | null)[] | undefined;
  /** Spans whose tokens also see the later ones of their span. They may not overlap. */
  bidirectional?: readonly BidirectionalSpan[] | undefined;
}

/**
 * One forward pass of a batch, in which each row brings its own number of tokens.
 * `cache.beginStep()` makes one. Until it ends, each layer takes one `append` and any number of
 * `attend`s. Their tensors are packed as `[1, tokens, …]`: row after row, with no padding.
 * Disposing a step that is still open aborts it.
 *
 * @example
 * ```ts
 * using batch = cache.makeEmptyBatch();
 * using step = batch.beginStep({ lengths: [1, 3] });
 * batch.append(ones(1, step.tokens, 2, 64), ones(1, step.tokens, 2, 64));
 * using out = batch.attend(ones(1, step.tokens, 8, 64));
 * step.commit();
 * console.log(step.tokens, batch.rowOffsets); // 4 [ 1, 3 ]
 * ```
 */
export class Step extends Handle {
  /** The tokens of all rows together. */
  readonly tokens: number;
  readonly #open: OpenStep;
  readonly #cache: Lifetime;
  #starts: Int32Array | undefined;
  #positions: Int32Array | undefined;

  private constructor(open: OpenStep, cache: Lifetime) {
    super(new Lifetime(checkOwn(cache?.context, 'Step', 'cache.beginStep()'), 'step', open));
    this.tokens = open.layout.tokens;
    this.#open = open;
    this.#cache = cache;
  }

  /** @internal Takes over the step. */
  static of(open: OpenStep, cache: Lifetime): Step {
    return new Step(open, cache);
  }

  /**
   * Where each row's tokens begin in the packed tensors. One more entry at the end is their total.
   *
   * @example
   * ```ts
   * using step = cache.makeEmptyBatch().beginStep({ lengths: [1, 0, 3] });
   * console.log(step.starts.join(' ')); // 0 1 1 4
   * ```
   */
  get starts(): Int32Array {
    return (this.#starts ??= this.#open.layout.starts());
  }

  /**
   * Each token's position in its row, for RoPE. In a tree it follows from the token's depth.
   *
   * @example
   * ```ts
   * using step = cache.beginStep({ lengths: [3], parents: [[-1, 0, 0]] });
   * console.log(step.positions.join(' ')); // 10 11 11
   * ```
   */
  get positions(): Int32Array {
    const { layout } = this.#open;
    return (this.#positions ??= layout.positionsInto(newHostArray(Int32Array, layout.tokens)));
  }

  /**
   * Ends the step, once every layer has appended. By default each row keeps all its tokens. In
   * `keep`, a number keeps a row's first so many. For a tree, a list names the tokens of one path
   * from the root, which move to consecutive positions. If it throws, the step is still open.
   *
   * @example
   * ```ts
   * using step = cache.beginStep({ lengths: [3], parents: [[-1, 0, 0]] });
   * cache.append(ones(1, 3, 2, 64), ones(1, 3, 2, 64));
   * step.commit([[0, 2]]);
   * console.log(cache.offset); // 12
   * ```
   */
  commit(keep?: number | ArrayLike<number | ArrayLike<number>>): void {
    const kept = checkKeep(keep, this.#open.layout);
    this.#cache.assertLive();
    if (this.disposed) {
      throw new MetalKVError('ERR_STATE', 'The step has been committed or aborted already');
    }
    this.#open.commit(kept);
    this[LIFETIME].disown();
  }

  /**
   * Ends the step, and leaves the cache exactly as it was before. It works at any point and after
   * any error, and does nothing if the step has ended.
   *
   * @example
   * ```ts
   * const step = cache.beginStep({ lengths: [1] });
   * cache.append(keys, values);
   * step.abort();
   * console.log(cache.offset); // 10
   * ```
   */
  abort(): void {
    this.dispose();
  }
}
