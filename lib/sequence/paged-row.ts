import { clip, copyTokens, type Extent, type Page, type Range, retainAll } from '../memory/page';
import type { PageSupply } from '../memory/supply';
import type { Transaction } from '../memory/transaction';
import { groupsOf } from '../util/io/pacing';
import { firstWhere, roundDown, roundUp } from '../util/numbers';
import { type RowRange, Row } from './row';

/**
 * A row of shared, copy-on-write pages. Position p always has slot p % slots, and an extent never
 * crosses a multiple of `slots`. Several extents may cover the positions of one page, which is why
 * rows and snapshots join anywhere without a copy.
 */
export class PagedRow extends Row {
  readonly sharesPages = true;
  /** In position order. Each holds one reference to its page. */
  extents: Extent[] = [];

  constructor(
    private readonly supply: PageSupply,
    private readonly sinks: number,
  ) {
    super();
  }

  private get slots(): number {
    return this.supply.shape.slots;
  }

  /** The positions before this one stay, whatever the floor: the sinks, or all of a savepoint's. */
  private get kept(): number {
    return this.savepoint?.isExact ? Math.max(this.sinks, this.savepoint.length) : this.sinks;
  }

  /** How many pages its positions need, however scattered its extents are. */
  get pageCount(): number {
    const { slots } = this;
    const behind = Math.max(0, Math.floor(this.floor / slots) - Math.ceil(this.kept / slots));
    return Math.min(this.extents.length, Math.ceil(this.length / slots) - behind);
  }

  extentsIn(start: number, end: number): Extent[] {
    const { extents } = this;
    if (start >= end) return [];
    const first = this.indexOf(start);
    // Decoding only ever asks for the last, and a restore for all.
    const toEnd = (extents.at(-1)?.start ?? 0) < end;
    const past = toEnd ? extents.length : firstWhere(extents, (extent) => extent.start >= end);
    const found = extents.slice(first, past);
    const last = found.length - 1;
    if (last < 0) return found;
    found[0] = clip(found[0], start, end);
    found[last] = clip(found[last], start, end);
    return found;
  }

  /** The positions of its last page, if that has room but is shared, so that an append copies it. */
  sharedTail(): Range | undefined {
    const { length: end, extents } = this;
    if (this.roomAt(end) === 0 || extents[extents.length - 1].page.refs === 1) return undefined;
    return { start: roundDown(end, this.slots), end };
  }

  /** How many pages `range`, which comes after all that it has, needs beyond its last one. */
  pagesToAdd({ start, end }: Range): number {
    const filled = start + this.roomAt(start);
    return filled < end ? pagesFor([{ start: filled, end }], this.slots) : 0;
  }

  planAppend(ranges: readonly Range[], floor: number, allowance: number, tx: Transaction): void {
    const { start, end } = ranges[0];
    const filled = Math.min(end, start + this.roomAt(start));
    if (filled > start) {
      this.planOverwrite(start - 1, tx);
      tx.onCommit(() => {
        const tail = this.extents.pop() as Extent;
        this.extents.push({ page: tail.page, slot: tail.slot, start: tail.start, end: filled });
      });
    }
    if (filled === end && ranges.length === 1) return;
    const rest = filled < end ? ranges.with(0, { start: filled, end }) : ranges.slice(1);
    this.planPages(rest, Math.min(floor, roundDown(start, this.slots)), allowance, tx);
  }

  planOverwrite(position: number, tx: Transaction): void {
    if (this.extents[this.indexOf(position)].page.refs === 1) return;
    const [page] = this.supply.take(1, 0, tx);
    tx.onCommit(() => {
      const pageStart = roundDown(position, this.slots);
      const old = this.extentsIn(pageStart, pageStart + this.slots);
      const { slot, start } = old[0];
      const own = { page, slot, start, end: old[old.length - 1].end };
      this.extents.splice(this.indexOf(pageStart), old.length, own);
      this.dropAll(old);
      copyTokens(this.supply.pool, old, [own]);
    });
  }

  planShift(
    start: number,
    targets: readonly Range[],
    by: number,
    fill: (extents: readonly Extent[]) => void,
    tx: Transaction,
  ): void {
    const reused = this.pagesToReuse(start, targets, by);
    const taken = this.supply.take(reused.filter((page) => !page).length, 0, tx).reverse();
    const pages = reused.map((page) => page ?? (taken.pop() as Page));
    const moved = this.layOut(targets, pages, []);
    tx.onCommit(() => fill(moved));
    tx.onCommit(() => {
      for (const page of reused) page?.retain();
      const [head] = share({ row: this, start: start - 1, end: start });
      const old = this.extents.splice(this.indexOf(head ? start - 1 : start));
      if (head) this.extents.push(clip(old[0], 0, start));
      this.extents = this.joined([this.extents, moved]);
      this.dropAll(old);
    });
  }

  protected planContents(ranges: readonly RowRange[], tx: Transaction): void {
    const parts = ranges.map((range) =>
      range.row.sharesPages ? () => share(range) : this.planCopy(range, tx),
    );
    tx.onCommit(() => {
      const old = this.extents;
      this.extents = this.joined(parts.map((part) => part()));
      this.dropAll(old);
    });
  }

  protected trim(): void {
    const { extents, length } = this;
    while (extents.length > 0 && extents[extents.length - 1].end > length) {
      const last = extents.pop() as Extent;
      if (last.start < length) extents.push(clip(last, 0, length));
      else this.supply.drop(last.page);
    }
    if (this.floor > this.kept) {
      const [first, count] = this.behind(this.floor);
      if (count > 0) this.dropAll(extents.splice(first, count));
    }
  }

  release(): void {
    this.dropAll(this.extents);
    this.extents = [];
  }

  /** The first extent that ends after `position`. */
  private indexOf(position: number): number {
    const { extents } = this;
    const last = extents.length - 1;
    // Decoding only ever asks for the last.
    if (last >= 0 && extents[last].start <= position && position < extents[last].end) return last;
    return firstWhere(extents, (extent) => extent.end > position);
  }

  /** The free slots in the last page, if the row's extents end at `position`. */
  private roomAt(position: number): number {
    const tail = this.extents.at(-1);
    return tail?.end === position ? this.slots - (tail.slot + tail.end - tail.start) : 0;
  }

  /** Lays `ranges` out on pages of their own: first those that fell behind `floor`, then new ones. */
  private planPages(
    ranges: readonly Range[],
    floor: number,
    allowance: number,
    tx: Transaction,
  ): void {
    const needed = pagesFor(ranges, this.slots);
    const reused = this.reusable(floor).slice(0, needed);
    const taken = this.supply.take(needed - reused.length, allowance, tx);
    tx.onCommit(() => {
      if (reused.length > 0) {
        const gone = new Set(reused);
        this.extents = this.extents.filter((extent) => !gone.has(extent));
      }
      // The intermediate states of a step come before its last state, which has its page already.
      const later = this.extents.splice(this.indexOf(ranges[0].start));
      this.layOut(ranges, reused.map((extent) => extent.page).concat(taken), this.extents);
      this.extents.push(...later);
    });
  }

  /** The first index and the number of the extents that lie between `kept` and `floor`. */
  private behind(floor: number): [number, number] {
    const { kept } = this;
    const first = firstWhere(this.extents, (extent) => extent.start >= kept);
    return [first, Math.max(0, this.indexOf(floor) - first)];
  }

  private reusable(floor: number): Extent[] {
    const [first, count] = this.behind(floor);
    return this.extents.slice(first, first + count).filter((extent) => extent.page.refs === 1);
  }

  /** For each page of a shift's targets, an unshared page whose own tokens have been read by then. */
  private pagesToReuse(start: number, targets: readonly Range[], by: number): (Page | undefined)[] {
    const { slots } = this;
    // A page with tokens that stay can only take the positions right after them.
    const unshared = this.extents
      .slice(this.indexOf(start))
      .filter((old) => old.page.refs === 1 && (old.start >= start || targets[0]?.start === start))
      .reverse();
    const pages: (Page | undefined)[] = [];
    for (const target of targets) {
      for (let at = roundDown(target.start, slots); at < target.end; at += slots) {
        const isFree = roundDown(unshared.at(-1)?.start ?? Infinity, slots) <= at + by;
        pages.push(isFree ? unshared.pop()?.page : undefined);
      }
    }
    return pages;
  }

  private layOut(ranges: readonly Range[], pages: Page[], extents: Extent[]): Extent[] {
    let next = 0;
    for (const range of ranges) {
      for (let start = range.start, end; start < range.end; start = end) {
        end = Math.min(range.end, roundUp(start + 1, this.slots));
        extents.push({ page: pages[next++], slot: start % this.slots, start, end });
      }
    }
    return extents;
  }

  private planCopy(range: RowRange, tx: Transaction): () => Extent[] {
    const extents = this.layOut(
      [range],
      this.supply.take(pagesFor([range], this.slots), 0, tx),
      [],
    );
    tx.onCommit(() => {
      copyTokens(this.supply.pool, range.row.extentsIn(range.start, range.end), extents);
    });
    return () => extents;
  }

  /** Takes over lists of extents, and heals each seam where a split left both sides on one page. */
  private joined(parts: Extent[][]): Extent[] {
    const lists = parts.filter((list) => list.length > 0);
    for (let i = 1; i < lists.length; i++) {
      const [last, next] = [lists[i - 1].at(-1) as Extent, lists[i][0]];
      if (last.page !== next.page || last.end !== next.start) continue;
      lists[i][0] = { page: last.page, slot: last.slot, start: last.start, end: next.end };
      lists[i - 1].pop();
      this.supply.drop(last.page);
    }
    // `concat` is several times as fast as `flat` or `push`, but a call takes only so many arguments.
    return groupsOf(lists, 4096).reduce<Extent[]>((all, group) => all.concat(...group), []);
  }

  private dropAll(extents: readonly Extent[]): void {
    for (const { page } of extents) this.supply.drop(page);
  }
}

/** How many pages `ranges` need, if no two of them share one. */
export function pagesFor(ranges: readonly Range[], slots: number): number {
  let pages = 0;
  for (const { start, end } of ranges) pages += Math.ceil(end / slots) - Math.floor(start / slots);
  return pages;
}

function share({ row, start, end }: RowRange): Extent[] {
  const extents = row.extentsIn(start, end);
  retainAll(extents);
  return extents;
}
