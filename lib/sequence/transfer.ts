// Moves the stored bytes of tokens between pages and host memory, in parcels of bounded size.

import type { Context, Resource } from '../device/context';
import { rawBytes } from '../device/driver';
import { type ByteRange, byteRangeOf, type Range } from '../memory/page';
import { Transaction } from '../memory/transaction';
import { overlapped, pacer } from '../util/io/pacing';
import type { Row } from './row';
import type { LayerSpec } from './spec';

/** Positions of one plane of one row. */
export interface PlaneRange extends Range {
  readonly layer: number;
  readonly row: number;
  readonly plane: number;
  readonly tokenBytes: number;
}

/** Ranges whose bytes lie one after another on the host. */
export interface Parcel {
  readonly ranges: PlaneRange[];
  bytes: number;
}

/** The rows that ranges refer to, by layer. */
export type Layers = readonly { readonly rows: readonly Row[] }[];

export const bytesOfRange = (range: PlaneRange): number =>
  (range.end - range.start) * range.tokenBytes;

/** The ranges of `byRow`, which has a list for each row: plane by plane, then row by row. */
export function planeRangesOf(
  spec: LayerSpec,
  layer: number,
  byRow: readonly Range[][],
): PlaneRange[] {
  return spec.planes.flatMap(({ tokenBytes }, plane) =>
    byRow.flatMap((list, row) =>
      list.map(({ start, end }) => ({ layer, row, plane, tokenBytes, start, end })),
    ),
  );
}

/** Packs ranges in order. A token is never split, so one larger than `maxBytes` is a parcel. */
export function* parcelsOf(ranges: Iterable<PlaneRange>, maxBytes: number): Generator<Parcel> {
  let parcel: Parcel = { ranges: [], bytes: 0 };
  for (const range of ranges) {
    for (let start = range.start, end; start < range.end; start = end) {
      if (parcel.bytes > 0 && parcel.bytes + range.tokenBytes > maxBytes) {
        yield parcel;
        parcel = { ranges: [], bytes: 0 };
      }
      const room = Math.max(1, Math.floor((maxBytes - parcel.bytes) / range.tokenBytes));
      end = Math.min(range.end, start + room);
      parcel.ranges.push({ ...range, start, end });
      parcel.bytes += (end - start) * range.tokenBytes;
    }
  }
  if (parcel.bytes > 0) yield parcel;
}

function byteRangesOf(layers: Layers, ranges: readonly PlaneRange[]): ByteRange[] {
  return ranges.flatMap(({ layer, row, plane, start, end }) =>
    layers[layer].rows[row].extentsIn(start, end).map((extent) => byteRangeOf(extent, plane)),
  );
}

/** Fills `target` with the ranges' bytes. */
export async function download(
  { driver }: Context,
  layers: Layers,
  ranges: readonly PlaneRange[],
  target: Uint8Array,
): Promise<void> {
  driver.assertUsable();
  await driver.downloadAsync(rawBytes(byteRangesOf(layers, ranges), target));
}

/** The steps that each parcel of an upload goes through. */
export interface UploadSteps<B, Reason> {
  /**
   * Called in order, as `overlapped` calls its work. If it gives a reason in place of bytes, the
   * upload ends there, and gives that reason.
   */
  read: (parcel: B) => Promise<Uint8Array | Reason>;
  /** Takes the memory for a parcel whose bytes have arrived, and gives the rows that have it. */
  place: (parcel: B) => Layers;
  /** Called as each parcel is in place. */
  onLoaded: (parcel: B, bytes: Uint8Array) => void;
}

/** Fills rows that nobody else knows yet. */
export async function uploadTo<B extends Parcel, Reason extends string = never>(
  { driver }: Context,
  parcels: Iterable<B>,
  { read, place, onLoaded }: UploadSteps<B, Reason>,
): Promise<Reason | undefined> {
  const pause = pacer();
  // Parcels get their pages one after another, which also leaves the event loop a core.
  const prepare = async (parcel: B, before: typeof last): Promise<Placed | Reason> => {
    const bytes = await read(parcel);
    const earlier = await before;
    if (typeof earlier === 'string') return earlier;
    if (typeof bytes === 'string') return bytes;
    driver.assertUsable();
    const targets = byteRangesOf(place(parcel), parcel.ranges);
    await driver.prefault(targets);
    return { bytes, targets };
  };
  let last: Promise<Placed | Reason> | undefined;
  for await (const [parcel, placed] of overlapped(
    parcels,
    (next) => (last = prepare(next, last)),
  )) {
    if (typeof placed === 'string') return placed;
    driver.assertUsable();
    if (parcel.bytes > 0) await driver.uploadAsync(rawBytes(placed.targets, placed.bytes));
    onLoaded(parcel, placed.bytes);
    await pause();
  }
  return undefined;
}

/** `uploadTo`, with the same rows for all parcels. */
export function upload<B extends Parcel, Reason extends string = never>(
  context: Context,
  layers: Layers,
  parcels: Iterable<B>,
  read: UploadSteps<B, Reason>['read'],
  onLoaded: UploadSteps<B, Reason>['onLoaded'],
): Promise<Reason | undefined> {
  const place = ({ ranges }: B): Layers => addPositions(layers, ranges);
  return uploadTo(context, parcels, { read, place, onLoaded });
}

interface Placed {
  readonly bytes: Uint8Array;
  readonly targets: ByteRange[];
}

/**
 * Gives rows the pages for an upload of `ranges`. A range of the first plane adds its positions to
 * the row, so those have to come first, and in order.
 */
export function addPositions(layers: Layers, ranges: readonly PlaneRange[]): Layers {
  for (const range of ranges) {
    if (range.plane > 0) continue;
    Transaction.run((tx) => layers[range.layer].rows[range.row].planAppend([range], 0, 0, tx));
  }
  return layers;
}

/** Releases what was held across an await, unless its device has gone meanwhile. */
export function releaseAll(context: Context, resources: readonly Resource[]): void {
  if (!context.driver.closed) for (const resource of resources) resource.release();
}
