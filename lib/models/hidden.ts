import { FLOAT_TYPES, type FloatType, Plane } from '../device/dtype';
import * as check from '../util/check';
import { checkMaxTokens, type Description, pagedSpec } from './description';

/** The options of a `HiddenCache`. */
export interface HiddenCacheOptions {
  /** The size of one token's hidden state. */
  width: number;
  /** How hidden states are stored. Default `'f32'`. */
  dtype?: FloatType | undefined;
  /** The most tokens that a row may have. */
  maxTokens?: number | undefined;
}

export function describeHidden(options: unknown): Description<HiddenCacheOptions> {
  const given = check.options('options', options, ['width', 'dtype', 'maxTokens']);
  const width = check.integer('width', given.width, 1);
  const dtype = check.oneOf('dtype', given.dtype ?? 'f32', FLOAT_TYPES);
  const maxTokens = checkMaxTokens(given.maxTokens);
  const planes = [new Plane('hidden', dtype, 1, width)];
  return { spec: pagedSpec('hidden', planes, maxTokens), options: { width, dtype, maxTokens } };
}
