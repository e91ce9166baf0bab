// Immutable ranges of layers: what snapshots, the prefix tree and files are made of.

import type { Context, Resource } from '../device/context';
import type { Page } from '../memory/page';
import { PagedRow } from './paged-row';
import type { Piece, Row } from './row';
import type { PageSupply } from '../memory/supply';
import { Transaction } from '../memory/transaction';
import type { Layer } from './layer';
import {
  canResume,
  isWindowed,
  type LayerSpec,
  oldestAfterRewind,
  piecesOf,
  sinksAnd,
} from './spec';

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

  static bare(layer: Layer): LayerImage {
    return new LayerImage(layer.spec, layer.snapshotSupply);
  }

  /** `[start, end)` of each of `rows`, as they are when this step commits. `end` may be `Infinity`. */
  static plan(
    layer: Layer,
    rows: readonly Row[],
    start: number,
    end: number,
    tx: Transaction,
  ): LayerImage {
    const image = LayerImage.bare(layer);
    for (const row of rows) image.planRow(row, start, end === Infinity ? row.length : end, tx);
    return image;
  }

  /** Adds a row of `pieces`. */
  planPieces(pieces: readonly Piece[], length: number, oldest: number, tx: Transaction): PagedRow {
    const row = new PagedRow(this.supply, this.spec.sinks);
    row.moveTo(length, oldest);
    row.planAssign(pieces, tx);
    this.rows.push(row);
    return row;
  }

  /** `[start, end)` of its one row. Bare if that needs a window that it does not have. */
  slice(start: number, end: number): LayerImage {
    const image = this.empty();
    if (this.canResume(end)) Transaction.run((tx) => image.planRow(this.rows[0], start, end, tx));
    return image;
  }

  /** Whether a cache can go on from `position`, given all the ranges before this one. */
  canResume(position: number): boolean {
    return this.rows.length > 0 && canResume(this.spec, this.rows[0], position);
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
    const { spec } = this;
    const oldest = end <= spec.sinks ? 0 : Math.max(end - spec.window, row.floor);
    const ranges = sinksAnd(spec, oldest, end, isWindowed(spec) ? 0 : start);
    this.planPieces(piecesOf(row, ranges), end, oldest, tx);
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
      if (isWindowed(layer.spec)) return layer.slice(last.start, last.end);
      const joined = layer.empty();
      Transaction.run((tx) => joined.planPieces(chainPieces(chain, i, last.end), last.end, 0, tx));
      return joined;
    });
  }

  release(): void {
    for (const layer of this.layers) layer.release();
  }
}

function chainPieces(chain: readonly Image[], layer: number, target: number): Piece[] {
  return chain.map(({ start, end, layers }) => ({
    row: layers[layer].rows[0],
    start,
    end: Math.min(end, target),
  }));
}

interface Contents {
  pieces: Piece[];
  oldest: number;
}

/** What `row` holds once the window at `target` is the image's, or null if that is not there. */
function windowAt(
  image: Image,
  index: number,
  row: Row | undefined,
  target: number,
): Contents | null {
  const part = image.layers[index];
  const { spec } = part;
  const saved = part.rows.at(0);
  if (!saved) return null;
  if (part.canResume(target)) {
    const oldest = oldestAfterRewind(spec, saved, target);
    return { pieces: piecesOf(saved, sinksAnd(spec, oldest, target)), oldest };
  }
  // The window reaches back past what was saved, into positions that the row keeps.
  const oldest = Math.max(target - spec.window, spec.sinks);
  if (spec.recurrent || saved.oldest > image.start) return null;
  if (!row || row.length < image.start || row.oldest > oldest) return null;
  const pieces = [
    { row: saved, start: 0, end: spec.sinks },
    { row, start: oldest, end: saved.oldest },
    { row: saved, start: saved.oldest, end: target },
  ];
  return { pieces: pieces.filter(({ start, end }) => start < end), oldest };
}

function contentsAt(
  layer: Layer,
  chain: readonly Image[],
  index: number,
  target: number,
): Contents | null {
  const row = layer.rows.at(0);
  if (isWindowed(layer.spec)) return windowAt(chain[chain.length - 1], index, row, target);
  const { start } = chain[0];
  if (start > (row?.length ?? 0)) return null;
  const kept = row && start > 0 ? [{ row, start: 0, end: start }] : [];
  return { pieces: [...kept, ...chainPieces(chain, index, target)], oldest: 0 };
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
      row.planAssign(contents[index].pieces, tx);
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
      const rows = saved.map((row, i) => layer.planCopy(row, tx, layer.rows.at(i)));
      tx.onCommit(() => layer.replaceRows(rows));
    });
  });
}
