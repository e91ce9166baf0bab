import type { PromptOptions } from './prompt';
import type { PrefixStore, StoreStats } from './stores/prefix-store';

/** The options of a `PrefixCache`. */
export interface PrefixCacheOptions {
  /** The most device memory to hold, with each page counted once. */
  maxBytes: number;
  /**
   * Names the model. Change it whenever anything changes the keys and values, such as new weights.
   */
  namespace: string;
  /** Where prefixes outlive the process: a `DiskStore`, a `RedisStore`, or one of your own. */
  store?: PrefixStore | undefined;
}

/** The options of `PrefixCache.restore` and `match`. */
export interface LookupOptions extends PromptOptions {
  /** Stops the reading of the store. The call rejects with the reason, and the cache is as it was. */
  signal?: AbortSignal | undefined;
}

/** The options of `PrefixCache.insert`. */
export interface InsertOptions extends PromptOptions {
  /** The row to keep. A batch needs it. */
  row?: number | undefined;
}

/** The options of `PrefixCache.checkpoints`. */
export interface CheckpointOptions extends LookupOptions {
  /** Positions where later prompts may part from this one, such as the end of the last message. */
  boundaries?: ArrayLike<number> | undefined;
  /** The row that is being prefilled. A batch needs it. */
  row?: number | undefined;
}

/** The options of `PrefixCache.delete`. */
export interface DeleteOptions extends PromptOptions {
  /** The first position to forget. Default 0. */
  from?: number | undefined;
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
  /**
   * The stretches of tokens that it holds now. Prompts that begin alike share one for that part.
   */
  entries: number;
  /** How often it gave up a checkpoint or some tokens, for `maxBytes` or for the device's limit. */
  evictions: number;
  /** Present if it has a store. */
  store?: StoreStats;
}
