// Moves the stored bytes of tokens between pages and host memory, in batches of bounded size.

import type { Context, Resource } from '../device/context';
import { rawBytes } from '../device/driver';
import type { ByteRange } from '../device/packet';
import { overlapped, pacer } from '../util/io/pacing';
import type { Range } from '../memory/page';
import type { Row } from './row';
import { Transaction } from '../memory/transaction';
import type { LayerSpec } from './spec';

/** Positions of one plane of one row. */
export interface Span extends Range {
  readonly layer: number;
  readonly row: number;
  readonly plane: number;
  readonly tokenBytes: number;
}

/** Spans whose bytes lie one after another on the host. */
export interface Batch {
  readonly spans: Span[];
  bytes: number;
}

/** The rows that spans refer to, by layer. */
export type Layers = readonly { readonly rows: readonly Row[] }[];

export const bytesOfSpan = (span: Span): number => (span.end - span.start) * span.tokenBytes;

/** The spans of `ranges`, which has a list for each row: plane by plane, then row by row. */
export function spansOf(spec: LayerSpec, layer: number, ranges: readonly Range[][]): Span[] {
  return spec.planes.flatMap(({ tokenBytes }, plane) =>
    ranges.flatMap((list, row) =>
      list.map(({ start, end }) => ({ layer, row, plane, tokenBytes, start, end })),
    ),
  );
}

/** Packs spans in order. A token is never split, so one larger than `maxBytes` is a batch. */
export function* batchesOf(spans: Iterable<Span>, maxBytes: number): Generator<Batch> {
  let batch: Batch = { spans: [], bytes: 0 };
  for (const span of spans) {
    for (let start = span.start, end; start < span.end; start = end) {
      if (batch.bytes > 0 && batch.bytes + span.tokenBytes > maxBytes) {
        yield batch;
        batch = { spans: [], bytes: 0 };
      }
      const room = Math.max(1, Math.floor((maxBytes - batch.bytes) / span.tokenBytes));
      end = Math.min(span.end, start + room);
      batch.spans.push({ ...span, start, end });
      batch.bytes += (end - start) * span.tokenBytes;
    }
  }
  if (batch.bytes > 0) yield batch;
}

function rangesOf(layers: Layers, spans: readonly Span[]): ByteRange[] {
  return spans.flatMap(({ layer, row, plane, tokenBytes, start, end }) =>
    layers[layer].rows[row].extentsIn(start, end).map(({ page, slot, start, end }) => ({
      block: page.block,
      offset: page.shape.offsetOf(plane, slot),
      bytes: (end - start) * tokenBytes,
    })),
  );
}

/** Fills `target` with the spans' bytes. */
export async function download(
  { driver }: Context,
  layers: Layers,
  spans: readonly Span[],
  target: Uint8Array,
): Promise<void> {
  driver.assertUsable();
  await driver.downloadAsync(rawBytes(rangesOf(layers, spans), target));
}

/**
 * Fills rows that nobody else knows yet, and calls `onLoaded` as each batch is in place. `read` is
 * called in order, as `overlapped` calls its work. If it gives a reason in place of bytes,
 * the upload ends there, and gives that reason.
 *
 * Memory is taken as the bytes arrive: a span of the first plane adds its positions to the row, so
 * those have to come first, and in order.
 */
export async function upload<B extends Batch, Reason extends string = never>(
  { driver }: Context,
  layers: Layers,
  batches: Iterable<B>,
  read: (batch: B) => Promise<Uint8Array | Reason>,
  onLoaded: (batch: B, bytes: Uint8Array) => void,
): Promise<Reason | undefined> {
  const pause = pacer();
  // Batches get their pages one after another, which also leaves the event loop a core.
  const prepare = async (batch: B, before: typeof last): Promise<Uint8Array | Reason> => {
    const bytes = await read(batch);
    const reason = [await before, bytes].find((result) => typeof result === 'string');
    if (reason) return reason;
    driver.assertUsable();
    addPositions(layers, batch.spans);
    await driver.prefault(rangesOf(layers, batch.spans));
    return bytes;
  };
  let last: Promise<Uint8Array | Reason> | undefined;
  for await (const [batch, bytes] of overlapped(batches, (next) => (last = prepare(next, last)))) {
    if (typeof bytes === 'string') return bytes;
    driver.assertUsable();
    if (batch.bytes > 0) await driver.uploadAsync(rawBytes(rangesOf(layers, batch.spans), bytes));
    onLoaded(batch, bytes);
    await pause();
  }
  return undefined;
}

function addPositions(layers: Layers, spans: readonly Span[]): void {
  for (const span of spans) {
    if (span.plane > 0) continue;
    Transaction.run((tx) => layers[span.layer].rows[span.row].planAppend([span], 0, 0, tx));
  }
}

/** Releases what was held across an await, unless its device has gone meanwhile. */
export function releaseAll(context: Context, resources: readonly Resource[]): void {
  if (!context.driver.closed) for (const resource of resources) resource.release();
}
