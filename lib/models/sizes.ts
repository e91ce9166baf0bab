// The logical bytes of one row of some layers, worked out with no device.

import { MAX_POSITION } from '../device/dtype';
import { type LayerSpec, tokenBytes } from '../sequence/spec';

export function projectedBytes(specs: readonly LayerSpec[], tokens: number): number {
  const bytesOf = (spec: LayerSpec): number =>
    Math.min(tokens, spec.retention.mostTokens) * tokenBytes(spec);
  return specs.reduce((sum, spec) => sum + bytesOf(spec), 0);
}

/** What a token adds until the windows are full. Recurrent state and exact copies do not grow so. */
export function bytesPerToken(specs: readonly LayerSpec[]): number {
  return projectedBytes(
    specs.filter(({ retention }) => retention.kind !== 'state' && retention.kind !== 'exact'),
    1,
  );
}

/** What a token adds once they are. */
export function bytesPerTokenPastWindows(specs: readonly LayerSpec[]): number {
  return bytesPerToken(specs.filter(({ retention }) => retention.mostTokens === Infinity));
}

/** The longest row that takes no more than `bytes`, or `Infinity` if its size stops growing first. */
export function tokensThatFit(specs: readonly LayerSpec[], bytes: number): number {
  if (projectedBytes(specs, Infinity) <= bytes) return Infinity;
  let [fits, tooMany] = [0, MAX_POSITION + 1];
  while (tooMany - fits > 1) {
    const middle = Math.floor((fits + tooMany) / 2);
    if (projectedBytes(specs, middle) <= bytes) fits = middle;
    else tooMany = middle;
  }
  return fits;
}
