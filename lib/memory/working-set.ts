// Gives memory back when the rest of the process has taken a GPU past its working set, where all
// work would fail. Moving blocks is work too, so only slabs that eviction empties can go.

import type { Evict } from './make-room';
import type { Slab } from './slab';
import type { Slabs } from './slabs';

/** The backend's headroom leaves this much of the working set free, for what Metal itself takes. */
const RESERVE_BYTES = 2 * 2 ** 20;

/** By the last `measureCeiling`. */
function excessOf(slabs: Slabs): number {
  return slabs.reservedBytes - slabs.ceilingBytes - RESERVE_BYTES;
}

/** Releasing a busy slab would wait for work that cannot run. */
function releasable(slabs: Slabs): Slab[] {
  return slabs.inHeaps.filter((slab) => slab.leastBytes === 0 && !slabs.isBusy(slab));
}

export function isPastWorkingSet(slabs: Slabs): boolean {
  return excessOf(slabs) > 0;
}

export function canGiveBack(slabs: Slabs): boolean {
  return releasable(slabs).reduce((sum, slab) => sum + slab.bytes, 0) >= excessOf(slabs);
}

/** False only if reclaimers hold on to what they call evictable, given `canGiveBack`. */
export function giveBack(slabs: Slabs, evict: Evict): boolean {
  while (isPastWorkingSet(slabs)) {
    const idle = releasable(slabs).find((slab) => slab.isIdle);
    if (idle) slabs.release(idle);
    else if (!evict(excessOf(slabs))) return false;
  }
  return true;
}
