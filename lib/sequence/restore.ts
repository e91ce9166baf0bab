// Puts images back into layers.

import { Transaction } from '../memory/transaction';
import { joinCopies } from './exact-copies';
import { chainRanges, type Image } from './image';
import type { Layer } from './layer';
import { ExactRetention } from './retention';
import { type Contents, rangesOf, type Row } from './row';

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
    return joinCopies(retention, row, last.layers[index].rows.at(0), { start, end: target });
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
      const rows = saved.map((row, i) => layer.planCopy(row, tx, layer.rows.at(i), i));
      tx.onCommit(() => layer.replaceRows(rows));
    });
  });
}
