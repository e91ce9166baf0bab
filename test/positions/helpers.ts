// Caches with known tokens, and what their attention should be.

import { KVCache } from 'metal-kv';
import { chunks, range } from '../support/lists';
import { seeded } from '../support/random';
import { randomInput, take } from '../support/values';

/** The RoPE of most models, over whole heads of `dim` values. */
export const ropeOf = (dim) => ({
  frequencies: range(0, dim / 2).map((i) => 10000 ** ((-2 * i) / dim)),
});

/** A cache of one row of random tokens, with the keys and values that it was given, by token. */
export function filled(device, options, tokens, seed = 1) {
  const cache = new KVCache(device, options);
  const random = seeded(seed);
  const shape = [1, tokens, options.kvHeads, options.headDim];
  const inputs = [randomInput(shape, random), randomInput(shape, random)];
  cache.append(...inputs);
  const [keys, values] = inputs.map(({ data }) => chunks(data, data.length / tokens));
  return { cache, keys, values, [Symbol.dispose]: () => cache.dispose() };
}

/** The keys and values that a cache of one row fetches, by token. */
export function tokensIn(cache, options = {}) {
  const { keys, values } = cache.fetch({ dtype: 'f32', ...options });
  const width = cache.kvHeads * cache.headDim;
  return { keys: chunks(take(keys), width), values: chunks(take(values), width) };
}
