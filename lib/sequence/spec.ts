import type { Plane } from '../device/dtype';
import type { Range } from '../memory/page';
import type { Piece, Row } from './row';

/** What a kind of cache stores, and for how long. */
export interface LayerSpec {
  readonly signature: string;
  readonly planes: readonly Plane[];
  /** `Infinity` for full attention. */
  readonly window: number;
  readonly sinks: number;
  readonly slack: number;
  /** `Infinity` for no bound. */
  readonly maxTokens: number;
  readonly contiguous: boolean;
  /**
   * A recurrent layer is a window of one token with no slack: the state after p tokens is stored as
   * the token at p - 1, in a page of its own. Most positions are never written.
   */
  readonly recurrent: boolean;
}

export const FULL_ATTENTION = {
  window: Infinity,
  sinks: 0,
  slack: 0,
  maxTokens: Infinity,
  contiguous: false,
  recurrent: false,
} as const;

export const isWindowed = (spec: LayerSpec): boolean => spec.window !== Infinity;

export function tokenBytes({ planes }: Pick<LayerSpec, 'planes'>): number {
  return planes.reduce((sum, plane) => sum + plane.tokenBytes, 0);
}

/**
 * Equal for layers that can exchange rows: slack, bound and placement may differ. Stores hash this
 * text into their keys, so changing it, or how a `Plane` prints, needs a new store version.
 */
export function geometryOf(spec: LayerSpec): string {
  const window = isWindowed(spec) ? [`window ${spec.window}`, `sinks ${spec.sinks}`] : [];
  return `${spec.signature}(${[...spec.planes, ...(spec.recurrent ? [] : window)].join(', ')})`;
}

/** The sinks and the positions from `first` on, within `[start, end)`. The ranges never touch. */
export function sinksAnd(spec: LayerSpec, first: number, end: number, start = 0): Range[] {
  const ranges =
    first <= spec.sinks
      ? [{ start, end }]
      : [
          { start, end: Math.min(spec.sinks, end) },
          { start: Math.max(first, start), end },
        ];
  return ranges.filter((range) => range.start < range.end);
}

export function piecesOf(row: Row, ranges: readonly Range[]): Piece[] {
  return ranges.map(({ start, end }) => ({ row, start, end }));
}

/** The oldest position that a row of `length` tokens has to hold. */
export function oldestAt(spec: LayerSpec, length: number): number {
  return Math.max(0, length - spec.window - spec.slack);
}

/** Whether `row` has all that the token at `position` would see, so that it can go on from there. */
export function canResume(spec: LayerSpec, row: Row, position: number): boolean {
  if (position < 0 || position > row.length) return false;
  if (position <= spec.sinks || position === row.length) return true;
  if (Math.max(position - spec.window, spec.sinks) < row.oldest) return false;
  return !spec.recurrent || row.extentsIn(position - 1, position).length > 0;
}

/** A row's oldest position once it is cut back to `length`. Only an empty window lowers it. */
export function oldestAfterRewind(spec: LayerSpec, row: Row, length: number): number {
  return length <= spec.sinks ? 0 : row.oldest;
}
