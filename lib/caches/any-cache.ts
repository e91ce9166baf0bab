import type { HiddenCache } from './hidden-cache';
import type { KVCache } from './kv-cache';
import type { MLACache } from './mla-cache';
import type { ModelCache } from './model-cache';
import type { RecurrentCache } from './recurrent-cache';

/**
 * A cache of any class, as a file or a config gives it. Test its `kind`, and TypeScript knows
 * which.
 *
 * @example
 * ```ts
 * await saveCache(cache, 'chat.safetensors');
 * const { cache: loaded } = await loadCache(device, 'chat.safetensors');
 * if (loaded.kind === 'kv') console.log(loaded.headDim); // 64
 * ```
 */
export type AnyCache = KVCache | MLACache | HiddenCache | RecurrentCache | ModelCache<AnyCache>;
