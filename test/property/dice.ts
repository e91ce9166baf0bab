import { seeded } from '../support/values';

/** Seeded choices. */
export function makeDice(seed) {
  const next = seeded(seed);
  const int = (min, max) => min + Math.floor(next() * (max - min + 1));
  return { next, int, chance: (p) => next() < p, pick: (items) => items[int(0, items.length - 1)] };
}

/** The settings of a property test. METAL_KV_RUNS multiplies its runs, and then varies its seed. */
export function propertyRuns(runs) {
  const factor = Number(process.env.METAL_KV_RUNS ?? 1);
  return { seed: 20260 + factor, numRuns: runs * factor };
}
