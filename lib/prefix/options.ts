import type { PromptOptions } from './prompt';
import type { PrefixStore, StoreStats } from './stores/prefix-store';

/** The options of a `PrefixCache`. */
export interface PrefixCacheOptions {
  /** The most device memory to hold, with each page counted once. */
  maxBytes: number;
  /** The model's identity: anything that changes its K/V has to change this. */
  namespace: string;
  /** Where prefixes outlive the process: a `DiskStore`, a `RedisStore`, or one of your own. */
  store?: PrefixStore;
}

/** The options of `PrefixCache.restore` and `match`. */
export interface LookUpOptions extends PromptOptions {
  /** Stops the reading of the store. The call rejects with the reason, and the cache is as it was. */
  signal?: AbortSignal;
}

/** The options of `PrefixCache.insert`. */
export interface InsertOptions extends PromptOptions {
  /** The row to keep. A batch needs it. */
  row?: number;
}

/** The options of `PrefixCache.checkpoints`. */
export interface CheckpointOptions extends LookUpOptions {
  /** Positions where later prompts may part from this one, such as the end of the last message. */
  boundaries?: ArrayLike<number>;
}

/** The options of `PrefixCache.delete`. */
export interface DeleteOptions extends PromptOptions {
  /** The first position to forget. Default 0. */
  from?: number;
}

/** What `PrefixCache.stats` reports. */
export interface PrefixStats {
  /** Restores that reused at least one token. */
  hits: number;
  /** Restores that reused none. */
  misses: number;
  /** Tokens in the prompts of those restores. */
  tokensQueried: number;
  /** Tokens that restores have reused. */
  tokensReused: number;
  /** Device memory that it holds now. */
  bytes: number;
  /** Edges in its tree now. */
  entries: number;
  /** Checkpoints and edges, or their ends, given up for `maxBytes` or for the device's limit. */
  evictions: number;
  /** Present if it has a store. */
  store?: StoreStats;
}
