// Puts images back into layers.

import type { Range } from '../memory/page';
import { Transaction } from '../memory/transaction';
import { chainRanges, type Image } from './image';
import type { Layer } from './layer';
import { ExactRetention, type Retention } from './retention';
import { rangesOf, type Row, type RowRange } from './row';

interface Contents {
  ranges: RowRange[];
  oldest: number;
}

/** What `row` holds once the window at `target` is the image's, or null if that is not there. */
function windowAt(
  image: Image,
  index: number,
  row: Row | undefined,
  target: number,
): Contents | null {
  const part = image.layers[index];
  const { retention } = part.spec;
  const saved = part.rows.at(0);
  if (!saved) return null;
  if (part.canResume(target)) {
    const oldest = retention.oldestAfterRewind(saved, target);
    return { ranges: rangesOf(saved, retention.sinksAnd(oldest, target)), oldest };
  }
  // The window reaches back past what was saved, into positions that the row keeps.
  const oldest = retention.firstSeenBy(target - 1);
  if (retention.kind === 'state' || saved.oldest > image.start) return null;
  if (!row || row.length < image.start || row.oldest > oldest) return null;
  const ranges = [
    { row: saved, start: 0, end: retention.sinks },
    { row, start: oldest, end: saved.oldest },
    { row: saved, start: saved.oldest, end: target },
  ];
  return { ranges: ranges.filter(({ start, end }) => start < end), oldest };
}

/** The exact copies that lead up to `target` with no gap: the row's before `kept`, then the saved. */
function copiesAt(
  saved: Row | undefined,
  row: Row | undefined,
  { start: kept, end: target }: Range,
  retention: Retention,
): Contents {
  if (!saved || saved.oldest >= target) return { ranges: [], oldest: target };
  const start = Math.max(saved.oldest, kept);
  const ranges = [{ row: saved, start, end: target }];
  const oldest = Math.max(row?.oldest ?? start, retention.oldestAt(target));
  if (!row || start > kept || oldest >= kept) return { ranges, oldest: start };
  return { ranges: [{ row, start: oldest, end: kept }, ...ranges], oldest };
}

function contentsAt(
  layer: Layer,
  chain: readonly Image[],
  index: number,
  target: number,
): Contents | null {
  const row = layer.rows.at(0);
  const last = chain[chain.length - 1];
  const { start } = chain[0];
  const { retention } = layer.spec;
  if (retention instanceof ExactRetention) {
    // Copies come from where their originals do, and a window comes whole from the image.
    const taken = { start: retention.original.forgets ? 0 : start, end: target };
    return copiesAt(last.layers[index].rows.at(0), row, taken, retention);
  }
  if (last.layers[index].isCheckpoint) return windowAt(last, index, row, target);
  if (start > (row?.length ?? 0)) return null;
  const kept = row && start > 0 ? [{ row, start: 0, end: start }] : [];
  return { ranges: [...kept, ...chainRanges(chain, index, start, target)], oldest: 0 };
}

/**
 * Makes each layer one row that is filled to `target` from adjacent one-row images, the last of
 * which reaches it. False, with nothing changed, if a layer could not go on from there.
 */
export function restoreChain(
  layers: readonly Layer[],
  chain: readonly Image[],
  target: number,
): boolean {
  const contents = layers.map((layer, index) => contentsAt(layer, chain, index, target));
  if (!contents.every((entry) => entry !== null)) return false;
  Transaction.run((tx) => {
    layers.forEach((layer, index) => {
      layer.assertFits(target);
      const row = layer.rows.at(0) ?? layer.newRow();
      row.planAssign(contents[index].ranges, tx);
      tx.onCommit(() => {
        row.moveTo(target, contents[index].oldest);
        layer.replaceRows([row]);
      });
    });
  });
  return true;
}

/** Replaces each layer's rows by those of an image that starts at 0. */
export function restoreWhole(layers: readonly Layer[], image: Image): void {
  Transaction.run((tx) => {
    layers.forEach((layer, index) => {
      const saved = image.layers[index].rows;
      layer.assertCanHold(saved.length);
      const rows = saved.map((row, i) => layer.planCopy(row, tx, layer.rows.at(i)));
      tx.onCommit(() => layer.replaceRows(rows));
    });
  });
}
