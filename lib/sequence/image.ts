// Immutable ranges of layers: what snapshots, the prefix tree and files are made of.

import type { Context, Resource } from '../device/context';
import type { Page } from '../memory/page';
import type { PageSupply } from '../memory/supply';
import { Transaction } from '../memory/transaction';
import { PagedRow } from './paged-row';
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
    return this.spec.retention.needsCheckpoints;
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

  /** Starts over with one empty row, for an upload to fill. */
  beginUpload(): void {
    this.release();
    Transaction.run((tx) => this.planRanges([], 0, 0, tx));
  }

  /** Keeps of what was uploaded only what is needed to go on from `end`. */
  endUpload(end: number): void {
    this.rows[0].moveTo(end, this.spec.retention.oldestNeededAt(end));
  }

  /** `[start, end)` of its one row. Bare if that needs a window that it does not have. */
  slice(start: number, end: number): LayerImage {
    const image = this.empty();
    if (this.canResume(end)) Transaction.run((tx) => image.planRow(this.rows[0], start, end, tx));
    return image;
  }

  /** Whether a cache can go on from `position`, given all the ranges before this one. */
  canResume(position: number): boolean {
    return this.rows.length > 0 && this.spec.retention.canResume(this.rows[0], position);
  }

  /** Its pages, each as often as an extent lies on it. */
  pages(): Page[] {
    return this.rows.flatMap((row) => row.extents.map((extent) => extent.page));
  }

  empty(): LayerImage {
    return new LayerImage(this.spec, this.supply);
  }

  release(): void {
    for (const row of this.rows.splice(0)) row.release();
  }

  private planRow(row: Row, start: number, end: number, tx: Transaction): void {
    const { retention } = this.spec;
    const oldest = end <= retention.sinks ? 0 : Math.max(retention.oldestNeededAt(end), row.floor);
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
    const pages = new Set(this.layers.flatMap((layer) => layer.pages()));
    return [...pages].reduce((sum, page) => sum + page.shape.bytes, 0);
  }

  /** `[start, end)`, with each layer's share made by `part`. It leaves this image as it is. */
  derive(
    start: number,
    end: number,
    part: (layer: LayerImage, index: number) => LayerImage,
  ): Image {
    return new Image(this.context, this.geometry, start, end, this.layers.map(part));
  }

  /** Adjacent one-row images as one, with the windows of the last. It leaves them as they are. */
  static concat(chain: readonly Image[]): Image {
    const last = chain[chain.length - 1];
    return last.derive(chain[0].start, last.end, (layer, i) => {
      if (layer.isCheckpoint) return layer.slice(last.start, last.end);
      const joined = layer.empty();
      Transaction.run((tx) => joined.planRanges(chainRanges(chain, i, last.end), last.end, 0, tx));
      return joined;
    });
  }

  release(): void {
    for (const layer of this.layers) layer.release();
  }
}

/** What one layer has in each of adjacent one-row images, up to `target`. */
export function chainRanges(chain: readonly Image[], layer: number, target: number): RowRange[] {
  return chain.map(({ start, end, layers }) => ({
    row: layers[layer].rows[0],
    start,
    end: Math.min(end, target),
  }));
}
