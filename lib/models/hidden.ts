import { FLOAT_TYPES, type FloatType, Plane } from '../device/dtype';
import * as check from '../util/check';
import { checkMaxTokens, type Description, pagedSpec } from './description';

/** The geometry of a `HiddenCache`. */
export interface HiddenCacheOptions {
  /** Values in one token's hidden state. */
  width: number;
  /** Default `'f32'`. */
  dtype?: FloatType;
  /** The most tokens that a row may have. */
  maxTokens?: number;
}

export function describeHidden(options: unknown): Description<HiddenCacheOptions> {
  const given = check.options('options', options, ['width', 'dtype', 'maxTokens']);
  const width = check.integer('width', given.width, 1);
  const dtype = check.oneOf('dtype', given.dtype ?? 'f32', FLOAT_TYPES);
  const maxTokens = checkMaxTokens(given.maxTokens);
  const planes = [new Plane('hidden', dtype, 1, width)];
  return { spec: pagedSpec('hidden', planes, maxTokens), options: { width, dtype, maxTokens } };
}
