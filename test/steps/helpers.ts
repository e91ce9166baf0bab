// Steps on caches whose tokens are labels; see support/counting.ts.

import { tinyCache } from '../support/counting';
import { take } from '../support/values';

/** Appends a step's labels. Values are the negated keys. */
export function pack(cache, labels) {
  cache.append(
    Float32Array.from(labels),
    Float32Array.from(labels, (label) => -label),
  );
}

/** A cache with a list of labels in each row. */
export function rowsOf(device, rows, options = {}) {
  const cache = tinyCache(device, options);
  const step = cache.beginStep({ lengths: rows.map((row) => row.length) });
  pack(cache, rows.flat());
  step.commit();
  return cache;
}

/** For each token of the step, the mean of the labels that it sees. */
export function means(cache, { tokens }) {
  const out = take(cache.attend(new Float32Array(tokens)));
  return out.map((mean) => Math.round(-mean * 1000) / 1000 + 0);
}
