// What an engine demands of a state before it loads it: all that does not depend on the tokens.

import type { Rotation } from './cache-reader';

/** One cell's keys or values in one layer. */
export interface RowFormat {
  /** The ggml type. */
  readonly type: number;
  readonly rowBytes: number;
}

export interface CacheLayout {
  /** How many streams the engine has. A sequence lies in one of them. */
  readonly streams: number;
  readonly transposedValues: boolean;
  /** `null` before version 4, which does not say. */
  readonly rotation: Rotation | null;
  readonly keys: readonly RowFormat[];
  /** Empty for a cache without V. */
  readonly values: readonly RowFormat[];
}

/** Plain data: engines whose layouts have the same JSON load each other's states. */
export interface StateLayout {
  /** `null` for a state that was taken from memory. */
  readonly version: number | null;
  readonly cellExtBytes: number;
  /** Full layers come first, and sliding layers in a cache of their own. */
  readonly caches: readonly CacheLayout[];
}

export const SIDES = ['keys', 'values'] as const;

export type Side = (typeof SIDES)[number];

/** The rows of positions `[start, end)`, in one layer of one cache. Layers count within a cache. */
export interface Rows {
  readonly cache: number;
  readonly side: Side;
  readonly layer: number;
  readonly start: number;
  readonly end: number;
}

/** The size of a value in a transposed V, which is never quantized: f32, or else f16 or bf16. */
export function elementBytesOf({ type }: Pick<RowFormat, 'type'>): number {
  return type === 0 ? 4 : 2;
}
