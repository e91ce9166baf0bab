import { FLOAT_TYPES, type FloatType, Plane } from '../device/dtype';
import * as check from '../util/check';
import { expected } from '../util/errors';
import { checkMaxTokens, type Description, pagedSpec } from './description';

/** The options of an `MLACache`. */
export interface MLACacheOptions {
  /** The size of one token's latent. */
  kvLoraRank: number;
  /** The size of one token's RoPE key. */
  ropeHeadDim: number;
  /**
   * For DeepSeek sparse attention, which also keeps an index key of `headDim` values for each
   * token.
   */
  dsa?: { readonly headDim: number } | null | undefined;
  /** `'mtp'` for a multi-token-prediction layer, which has no index key. Default `'target'`. */
  role?: 'target' | 'mtp' | undefined;
  /** How values are stored. Default `'f32'`. */
  dtype?: FloatType | undefined;
  /** The most tokens that a row may have. */
  maxTokens?: number | undefined;
}

export function describeMLA(options: unknown): Description<MLACacheOptions> {
  const keys = ['kvLoraRank', 'ropeHeadDim', 'dsa', 'role', 'dtype', 'maxTokens'] as const;
  const given = check.options('options', options, keys);
  const kvLoraRank = check.integer('kvLoraRank', given.kvLoraRank, 1);
  const ropeHeadDim = check.integer('ropeHeadDim', given.ropeHeadDim, 1);
  const role = check.oneOf('role', given.role ?? 'target', ['target', 'mtp']);
  const dtype = check.oneOf('dtype', given.dtype ?? 'f32', FLOAT_TYPES);
  const maxTokens = checkMaxTokens(given.maxTokens);
  const planes = [
    new Plane('latent', dtype, 1, kvLoraRank),
    new Plane('rope', dtype, 1, ropeHeadDim),
  ];
  let dsa: { headDim: number } | undefined;
  if (given.dsa !== undefined && given.dsa !== null) {
    if (role === 'mtp') throw expected('dsa', "nothing with the role 'mtp'", given.dsa);
    const { headDim } = check.options('dsa', given.dsa, ['headDim']);
    dsa = Object.freeze({ headDim: check.integer('dsa.headDim', headDim, 1) });
    planes.push(new Plane('dsa', dtype, 1, dsa.headDim));
  }
  const signature = `kv:mla:${role}${dsa ? ':dsa' : ''}`;
  return {
    spec: { ...pagedSpec(signature, planes, maxTokens), ropePlane: 1, absent: dsa ? [] : ['dsa'] },
    options: { kvLoraRank, ropeHeadDim, dsa, role, dtype, maxTokens },
  };
}
