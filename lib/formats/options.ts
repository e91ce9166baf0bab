// The options and results that the file formats share.

import type { Cache } from '../caches/cache';
import * as check from '../util/check';
import { expected, show } from '../util/errors';
import { entriesOf } from './safetensors';

/** The options of `saveCache`. */
export interface SaveOptions {
  /** Strings to keep with the cache, such as the model's name. `loadCache` gives them back. */
  metadata?: Readonly<Record<string, string>> | undefined;
  /** Stops the save, which then rejects with the signal's reason and leaves a file as it was. */
  signal?: AbortSignal | undefined;
}

/** The options of `loadCache`. */
export interface LoadOptions {
  /** Stops the load, which then rejects with the signal's reason. */
  signal?: AbortSignal | undefined;
}

/** What a file held. */
export interface LoadedCache<Kind extends Cache = Cache> {
  /** The cache, which the caller disposes. Test its `kind` to narrow its type. */
  cache: Kind;
  /** The strings that were saved with it. */
  metadata: Record<string, string>;
}

/** Checks the `metadata` option, and puts `prefix` before each key. */
export function checkMetadata(metadata: unknown, prefix: string): [string, string][] {
  if (metadata === undefined) return [];
  return entriesOf('metadata', metadata).map(([key, value]) => {
    const name = `metadata[${show(key)}]`;
    const text = check.string(name, value);
    // Other readers of safetensors refuse half of a surrogate pair.
    if (/\p{Surrogate}/u.test(`${key} ${text}`)) throw expected(name, 'valid Unicode', text);
    return [prefix + key, text];
  });
}

/** The entries whose keys begin with `prefix`, without it. */
export function metadataUnder(
  metadata: ReadonlyMap<string, string>,
  prefix: string,
): Record<string, string> {
  const own = [...metadata].filter(([key]) => key.startsWith(prefix));
  return Object.fromEntries(own.map(([key, value]) => [key.slice(prefix.length), value]));
}
