// Immutable ranges of layers: what snapshots, the prefix tree and files are made of.

import type { Context, Resource } from '../device/context';
import type { Page } from '../memory/page';
import type { PageSupply } from '../memory/supply';
import { Transaction } from '../memory/transaction';
import { roundDown } from '../util/numbers';
import { joinCopies } from './exact-copies';
import { PagedRow, pagesFor } from './paged-row';
import { ExactRetention, FullRetention } from './retention';
import { rangesOf, type Row, type RowRange } from './row';
import type { LayerSpec } from './spec';

/**
 * One layer's share of an image. With full attention its rows have the image's range. With a window
 * they have the sinks and the window at the image's end; or there are none, and the range is bare.
 */
export class LayerImage {
  readonly rows: PagedRow[] = [];

  constructor(
    readonly spec: LayerSpec,
    private readonly supply: PageSupply,
  ) {}

  /** Whether it holds a window or a state, and not a range. */
  get isCheckpoint(): boolean {
    return this.spec.retention.forgets;
  }

  /** Adds `[start, end)` of each of `rows`, as they are at the commit. `end` may be `Infinity`. */
  planRows(rows: readonly Row[], start: number, end: number, tx: Transaction): this {
    for (const row of rows) this.planRow(row, start, end === Infinity ? row.length : end, tx);
    return this;
  }

  /** Adds all that each of `rows` holds, with the slack of its window. */
  planHeld(rows: readonly Row[], tx: Transaction): this {
    for (const row of rows) {
      const held = this.spec.retention.sinksAnd(row.oldest, row.length);
      this.planRanges(rangesOf(row, held), row.length, row.oldest, tx);
    }
    return this;
  }

  /** Adds a row that is made of `ranges`. */
  planRanges(ranges: readonly RowRange[], length: number, oldest: number, tx: Transaction): void {
    const row = new PagedRow(this.supply, this.spec.retention.sinks);
    row.moveTo(length, oldest);
    row.planAssign(ranges, tx);
    this.rows.push(row);
  }

  /** A new image with one empty row, for an upload to fill. */
  beginUpload(): LayerImage {
    return this.made([], 0);
  }

  /** Keeps of what was uploaded only what is needed to go on from `end`. */
  endUpload(end: number): this {
    this.rows.at(0)?.moveTo(end, this.spec.retention.oldestNeededAt(end));
    return this;
  }

  /** What its one row has in `[start, end)`, to be read. */
  excerpt(start: number, end: number): LayerImage {
    return this.made([{ row: this.rows[0], start, end }], end);
  }

  /** A new image of the ranges that layer `index` of a chain has in `[start, end)`. */
  joined(chain: readonly Image[], index: number, start: number, end: number): LayerImage {
    return this.made(chainRanges(chain, index, start, end), end);
  }

  /** `[start, end)` of its one row. Bare if that needs a window that it does not have. */
  slice(start: number, end: number): LayerImage {
    const image = this.empty();
    if (this.canResume(end)) Transaction.run((tx) => image.planRow(this.rows[0], start, end, tx));
    return image;
  }

  /** Its checkpoint at `end`, for an image that begins with `earlier`, and at `start` goes on with this. */
  following(earlier: LayerImage, start: number, end: number): LayerImage {
    const { retention } = this.spec;
    if (!(retention instanceof ExactRetention)) return this.slice(start, end);
    const copies = joinCopies(retention, earlier.rows.at(0), this.rows.at(0), { start, end });
    return this.made(copies.ranges, end, copies.oldest);
  }

  /** Whether a cache can go on from `position`, given all the ranges before this one. */
  canResume(position: number): boolean {
    return this.rows.length > 0 && this.spec.retention.canResume(this.rows[0], position);
  }

  /** The pages that a row needs in order to go on from `length`, in bytes. */
  bytesAt(length: number): number {
    const { slots, bytes } = this.supply.shape;
    return pagesFor(this.spec.retention.neededAt(length), slots) * bytes;
  }

  /**
   * Its row ends at `position` or before, and that of `source` goes on from there. Where the page
   * that `source` has at `position` holds this row's last tokens too, the row moves to that page.
   * `onMove` is told of each extent, while it has a reference to both.
   */
  moveTail(source: LayerImage, position: number, onMove: (from: Page, to: Page) => void): void {
    const pageStart = roundDown(position, this.supply.shape.slots);
    const next = source.rows
      .at(0)
      ?.extentsIn(pageStart, position + 1)
      .at(-1);
    const extents = this.rows.at(0)?.extents;
    if (!next || !extents) return;
    for (let i = extents.length - 1; i >= 0 && extents[i].start >= next.start; i--) {
      const { page, slot, start, end } = extents[i];
      if (page === next.page || end > next.end) continue;
      extents[i] = { page: next.page, slot, start, end };
      next.page.retain();
      onMove(page, next.page);
      this.supply.drop(page);
    }
  }

  /** An empty image that keeps ranges, as suits a window that has not wrapped. */
  inRanges(): LayerImage {
    return new LayerImage({ ...this.spec, retention: new FullRetention() }, this.supply);
  }

  empty(): LayerImage {
    return new LayerImage(this.spec, this.supply);
  }

  release(): void {
    for (const row of this.rows.splice(0)) row.release();
  }

  private made(ranges: readonly RowRange[], length: number, oldest = 0): LayerImage {
    const image = this.empty();
    Transaction.run((tx) => image.planRanges(ranges, length, oldest, tx));
    return image;
  }

  private planRow(row: Row, start: number, end: number, tx: Transaction): void {
    const { retention } = this.spec;
    const forgets = this.isCheckpoint && end > retention.sinks;
    const floor = Math.min(row.floor, end);
    const oldest = forgets ? Math.max(retention.oldestNeededAt(end), floor) : 0;
    const kept = retention.sinksAnd(oldest, end, this.isCheckpoint ? 0 : start);
    this.planRanges(rangesOf(row, kept), end, oldest, tx);
  }
}

/** Positions `[start, end)` of every layer of a cache. A batch is only ever taken whole. */
export class Image implements Resource {
  constructor(
    readonly context: Context,
    /** That of the cache it came from. */
    readonly geometry: string,
    readonly start: number,
    readonly end: number,
    readonly layers: LayerImage[],
  ) {}

  get batchSize(): number {
    return this.layers.reduce((most, { rows }) => Math.max(most, rows.length), 1);
  }

  /** Of every page that it holds, whole. */
  get byteLength(): number {
    return [...new Set(this.pages())].reduce((sum, page) => sum + page.shape.bytes, 0);
  }

  /** Its pages, each as often as an extent lies on it. */
  pages(): Page[] {
    const pages: Page[] = [];
    for (const { rows } of this.layers) {
      for (const { extents } of rows) for (const { page } of extents) pages.push(page);
    }
    return pages;
  }

  /** `[start, end)`, with each layer's share made by `part`. It leaves this image as it is. */
  derive(
    start: number,
    end: number,
    part: (layer: LayerImage, index: number) => LayerImage,
  ): Image {
    return new Image(this.context, this.geometry, start, end, this.layers.map(part));
  }

  /** Hands its layers over to two images: one of its ranges, and one of its checkpoint. */
  separate(): [Image, Image] {
    const { start, end } = this;
    return [
      this.derive(start, end, (layer) => (layer.isCheckpoint ? layer.empty() : layer)),
      this.derive(end, end, (layer) => (layer.isCheckpoint ? layer : layer.empty())),
    ];
  }

  /** Its parts before and after `at`. Windows and states go to the second. It stays as it is. */
  split(at: number): [Image, Image] {
    const { start, end } = this;
    return [
      this.derive(start, at, (layer) =>
        layer.spec.retention.needsCheckpoints ? layer.empty() : layer.slice(start, at),
      ),
      this.derive(at, end, (layer) => layer.slice(at, end)),
    ];
  }

  /** Two adjacent images as one, with the windows of the second. They stay as they are. */
  static concat(first: Image, second: Image): Image {
    return second.derive(first.start, second.end, (layer, i) =>
      layer.isCheckpoint
        ? layer.following(first.layers[i], second.start, second.end)
        : layer.joined([first, second], i, first.start, second.end),
    );
  }

  /** The ranges that a chain has in `[start, end)`, with no checkpoint. */
  static rangesOf(chain: readonly Image[], start: number, end: number): Image {
    return chain[0].derive(start, end, (layer, i) =>
      layer.isCheckpoint ? layer.empty() : layer.joined(chain, i, start, end),
    );
  }

  release(): void {
    for (const layer of this.layers) layer.release();
  }
}

/**
 * What one layer of a chain has in `[from, to)`. A chain is a list of one-row images with no gap,
 * each of which counts up to the start of the next.
 */
export function chainRanges(
  chain: readonly Image[],
  layer: number,
  from: number,
  to: number,
): RowRange[] {
  const ranges: RowRange[] = [];
  chain.forEach((image, i) => {
    const start = Math.max(image.start, from);
    const end = Math.min(chain.at(i + 1)?.start ?? image.end, to);
    if (start < end) ranges.push({ row: image.layers[layer].rows[0], start, end });
  });
  return ranges;
}
