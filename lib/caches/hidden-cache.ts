import * as check from '../util/check';
import { contextOf, type Device } from '../device/device';
import { FLOAT_TYPES, type FloatType, Plane } from '../device/dtype';
import type { Tensor } from '../device/tensor';
import { FULL_ATTENTION } from '../sequence/spec';
import { checkMaxTokens } from './arguments';
import { type AppendInput, type Fetched, type FetchOptions, TokenCache } from './token-cache';

/** The geometry of a `HiddenCache`. */
export interface HiddenCacheOptions {
  /** Values in one token's hidden state. */
  width: number;
  /** Default `'f32'`. */
  dtype?: FloatType;
  /** The most tokens that a row may have. */
  maxTokens?: number;
}

/** What a `HiddenCache` fetches. */
export interface HiddenTensors {
  /** `[batch, tokens, width]` */
  hidden: Tensor;
}

/**
 * The backbone's output for each token, for heads that read earlier ones: draft heads and pooling.
 *
 * @example
 * ```ts
 * using cache = new HiddenCache(device, { width: 4096 });
 * cache.append(hidden); // [batch, tokens, width]
 * using last = cache.fetch({ start: cache.offset - 1 });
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
    const given = check.options('options', options, ['width', 'dtype', 'maxTokens']);
    const width = check.integer('width', given.width, 1);
    const dtype = check.oneOf('dtype', given.dtype ?? 'f32', FLOAT_TYPES);
    const maxTokens = checkMaxTokens(given.maxTokens);
    const planes = [new Plane('hidden', dtype, 1, width)];
    const spec = {
      ...FULL_ATTENTION,
      signature: 'hidden',
      planes,
      maxTokens: maxTokens ?? Infinity,
    };
    super(device, spec, { width, dtype, maxTokens });
  }

  /** Adds `[batch, tokens, width]` to every row. */
  append(hidden: AppendInput): void {
    this.appendPlanes([hidden]);
  }

  /** `append`, then `fetch`. If either fails, neither happens. */
  appendAndFetch(
    hidden: AppendInput,
    options?: FetchOptions<HiddenTensors>,
  ): Fetched<HiddenTensors> {
    return this.appendAndFetchPlanes([hidden], options);
  }
}
