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
   * For each row `null`, or a tree of drafts: for each of its tokens the index of its parent, which
   * comes earlier, or -1 for the last token held. A token sees what was held, its ancestors and itself.
   */
  parents?: readonly (ArrayLike<number> | null)[];
  /** Spans whose tokens also see the later ones of their span. They may not overlap. */
  bidirectional?: readonly BidirectionalSpan[];
}

/**
 * One forward pass of a batch, in which each row brings its own number of tokens. Until it ends,
 * each layer takes one `append`, and any number of `attend`s, of `[1, tokens, …]`: row after row,
 * with no padding. Disposing a step that is still open aborts it.
 *
 * @example
 * ```ts
 * using step = batch.beginStep({ lengths: [1, 512, 5] });
 * for (const layer of batch.layers) {
 *   layer.append(keys, values);
 *   using out = layer.attend(queries);
 * }
 * step.commit([1, 512, 3]);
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

  /** Where each row's tokens begin among those of the step, and then their total. */
  get starts(): Int32Array {
    return (this.#starts ??= this.#open.layout.starts());
  }

  /** Each token's position, for RoPE. In a tree it follows from the token's depth. */
  get positions(): Int32Array {
    const { layout } = this.#open;
    return (this.#positions ??= layout.positionsInto(newHostArray(Int32Array, layout.tokens)));
  }

  /**
   * Ends the step, once every layer has appended. Each row keeps all its tokens, or as `keep` says:
   * the first so many, or the indices of one path from the root of its tree, which move to
   * consecutive positions. If it throws, the step is still open.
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
   */
  abort(): void {
    this.dispose();
  }
}
