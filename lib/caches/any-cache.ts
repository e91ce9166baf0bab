import type { HiddenCache } from './hidden-cache';
import type { KVCache } from './kv-cache';
import type { MLACache } from './mla-cache';
import type { ModelCache } from './model-cache';
import type { RecurrentCache } from './recurrent-cache';

/**
 * A cache of any class, as a file gives it. Its `kind` tells TypeScript which.
 *
 * @example
 * ```ts
 * const { cache } = await loadCache(device, 'chat.safetensors');
 * if (cache.kind === 'kv') cache.append(keys, values);
 * ```
 */
export type AnyCache = KVCache | MLACache | HiddenCache | RecurrentCache | ModelCache<AnyCache>;
