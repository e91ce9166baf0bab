// Arguments that the file formats share.

import * as check from '../check';
import { expected, show } from '../errors';
import { entriesOf } from './safetensors';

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

/** Checks the `signal` option, and throws its reason if it is aborted already. */
export function checkSignal(signal: unknown): AbortSignal | undefined {
  if (signal === undefined) return undefined;
  if (!(signal instanceof AbortSignal)) throw expected('signal', 'an AbortSignal', signal);
  signal.throwIfAborted();
  return signal;
}
