// The memory that a model's cache takes, worked out with no device.

import { checkKVOptions, kvSpec } from '../../caches/kv-options';
import { MLACache } from '../../caches/mla-cache';
import { bytesOf, MAX_POSITION } from '../../device/dtype';
import { elementCount } from '../../device/tensor';
import { tokenBytes } from '../../sequence/spec';
import type { LayerPlan } from '../../models/layers';

export type LayerKind = 'full' | 'sliding' | 'latent' | 'recurrent';

interface LayerSize {
  kind: LayerKind;
  tokenBytes: number;
  /** The most tokens that it holds at once. A recurrent state counts as one. */
  tokens: number;
}

function sizeOf({ kind, options }: LayerPlan): LayerSize {
  if (kind === 'kv') {
    const spec = kvSpec(checkKVOptions(options));
    const tokens = spec.sinks + spec.window + spec.slack;
    return { kind: options.window ? 'sliding' : 'full', tokenBytes: tokenBytes(spec), tokens };
  }
  if (kind === 'mla') {
    const bytes = MLACache.projectedByteLength(options, 1, 1);
    return { kind: 'latent', tokenBytes: bytes, tokens: Infinity };
  }
  const { shapes, dtype = 'f32' } = options;
  const states = shapes.map(
    (shape, i) => elementCount(shape) * bytesOf(typeof dtype === 'string' ? dtype : dtype[i]),
  );
  return { kind, tokenBytes: states.reduce((sum, bytes) => sum + bytes), tokens: 1 };
}

/** The figures that `ModelCache` would give for one row. */
export class Footprint {
  readonly layers: readonly LayerSize[];

  constructor(plans: readonly LayerPlan[]) {
    this.layers = plans.map(sizeOf);
  }

  /** What a token adds until the windows are full. */
  get bytesPerToken(): number {
    return this.projectedBytes(2) - this.projectedBytes(1);
  }

  /** What a token adds once they are. */
  get bytesPerTokenPastWindows(): number {
    return this.layers.reduce((sum, l) => sum + (l.tokens === Infinity ? l.tokenBytes : 0), 0);
  }

  projectedBytes(tokens: number): number {
    return this.layers.reduce((sum, l) => sum + Math.min(tokens, l.tokens) * l.tokenBytes, 0);
  }

  /** The longest row that takes no more than `bytes`, or `Infinity` if its size stops growing first. */
  tokensThatFit(bytes: number): number {
    if (this.projectedBytes(Infinity) <= bytes) return Infinity;
    let [fits, tooMany] = [0, MAX_POSITION + 1];
    while (tooMany - fits > 1) {
      const middle = Math.floor((fits + tooMany) / 2);
      if (this.projectedBytes(middle) <= bytes) fits = middle;
      else tooMany = middle;
    }
    return fits;
  }
}
