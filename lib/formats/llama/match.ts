// Decides which cell of the parent each cell of the child is compared with. No parent cell is
// matched twice, which is what lets a decoder bound a state's size by those of its two inputs.

import type { Stream } from './cache-reader';
import { Runs } from './runs';
import type { State } from './state';

export interface StreamMatch {
  child: Stream;
  parent: Stream;
  /** For child cells, the parent cell at the same position. */
  runs: Runs;
}

/** Matches in the child's order, or `null` if the parent repeats a position. */
export function matchStreams(child: State, parent: State): StreamMatch[] | null {
  const matches: StreamMatch[] = [];
  for (const [index, cache] of parent.caches.entries()) {
    const cellsByPosition = new Map<Stream, Runs>();
    for (const stream of cache.streams) {
      if (!stream) continue;
      const cells = stream.positions.inverse();
      if (!cells) return null;
      cellsByPosition.set(stream, cells);
    }
    for (const pair of pairStreams(child.caches.at(index)?.streams ?? [], cache.streams)) {
      const runs = matchCells(pair.child, pair.parent, cellsByPosition.get(pair.parent)!);
      matches.push({ ...pair, runs });
    }
  }
  return matches;
}

/** A stream pairs with the one of its own index, or else with a spare: a sequence can change slot. */
function pairStreams(
  children: (Stream | null)[],
  parents: (Stream | null)[],
): { child: Stream; parent: Stream }[] {
  const spares = parents.filter((stream, index) => stream && !children[index]);
  return children.flatMap((child, index) => {
    const parent = child && (parents[index] ?? spares.shift());
    return parent ? [{ child, parent }] : [];
  });
}

function matchCells({ positions }: Stream, parent: Stream, parentCellsByPosition: Runs): Runs {
  const runs = new Runs();
  for (let run = 0; run < positions.length; run++) {
    const found = parentCellsByPosition.slice(positions.value(run), positions.valueEnd(run));
    for (let i = 0; i < found.length; i++) {
      runs.add(positions.cell(run) + found.cell(i), found.value(i), found.count(i));
    }
  }
  if (runs.inverse()) return runs;

  // The child repeats a position, as an image does. The first cell there gets the parent's.
  const uses = new Uint32Array(parent.cells);
  return runs.filter((_, parentCell) => uses[parentCell]++ === 0);
}
