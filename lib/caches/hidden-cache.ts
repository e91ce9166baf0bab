import { contextOf, type Device } from '../device/device';
import type { FloatType } from '../device/dtype';
import type { Tensor } from '../device/tensor';
import { describeHidden, type HiddenCacheOptions } from '../models/hidden';
import { append, appendAndFetch, type AppendInput } from './append';
import type { Fetched, FetchOptions } from './fetch';
import { TokenCache } from './token-cache';

/** What a `HiddenCache` fetches. */
export interface HiddenTensors {
  /** `[batch, tokens, width]` */
  hidden: Tensor;
}

/**
 * A model's hidden state for each token, for whatever reads earlier ones: draft heads and pooling.
 *
 * @example
 * ```ts
 * using states = new HiddenCache(device, { width: 4096, dtype: 'bf16' });
 * console.log(states.width, states.bytesPerToken()); // 4096 8192
 * ```
 */
export class HiddenCache extends TokenCache<HiddenTensors> {
  /** Values in one token's hidden state. */
  declare readonly width: number;
  /** How hidden states are stored. */
  declare readonly dtype: FloatType;
  /** The most tokens that a row may have, if the constructor set that. */
  declare readonly maxTokens: number | undefined;

  /** Each option reads back as a property. */
  constructor(device: Device, options: HiddenCacheOptions) {
    contextOf(device);
    super(device, describeHidden(options));
  }

  /** Always `'hidden'`. */
  get kind(): 'hidden' {
    return 'hidden';
  }

  /**
   * Adds `[batch, tokens, width]` to every row.
   *
   * @example
   * ```ts
   * using states = new HiddenCache(device, { width: 4096 });
   * states.append(ones(1, 5, 4096));
   * using last = states.fetch({ start: states.offset - 1 });
   * console.log(last.hidden.shape); // [ 1, 1, 4096 ]
   * ```
   */
  append(hidden: AppendInput): void;
  append(hidden: AppendInput, stray?: unknown): void {
    append(this, [hidden], stray);
  }

  /**
   * `append`, then `fetch`. If either fails, neither happens.
   *
   * @example
   * ```ts
   * using states = new HiddenCache(device, { width: 4096 });
   * using all = states.appendAndFetch(ones(1, 5, 4096));
   * console.log(all.hidden.shape); // [ 1, 5, 4096 ]
   * ```
   */
  appendAndFetch(
    hidden: AppendInput,
    options?: FetchOptions<HiddenTensors>,
  ): Fetched<HiddenTensors> {
    return appendAndFetch(this, [hidden], options);
  }
}
