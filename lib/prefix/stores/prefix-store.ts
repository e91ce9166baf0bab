import * as check from '../../util/check';
import { expected, MetalKVError } from '../../util/errors';

/**
 * What a store has to do: keep bytes under keys. The `PrefixCache` makes the keys, the checksums
 * and the time-outs, so a store may lose any entry at any time, and any call may fail. That only
 * costs a shorter hit.
 *
 * Keys are up to 80 digits, lower-case letters and hyphens. Values are at most 4 MiB and 16 bytes,
 * unless a single recurrent state is larger. `signal` is aborted at the time-out.
 *
 * @example
 * ```ts
 * const entries = new Map<string, Uint8Array>();
 * using stored = new PrefixCache(device, {
 *   maxBytes: 2 ** 30,
 *   namespace: 'my-model@1',
 *   store: {
 *     get: async (key) => entries.get(key),
 *     set: async (key, value) => void entries.set(key, value),
 *     has: async (keys) => keys.map((key) => entries.has(key)),
 *     delete: async (key) => void entries.delete(key),
 *   },
 * });
 * ```
 */
export interface PrefixStore {
  /** The milliseconds after which a call counts as failed. Default 5,000. */
  readonly timeout?: number;
  /** Its capacity, if it has one. Of a prompt that would fill it, only the start is written. */
  readonly maxBytes?: number;

  /**
   * The value of a key, which the caller does not change; null or undefined if there is none. To
   * save an allocation, a store may fill and return `spare`, which has the size that the value should
   * have. It must not keep `spare`, which is reused.
   */
  get(
    key: string,
    signal?: AbortSignal,
    spare?: Uint8Array,
  ): Promise<Uint8Array | null | undefined>;
  /** Stores or replaces a value. The store may keep the array. */
  set(key: string, value: Uint8Array, signal?: AbortSignal): Promise<void>;
  /**
   * Whether each of up to 256 keys has a value. A look-up asks about tens that are not there, so
   * answer them together.
   */
  has(keys: readonly string[], signal?: AbortSignal): Promise<boolean[]>;
  /** Removes a value, if it is still there. */
  delete(key: string, signal?: AbortSignal): Promise<void>;
  /**
   * Marks values as just used. Evict the later keys first: each is of use only with those before
   * it.
   */
  touch?(keys: readonly string[], signal?: AbortSignal): Promise<void>;
}

/** What a `PrefixCache` has done with its store. All but `queued` are running totals. */
export interface StoreStats {
  /** Restores to which the store added tokens. */
  hits: number;
  /** Restores that asked it and gained nothing. */
  misses: number;
  /** Tokens that it added to what memory had. */
  tokensLoaded: number;
  /** Bytes of the entries that it gave. */
  bytesRead: number;
  /** Bytes of the entries that it took. */
  bytesWritten: number;
  /** Entries that failed their check, and were deleted. */
  damaged: number;
  /**
   * Restores that were cut short by an entry that had been written and was gone, as after eviction.
   */
  missing: number;
  /** Look-ups and writes that failed, time-outs included. */
  errors: number;
  /** Those of `errors` in which the store did not answer in time. */
  timeouts: number;
  /** Inserts that were not written whole: for a full queue, a lack of memory or room, or an error. */
  dropped: number;
  /** Inserts that wait to be written now. */
  queued: number;
  /** The message of the latest error or damage, or null. */
  lastError: string | null;
}

/**
 * @internal What a store of this package rejects with at a time-out if the rest of it still works,
 * or it will now fail at once by itself. Other calls then need not be held back.
 */
export class ContainedStall extends MetalKVError {}

const MAX_TIMEOUT_MS = 2 ** 31 - 1;

/** @internal */
export function checkTimeout(name: string, value: unknown): number {
  return check.integer(name, value, 1, MAX_TIMEOUT_MS);
}

/** @internal A key is safe as a file name, whoever made it. */
export function isKey(key: unknown): key is string {
  return typeof key === 'string' && /^[0-9a-z-]{1,80}$/.test(key);
}

/** @internal */
export function checkKey(key: unknown): string {
  if (isKey(key)) return key;
  throw expected('key', 'up to 80 digits, lower-case letters and hyphens', key);
}

/** @internal */
export function checkStore(value: unknown): PrefixStore {
  const store = (value ?? {}) as Record<keyof PrefixStore, unknown>;
  const { get, set, has, touch = get, timeout, maxBytes } = store;
  if ([get, set, has, store.delete, touch].some((method) => typeof method !== 'function')) {
    throw expected('store', 'a PrefixStore, with get, set, has and delete,', value);
  }
  if (timeout !== undefined) checkTimeout('store.timeout', timeout);
  if (maxBytes !== undefined) check.integer('store.maxBytes', maxBytes);
  return value as PrefixStore;
}
