// MLX keeps each head's tokens together, and codes apart from scales; a page keeps whole tokens.

import { bytesOf, type Plane } from '../../device/dtype';
import { type Parcel, parcelsOf } from '../../sequence/transfer';
import type { TensorEntry } from '../safetensors';
import type { Run } from './rows';

const BATCH_BYTES = 2 ** 20;

/** One head's share of some tokens in one tensor. */
export interface Strip {
  /** In the file. */
  readonly offset: number;
  readonly bytes: number;
  /** Where a token's share lies in the token; undefined if it is all of it. */
  readonly pieces: Pieces | undefined;
}

/** Pieces of a token, all of one even size. */
interface Pieces {
  readonly bytes: number;
  readonly offsets: readonly number[];
}

/** Tokens of one row and plane, and where they lie in the file. */
export interface FileParcel extends Parcel {
  readonly strips: readonly Strip[];
}

/** The parcels of `runs`, in one row of one plane of a layer. */
export function* fileParcelsOf(
  at: { layer: number; row: number; plane: number },
  plane: Plane,
  tensors: readonly TensorEntry[],
  runs: readonly Run[],
): Generator<FileParcel> {
  if (runs.length === 0) return;
  const { heads, tokenBytes } = plane;
  const shares = sharesOf(plane, tensors);
  for (const { start, end, slot } of runs) {
    for (const batch of parcelsOf([{ ...at, tokenBytes, start, end }], BATCH_BYTES)) {
      const [range] = batch.ranges;
      const strips = shares.map(({ tensor, head, bytes, pieces }) => {
        const headStart = (tensor.bytes / tensor.shape[0] / heads) * (at.row * heads + head);
        const offset = tensor.offset + headStart + (slot + range.start - start) * bytes;
        return { offset, bytes: (range.end - range.start) * bytes, pieces };
      });
      yield { ...batch, strips };
    }
  }
}

interface Share extends Pick<Strip, 'bytes' | 'pieces'> {
  readonly tensor: TensorEntry;
  readonly head: number;
}

/** What each head of each tensor has of one token. */
function sharesOf(plane: Plane, tensors: readonly TensorEntry[]): Share[] {
  const { heads, dim, groupSize, tokenBytes } = plane;
  if (heads === 1 && tensors.length === 1) {
    return [{ tensor: tensors[0], head: 0, bytes: tokenBytes, pieces: undefined }];
  }
  const scaleBytes = bytesOf(plane.scaleDtype);
  const groups = tensors.length > 1 ? dim / groupSize : 0;
  const valueBytes = tokenBytes / heads - 2 * groups * scaleBytes;
  const piecesOf = (part: number, head: number): Pieces => {
    if (part === 0) return { bytes: valueBytes, offsets: [head * valueBytes] };
    // After all codes come the groups, each a scale (part 1) and a bias (part 2).
    const offsetOf = (group: number): number =>
      heads * valueBytes + (2 * (head * groups + group) + part - 1) * scaleBytes;
    return { bytes: scaleBytes, offsets: Array.from({ length: groups }, (_, i) => offsetOf(i)) };
  };
  return tensors.flatMap((tensor, part) =>
    Array.from({ length: heads }, (_, head) => {
      const pieces = piecesOf(part, head);
      return { tensor, head, bytes: pieces.bytes * pieces.offsets.length, pieces };
    }),
  );
}

/** Puts a strip's bytes in their places in whole tokens, unless it is those itself. */
export function weave(
  bytes: Uint8Array,
  { pieces }: Strip,
  { ranges: [{ start, end, tokenBytes }] }: FileParcel,
  tokens: Uint8Array,
): void {
  if (!pieces) return;
  for (const [inStrip, inTokens] of columnsOf(pieces, bytes, tokens, tokenBytes)) {
    copyColumn(inStrip, inTokens, pieces.bytes, end - start);
  }
}

/** A strip's bytes, out of whole tokens. */
export function unweave(
  tokens: Uint8Array,
  { bytes, pieces }: Strip,
  { ranges: [{ start, end, tokenBytes }] }: FileParcel,
): Uint8Array {
  if (!pieces) return tokens;
  const strip = new Uint8Array(bytes);
  for (const [inStrip, inTokens] of columnsOf(pieces, strip, tokens, tokenBytes)) {
    copyColumn(inTokens, inStrip, pieces.bytes, end - start);
  }
  return strip;
}

/** One piece of every token: the first begins `bytes`, and the others follow `stride` bytes apart. */
interface Column {
  readonly bytes: Uint8Array;
  readonly stride: number;
}

/** For each piece, its column in a strip and in whole tokens. */
function columnsOf(
  { bytes, offsets }: Pieces,
  strip: Uint8Array,
  tokens: Uint8Array,
  tokenBytes: number,
): [Column, Column][] {
  return offsets.map((offset, piece) => [
    { bytes: strip.subarray(piece * bytes), stride: bytes * offsets.length },
    { bytes: tokens.subarray(offset), stride: tokenBytes },
  ]);
}

/** A call for each piece would cost more than its copy, so these are loops over integers. */
function copyColumn(source: Column, target: Column, bytes: number, count: number): void {
  const isAligned = (column: Column) =>
    column.bytes.byteOffset % 8 === 0 && column.stride % 8 === 0;
  const copy = bytes % 32 === 0 && isAligned(source) && isAligned(target) ? copyWide : copyNarrow;
  copy(source, target, bytes, count);
}

function copyWide(source: Column, target: Column, bytes: number, count: number): void {
  const [from, to] = [source, target].map(
    ({ bytes: { buffer, byteOffset, length } }) =>
      new BigInt64Array(buffer, byteOffset, length >> 3),
  );
  const [fromStride, toStride, words] = [source.stride >> 3, target.stride >> 3, bytes >> 3];
  for (let token = 0; token < count; token++) {
    let read = token * fromStride;
    for (let at = token * toStride, end = at + words; at < end; at += 4, read += 4) {
      to[at] = from[read];
      to[at + 1] = from[read + 1];
      to[at + 2] = from[read + 2];
      to[at + 3] = from[read + 3];
    }
  }
}

function copyNarrow(source: Column, target: Column, bytes: number, count: number): void {
  const [from, to] = [source, target].map(
    ({ bytes: { buffer, byteOffset, length } }) => new Uint16Array(buffer, byteOffset, length >> 1),
  );
  const [fromStride, toStride, words] = [source.stride >> 1, target.stride >> 1, bytes >> 1];
  for (let token = 0; token < count; token++) {
    let read = token * fromStride;
    for (let at = token * toStride, end = at + words; at < end;) to[at++] = from[read++];
  }
}
