import type { Plane } from '../device/dtype';
import type { Retention } from './retention';

/** What a kind of cache stores, and for how long. */
export interface LayerSpec {
  readonly signature: string;
  readonly planes: readonly Plane[];
  /** Whether the tensors that a fetch gives have an axis of heads. */
  readonly hasHeads?: boolean;
  /** Planes that others of its kind have and it lacks, which a fetch gives as `null`. */
  readonly absent?: readonly string[];
  /** The plane whose values RoPE has turned, if the model uses RoPE. */
  readonly ropePlane?: number;
  readonly retention: Retention;
  /** `Infinity` for no bound. */
  readonly maxTokens: number;
  /** Whether each row has a buffer to itself, in place of pages. */
  readonly contiguous: boolean;
}

export function tokenBytes({ planes }: LayerSpec): number {
  return planes.reduce((sum, plane) => sum + plane.tokenBytes, 0);
}

/**
 * Equal for layers that can exchange rows: slack, bound and placement may differ. Stores hash this
 * text into their keys, so changing it, or how a `Plane` prints, needs a new store version.
 */
export function geometryOf({ signature, planes, retention }: LayerSpec): string {
  return `${signature}(${[...planes, ...retention.geometry].join(', ')})`;
}
