import { Transaction } from '../memory/transaction';
import { Image } from '../sequence/image';
import type { Retention } from '../sequence/retention';
import type { Stack } from '../sequence/stack';
import type { Prompt } from './prompt';

/**
 * How the state of a model's prompts is kept, up to some length. Each layer is kept either in ranges,
 * which prompts share and can go on from anywhere, or in a checkpoint at the prompt's end.
 *
 * Until a window wraps it holds every token, and is kept in ranges as full attention is. So a model
 * has a scheme for each size of its windows, and a last one for prompts that have wrapped them all.
 * Each scheme has its own trees, and its own names in a store.
 *
 * Exact copies are always kept in checkpoints, but a prompt can go on without them.
 */
export class Scheme {
  /** An image with no rows, whose layers say how each is kept. */
  readonly bare: Image;
  readonly needsCheckpoints: boolean;
  readonly hasExactCopies: boolean;

  constructor(
    { context, geometry, layers }: Stack,
    /** The most tokens that its prompts have. */
    readonly reach: number,
  ) {
    const parts = layers.map((layer) =>
      reachOf(layer.spec.retention) >= reach ? layer.bareImage().inRanges() : layer.bareImage(),
    );
    this.bare = new Image(context, geometry, 0, 0, parts);
    this.needsCheckpoints = parts.some(({ spec }) => spec.retention.needsCheckpoints);
    this.hasExactCopies = parts.some(({ spec }) => spec.retention.kind === 'exact');
  }

  /** Equal for prompts that can share state. */
  keyOf({ salt }: Prompt): string {
    const key = `${this.reach} ${this.bare.geometry}`;
    // A geometry has no NUL in it, so no two pairs give one key.
    return salt === undefined ? key : `${key}\0${salt}`;
  }

  /** The pages that a cache needs in order to go on from `length`, in bytes. */
  bytesAt(length: number): number {
    return this.bare.layers.reduce((sum, layer) => sum + layer.bytesAt(length), 0);
  }

  /** `length`, or as much of it as needs at most `bytes`. */
  longestWithin(bytes: number, length: number): number {
    if (bytes <= 0) return 0;
    if (this.bytesAt(length) <= bytes) return length;
    let [fits, tooLong] = [0, length];
    while (tooLong - fits > 1) {
      const middle = Math.floor((fits + tooLong) / 2);
      if (this.bytesAt(middle) <= bytes) fits = middle;
      else tooLong = middle;
    }
    return fits;
  }

  /** Whether a row of `stack` still has all that this scheme keeps of its first `end` tokens. */
  canCapture({ layers }: Stack, row: number, end: number): boolean {
    const has = ({ spec: { retention }, rows }: (typeof layers)[number], i: number): boolean =>
      this.bare.layers[i].isCheckpoint
        ? retention.canResume(rows[row], end)
        : rows[row].oldest <= retention.sinks;
    return end <= this.reach && layers.every(has);
  }

  /** A row's ranges `[start, end)`, and its checkpoint at `end`. A contiguous row is copied. */
  capture({ layers }: Stack, row: number, start: number, end: number): Image {
    return Transaction.run((tx) =>
      this.bare.derive(start, end, (layer, i) =>
        layer.empty().planRows([layers[i].rows[row]], start, end, tx),
      ),
    );
  }
}

/** Up to this length, a row is kept in ranges. */
function reachOf({ kind, sinks, window }: Retention): number {
  return kind === 'state' || kind === 'exact' ? 0 : sinks + window;
}

const known = new WeakMap<Stack, Scheme[]>();

/** A cache's schemes, from the shortest reach to the one that has no end. */
export function schemesOf(stack: Stack): readonly Scheme[] {
  let schemes = known.get(stack);
  if (!schemes) {
    const reaches = new Set([...stack.layers.map(({ spec }) => reachOf(spec.retention)), Infinity]);
    reaches.delete(0);
    schemes = [...reaches].sort((a, b) => a - b).map((reach) => new Scheme(stack, reach));
    known.set(stack, schemes);
  }
  return schemes;
}
