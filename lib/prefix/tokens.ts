import { types } from 'node:util';
import { expected } from '../util/errors';

/** Up to 2^26 token ids, each from 0 to 2^32 - 1. */
export type Tokens =
  readonly number[] | readonly bigint[] | Uint32Array | Int32Array | BigInt64Array;

const MAX_TOKENS = 2 ** 26;

/** A private copy, since the caller may change its own while a call is awaited. */
export function checkTokens(tokens: unknown): Uint32Array {
  if (!Array.isArray(tokens) && !types.isTypedArray(tokens)) {
    throw expected('tokens', 'an array of token ids', tokens);
  }
  if (tokens.length > MAX_TOKENS) {
    throw expected('the length of tokens', 'at most 2^26', tokens.length, 'ERR_OUT_OF_RANGE');
  }
  if (types.isUint32Array(tokens) && tokens.length > 0) return new Uint32Array(tokens);
  const ids = new Uint32Array(tokens.length);
  for (let i = 0; i < ids.length; i++) {
    const token: unknown = tokens[i];
    const id = typeof token === 'bigint' ? Number(token) : token;
    if (typeof id !== 'number' || id >>> 0 !== id) {
      throw expected(`tokens[${i}]`, 'an integer from 0 to 4294967295', token);
    }
    ids[i] = id;
  }
  return ids;
}
