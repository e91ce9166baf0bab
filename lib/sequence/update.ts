// Moves a recurrent layer on.

import type { Dense } from '../device/packet';
import type { Range } from '../memory/page';
import { isTentative } from './activity';
import type { Layer } from './layer';
import { advance, type Placement, placementsOf, planPages, transact, write } from './placement';

/** Every row's states after the first `columns` columns of an update; in a step, of its own. */
export interface States {
  readonly columns: number;
  readonly tensors: readonly Dense[];
}

/** `all` ascend, and the last of them ends the update. The others are kept where they are of use. */
export function update(layer: Layer, all: readonly States[]): void {
  const last = all[all.length - 1];
  const { schedule, activity } = layer;
  const inStep = activity.kind === 'step';
  transact([layer], (tx) => {
    const placements = placementsOf(layer, layer.planRows(last.tensors[0].rows, tx), last.columns);
    const writes = all.map((): Placement[] => []);
    const captures: number[] = [];
    for (const placement of placements) {
      const { start, index } = placement;
      // A step captures when it is committed, and has the page for its last state already.
      const due = (!inStep && schedule?.due(start, placement.end)) || [];
      const padding = inStep ? 0 : placement.column;
      const ranges: Range[] = [];
      all.forEach((states, i) => {
        const end = states === last ? placement.end : start + states.columns - padding;
        const wanted = isTentative(activity) || due.includes(end);
        if (states !== last && (!wanted || end <= start || end >= placement.end)) return;
        if (states !== last || !inStep) ranges.push({ start: end - 1, end });
        writes[i].push({ ...placement, source: index, column: 0, start: end - 1, end });
        if (due.includes(end)) captures.push(end);
      });
      if (ranges.length > 0) planPages(layer, placement, ranges, tx);
    }
    all.forEach(({ tensors }, i) => tx.onCommit(() => write(layer, tensors, writes[i])));
    for (const offset of captures) schedule?.planCapture(placements[0].row, offset, tx);
    tx.onCommit(() => advance(layer, placements, last.columns));
  });
}
