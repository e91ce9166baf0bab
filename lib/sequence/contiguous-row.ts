import { copyTokens, type Extent, Page, type PageShape, type Range } from '../memory/page';
import type { Pool } from '../memory/pool';
import type { Transaction } from '../memory/transaction';
import { type RowRange, Row } from './row';

/**
 * A row of one page with a buffer to itself, which is never shared and never moves. Positions past
 * the sinks go round the other slots; without a window the token bound keeps them from wrapping.
 */
export class ContiguousRow extends Row {
  readonly sharesPages = false;
  page: Page | null = null;

  /** `shape` is asked for at the first write, by when the token bound has to be known. */
  constructor(
    private readonly pool: Pool,
    private readonly shape: () => PageShape,
    private readonly sinks: number,
  ) {
    super();
  }

  extentsIn(from: number, to: number): Extent[] {
    const { page, sinks } = this;
    const extents: Extent[] = [];
    for (let start = from, end; page && start < to; start = end) {
      const { slots } = page.shape;
      const slot = start < sinks ? start : sinks + ((start - sinks) % (slots - sinks));
      end = Math.min(to, start + slots - slot);
      extents.push({ page, slot, start, end });
    }
    return extents;
  }

  planAppend(_ranges: readonly Range[], _floor: number, _allowance: number, tx: Transaction): void {
    this.planPage(tx);
  }

  planOverwrite(): void {}

  planShift(
    _start: number,
    targets: readonly Range[],
    _by: number,
    fill: (extents: readonly Extent[]) => void,
    tx: Transaction,
  ): void {
    tx.onCommit(() => fill(targets.flatMap(({ start, end }) => this.extentsIn(start, end))));
  }

  protected planContents(ranges: readonly RowRange[], tx: Transaction): void {
    if (ranges.length > 0) this.planPage(tx);
    for (const { row, start, end } of ranges) {
      if (row === this) continue;
      tx.onCommit(() =>
        copyTokens(this.pool, row.extentsIn(start, end), this.extentsIn(start, end)),
      );
    }
  }

  planPage(tx: Transaction, shape?: PageShape): void {
    if (this.page) return;
    shape ??= this.shape();
    const [block] = this.pool.allocate('own', shape.bytes, 1, tx);
    const page = new Page(block, shape);
    tx.onAbort(() => this.pool.free(block));
    tx.onCommit(() => (this.page = page));
  }

  protected trim(): void {}

  release(): void {
    if (this.page) this.pool.free(this.page.block);
    this.page = null;
  }
}
