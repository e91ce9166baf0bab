// How much memory a step or a load would take, and how much a row holds. Nothing here changes anything.

import type { Page, Range } from '../memory/page';
import type { Demand } from '../memory/pool';
import type { Layer } from './layer';
import { PagedRow, pagesFor } from './paged-row';
import type { Fill, Row } from './row';

/** What a step takes. */
export interface Need {
  /** What the pool has to find. */
  readonly demands: Demand[];
  /** That, and the pages that `initialize` has promised already. */
  readonly bytes: number;
}

function demandFor({ spec, pageShape }: Layer, count: number): Demand {
  return { kind: spec.contiguous ? 'own' : 'pages', bytes: pageShape.bytes, count };
}

/** What new rows take, if each holds the positions of its fill. */
export function demandsOfFills(layer: Layer, fills: readonly Fill[]): Demand[] {
  const { retention, contiguous } = layer.spec;
  const held = fills.map(({ oldest, length }) => retention.sinksAnd(oldest, length));
  const filled = held.filter((ranges) => ranges.length > 0);
  if (filled.length === 0) return [];
  if (contiguous) return [demandFor(layer, filled.length)];
  const { slots } = layer.pageShape;
  return [demandFor(layer, pagesFor(filled.flat(), slots))];
}

/** The positions of `row` that a step of `count` tokens has to make writable. */
export function rangeFor({ spec }: Layer, { length }: Row, count: number): Range {
  return spec.retention.storedOf({ start: length, end: length + count });
}

/** It counts what `Row.planAppend` takes, and has to agree with it. */
export function needOf(layers: readonly Layer[], lengths: readonly number[]): Need {
  const demands: Demand[] = [];
  let bytes = 0;
  for (const layer of layers) {
    let spares = layer.spareCount;
    let [pages, promised] = [0, 0];
    lengths.forEach((count, index) => {
      if (count === 0) return;
      const row = layer.rows[index] ?? layer.newRow();
      if (row instanceof PagedRow) {
        const added = row.pagesToAdd(rangeFor(layer, row, count));
        const fromSpares = Math.min(added, layer.allowance(index, row), spares);
        pages += added + (row.sharedTail() ? 1 : 0);
        promised += fromSpares;
        spares -= fromSpares;
      } else if (row.extentsIn(0, 1).length === 0) {
        pages++;
      }
    });
    if (pages === 0) continue;
    bytes += pages * layer.pageShape.bytes;
    if (pages > promised) demands.push(demandFor(layer, pages - promised));
  }
  return { demands, bytes };
}

/** The bytes of the pages that nobody needs but the row at `index`. Prefix caches may hold them too. */
export function exclusiveBytes(layers: readonly Layer[], index: number): number {
  let bytes = 0;
  for (const { rows } of layers) {
    const row = rows[index];
    const holds = new Map<Page, number>();
    for (const { page } of row.extentsIn(0, row.sharesPages ? Infinity : 1)) {
      holds.set(page, (holds.get(page) ?? 0) + 1);
    }
    for (const [page, count] of holds) {
      if (page.refs - page.softRefs === count) bytes += page.shape.bytes;
    }
  }
  return bytes;
}
