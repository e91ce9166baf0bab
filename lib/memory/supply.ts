import { Page, type PageShape } from './page';
import type { Pool } from './pool';
import type { Block } from './slab';
import type { Transaction } from './transaction';

/** Where the rows of one layer get their pages: its spares first, if it has a quota, then the pool. */
export class PageSupply {
  /** Whether pages that its rows free become spares. `settle` gives up those not needed. */
  keepsSpares = false;
  /** Taken from the end. */
  private spares: Block[] = [];

  constructor(
    readonly pool: Pool,
    readonly shape: PageShape,
  ) {}

  get spareCount(): number {
    return this.spares.length;
  }

  /** `count` new pages, of which at most `allowance` are spares. They have addresses at the commit. */
  take(count: number, allowance: number, tx: Transaction): Page[] {
    const fromSpares = Math.min(count, allowance, this.spares.length);
    const fresh = this.allocate(count - fromSpares, tx);
    const spares = this.takeSpares(fromSpares).reverse();
    tx.onAbort(() => this.addSpares(spares));
    return spares.concat(fresh).map((block) => new Page(block, this.shape));
  }

  /** Drops one reference. */
  drop(page: Page): void {
    if (!page.release()) return;
    if (!this.keepsSpares) return this.pool.freePage(page.block, this.shape.bytes);
    this.spares.push(page.block);
    this.pool.spareBytes += this.shape.bytes;
  }

  planSpares(count: number, tx: Transaction): void {
    const blocks = this.allocate(count, tx);
    tx.onCommit(() => this.addSpares(blocks));
  }

  /** Brings the spares to `count`, or as near as the pool allows without evicting anything. */
  settle(count: number): void {
    const excess = this.spares.length - count;
    if (excess > 0) for (const block of this.takeSpares(excess)) this.pool.free(block);
    if (excess < 0) this.addSpares(this.pool.allocateSome('pages', this.shape.bytes, -excess));
  }

  private allocate(count: number, tx: Transaction): Block[] {
    if (count <= 0) return [];
    const blocks = this.pool.allocate('pages', this.shape.bytes, count, tx);
    tx.onAbort(() => blocks.forEach((block) => this.pool.free(block)));
    return blocks;
  }

  private takeSpares(count: number): Block[] {
    this.pool.spareBytes -= count * this.shape.bytes;
    return this.spares.splice(this.spares.length - count);
  }

  /** Reversed, so that they are used in the order given, which is the order of their addresses. */
  private addSpares(blocks: Block[]): void {
    for (const block of blocks.toReversed()) this.spares.push(block);
    this.pool.spareBytes += blocks.length * this.shape.bytes;
  }
}
