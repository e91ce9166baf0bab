import type { Range } from '../memory/page';
import type { ExactRetention } from './retention';
import type { Contents, Row } from './row';

/**
 * The exact copies of a row that takes the positions `taken` from `later`, and those before from
 * `earlier`. A copy comes from the same row as its original. Copies before a gap are dropped.
 */
export function joinCopies(
  retention: ExactRetention,
  earlier: Row | undefined,
  later: Row | undefined,
  taken: Range,
): Contents {
  const { end } = taken;
  if (!later || later.oldest >= end) return { ranges: [], oldest: end };
  // A window is always taken whole.
  const seam = retention.original.forgets ? 0 : taken.start;
  const start = Math.max(later.oldest, seam);
  const ranges = [{ row: later, start, end }];
  const oldest = Math.max(earlier?.oldest ?? start, retention.oldestAt(end));
  if (!earlier || start > seam || oldest >= seam) return { ranges, oldest: start };
  return { ranges: [{ row: earlier, start: oldest, end: seam }, ...ranges], oldest };
}
