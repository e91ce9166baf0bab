// Gives claims their addresses once they are known to fit, in the cheapest way that works.

import { compact, shrink, shrinkableBytes } from './compaction';
import type { Claim } from './demand';
import { findSpots } from './room';
import type { Slabs } from './slabs';

/** Evicts until blocks of at least `bytes` have left their slabs. False if none has. */
export type Evict = (bytes: number) => boolean;

/** Of what the claims need: how much more is evicted, so that compaction has room to work in. */
const SPARE_SHARE = 1 / 32;

/**
 * Places all the blocks of claims for which `findSpots` has an answer. It gives false only if
 * reclaimers hold on to what they call evictable.
 */
export function place(slabs: Slabs, claims: Claim[], evict: Evict): boolean {
  claims.sort((a, b) => slabs.sizeOf(b) - slabs.sizeOf(a));
  const needed = slabs.bytesNeeded(claims);
  const freeBytes = (): number => slabs.capacityBytes - slabs.totals.takenBytes;
  const hasEvicted = evict(needed - freeBytes());

  // As many bytes are free as are needed, but they may be of no use where they lie.
  const freeAtFirst = freeBytes();
  if (claims.every((claim) => placeDirectly(slabs, claim))) return true;
  // With no byte to spare, compaction would do nearly all of its work and then have to undo it.
  if (hasEvicted) evict(needed * SPARE_SHARE);
  while (!placeByMoving(slabs, claims)) {
    withdraw(slabs, claims);
    const extra = freeBytes() - freeAtFirst;
    const obtainable = slabs.unreservedBytes + shrinkableBytes(slabs) - slabs.packingBytes;
    // Shrinking is slow, but better than losing many more prefixes than the claims are worth.
    if (extra > slabs.slabBytes && needed <= obtainable) return placeInNewSlabs(slabs, claims);
    if (!evict(Math.max(needed * SPARE_SHARE, extra / 2))) {
      return placeInSpots(slabs, claims) && placeInNewSlabs(slabs, claims);
    }
  }
  return true;
}

/** Takes the addresses of the claims' blocks away again. */
export function withdraw(slabs: Slabs, claims: readonly Claim[]): void {
  for (const claim of claims) claim.withdraw((block) => slabs.remove(block));
}

/** In gaps and under the limit if it can, and else by compaction. */
function placeByMoving(slabs: Slabs, claims: readonly Claim[]): boolean {
  const unmet = claims.filter((claim) => !placeDirectly(slabs, claim));
  if (unmet.length === 0) return true;
  const sharing = unmet.filter((claim) => slabs.shares(claim));
  const alone = unmet.filter((claim) => !slabs.shares(claim));
  const blocks = sharing.flatMap((claim) => claim.unplaced());
  if (compact(slabs, blocks, bufferBytesFor(slabs, alone))) {
    for (const claim of sharing) claim.markPlaced();
  } else if (sharing.length === 0 || !compact(slabs, [], bufferBytesFor(slabs, unmet))) {
    return false;
  }
  return placeInNewSlabs(slabs, claims);
}

function placeDirectly(slabs: Slabs, claim: Claim): boolean {
  if (slabs.fillGaps(claim) || slabs.grow(claim)) return true;
  if (slabs.fillGaps(claim, claim.kind === 'pages' ? 'tensors' : 'pages')) return true;
  slabs.unreserve(slabs.bytesNeeded([claim.rest]));
  return slabs.grow(claim);
}

/** Fills the gaps that `findSpots` counts on, which are real once all is evicted. */
function placeInSpots(slabs: Slabs, claims: readonly Claim[]): boolean {
  const spots = slabs.totals.evictableBytes === 0 && findSpots(slabs, claims);
  if (!spots) return false;
  for (const { previous, size, count } of spots) {
    let last = previous;
    // Earlier spots may have taken the beginning of this gap.
    while (last.gap === 0) last = last.next;
    for (let left = count; left > 0; left--) {
      const claim = claims.find(
        (c) => c.missing > 0 && slabs.shares(c) && slabs.sizeOf(c) === size,
      );
      last.slab.insert((claim as Claim).next(), last);
      last = last.next;
    }
  }
  return true;
}

function placeInNewSlabs(slabs: Slabs, claims: readonly Claim[]): true {
  const bytes = bufferBytesFor(slabs, claims);
  if (bytes > 0) shrink(slabs, bytes);
  slabs.pack(claims);
  return true;
}

/** What has to be unreserved for the rest of the claims to be packed into new slabs. */
function bufferBytesFor(slabs: Slabs, claims: readonly Claim[]): number {
  const bytes = slabs.bytesNeeded(claims.map((claim) => claim.rest));
  return bytes > 0 ? bytes + slabs.packingBytes : 0;
}
