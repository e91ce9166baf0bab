import type { Page } from './page';

/**
 * Counts one holder's references to pages, to know the bytes that it holds. A look-up in a large map
 * misses the processor's cache, so the first tally to count a page keeps that count in the page.
 */
export class Tally {
  /** Of the pages whose count is above 0. */
  bytes = 0;
  /** The counts of pages that had another tally's already. */
  private readonly others = new Map<Page, number>();

  count(page: Page, change: 1 | -1): void {
    const { others } = this;
    if (!page.tally && !others.has(page)) page.tally = this;
    const before = page.tally === this ? page.tallied : (others.get(page) ?? 0);
    const after = before + change;
    if (page.tally === this) {
      page.tallied = after;
      if (after === 0) page.tally = undefined;
    } else if (after > 0) {
      others.set(page, after);
    } else {
      others.delete(page);
    }
    if (before === 0 || after === 0) this.bytes += change * page.shape.bytes;
  }
}
