// What has to hold in every layer of a cache before any of them moves.

import type { Layer } from '../sequence/layer';
import { canRollBack, startOf } from '../sequence/savepoint';
import * as check from '../util/check';
import { MetalKVError } from '../util/errors';
import { perRow } from './arguments';

/** A number for every row, or one for each. */
type PerRow = number | number[];

/** For each layer, the position that each of its rows goes back to. Null if any row cannot. */
export function rewindTargets(layers: readonly Layer[], position: PerRow): number[][] | null {
  const targets = layers.map(({ rows }) => perRow('position', position, rows.length));
  const possible = layers.every(({ spec, rows }, layer) =>
    rows.length > 0
      ? rows.every((row, i) => spec.retention.canResume(row, targets[layer][i]))
      : [position].flat().every((at) => at === 0),
  );
  return possible ? targets : null;
}

/**
 * A padded prefill or a round can be rewound only to where it began. If `position` is that place,
 * this says whether every layer can still go back there. For any other it is undefined.
 */
export function canUndoTo(layers: readonly Layer[], position: PerRow): boolean | undefined {
  const isStart = ({ activity, rows }: Layer): boolean => {
    if (activity.kind !== 'prefill' && activity.kind !== 'round') return false;
    if (!activity.hadRows && [position].flat().every((at) => at === 0)) return true;
    const positions = perRow('position', position, rows.length);
    return rows.every((row, i) => startOf(row) === positions[i]);
  };
  if (!layers.every(isStart)) return undefined;
  return layers.every((layer) => layer.rows.every((row) => canRollBack(layer, row)));
}

/** For each layer, the length of each row if it keeps `keep` of the tokens of its round. */
export function rollbackTargets(layers: readonly Layer[], keep: PerRow): number[][] {
  return layers.map(({ rows, spec }) => {
    if (rows.length === 0) for (const count of [keep].flat()) check.index('keep', count, 1);
    return perRow('keep', keep, rows.length).map((count, i) => {
      const row = rows[i];
      const drafted = row.length - startOf(row);
      const position = startOf(row) + check.index('keep', count, drafted + 1);
      if (spec.retention.canResume(row, position)) return position;
      throw new MetalKVError(
        'ERR_STATE',
        `Cannot keep ${count} tokens: a recurrent layer has no state at position ${position}. ` +
          'End an update() there, or pass it intermediates',
      );
    });
  });
}
