// Turns llama.cpp's rows into the tokens of a plane of ours, and back. Ours have Hugging Face's
// order of values. llama.cpp's may be interleaved, then rotated, and then quantized.

import { bytesOf, isQuantized, type Plane } from '../../device/dtype';
import { viewOf } from './bytes';
import { fromBf16, fromF16 } from './floats';
import { bytesOfValues, FLOATS, type GgmlType } from './ggml';

/** The values of one step, which stay in the processor's cache from one pass to the next. */
const STEP_VALUES = 2 ** 14;

/** How llama.cpp stores one layer's keys or values. */
export interface Encoding {
  readonly type: GgmlType;
  /** The size of the Hadamard matrix, or 0. */
  readonly rotation: number;
  /** Whether value `i` of a head of size `D` lies at `2i`, and value `i + D/2` at `2i + 1`. */
  readonly interleaved: boolean;
}

/** Whether rows and tokens are the same bytes. */
export function needsNoTranslation(encoding: Encoding, plane: Plane): boolean {
  return encoding.type.name === plane.dtype && encoding.rotation === 0 && !encoding.interleaved;
}

export function rowBytesOf({ type }: Encoding, { heads, dim }: Plane): number {
  return bytesOfValues(type, heads * dim);
}

/** `plane` is not quantized. */
export function rowsToTokens(
  encoding: Encoding,
  plane: Plane,
  rows: Uint8Array,
  tokens: Uint8Array,
): void {
  const { type, rotation, interleaved } = encoding;
  for (const step of stepsOf(encoding, plane, rows, tokens)) {
    type.decode(step.rows, step.values);
    rotate(step.values, rotation);
    if (interleaved) reorder(step.values, plane.dim, 2);
    FLOATS[plane.dtype as keyof typeof FLOATS].encode(step.values, step.tokens);
  }
}

export function tokensToRows(
  encoding: Encoding,
  plane: Plane,
  rows: Uint8Array,
  tokens: Uint8Array,
): void {
  const { type, rotation, interleaved } = encoding;
  for (const step of stepsOf(encoding, plane, rows, tokens)) {
    if (isQuantized(plane.dtype)) dequantize(plane, step.tokens, step.values);
    else FLOATS[plane.dtype].decode(step.tokens, step.values);
    if (interleaved) reorder(step.values, plane.dim, plane.dim / 2);
    rotate(step.values, rotation);
    type.encode(step.values, step.rows);
  }
}

/** The same few tokens in both forms, and room for their values. */
function* stepsOf(
  encoding: Encoding,
  plane: Plane,
  rows: Uint8Array,
  tokens: Uint8Array,
): Generator<{ rows: Uint8Array; tokens: Uint8Array; values: Float32Array }> {
  const width = plane.heads * plane.dim;
  const rowBytes = rowBytesOf(encoding, plane);
  const count = rows.length / rowBytes;
  const step = Math.ceil(STEP_VALUES / width);
  const values = new Float32Array(step * width);
  for (let start = 0; start < count; start += step) {
    const end = Math.min(start + step, count);
    yield {
      rows: rows.subarray(start * rowBytes, end * rowBytes),
      tokens: tokens.subarray(start * plane.tokenBytes, end * plane.tokenBytes),
      values: values.subarray(0, (end - start) * width),
    };
  }
}

/** Takes each head as a matrix of that many columns, and transposes it. */
function reorder(values: Float32Array, dim: number, columns: number): void {
  const rows = dim / columns;
  const sources = new Int32Array(dim).map((_, i) => (i % rows) * columns + Math.floor(i / rows));
  const before = values.slice();
  for (let head = 0; head < values.length; head += dim) {
    for (let i = 0; i < dim; i++) values[head + i] = before[head + sources[i]];
  }
}

/** Multiplies each `size` values by the orthonormal Hadamard matrix, which is its own inverse. */
function rotate(values: Float32Array, size: number): void {
  if (size === 0) return;
  for (let half = 1; half < size; half *= 2) {
    for (let first = 0; first < values.length; first += 2 * half) {
      for (let i = first; i < first + half; i++) {
        const low = values[i];
        values[i] = low + values[i + half];
        values[i + half] = low - values[i + half];
      }
    }
  }
  const scale = 1 / Math.sqrt(size);
  for (let i = 0; i < values.length; i++) values[i] *= scale;
}

/** Reads tokens of q8 or q4, as `Plane` describes them. */
function dequantize(plane: Plane, tokens: Uint8Array, values: Float32Array): void {
  const { dtype, groupSize, scaleDtype, tokenBytes } = plane;
  const width = plane.heads * plane.dim;
  const view = viewOf(tokens);
  const widen = scaleDtype === 'f16' ? fromF16 : fromBf16;
  const floatAt = (at: number): number =>
    scaleDtype === 'f32' ? view.getFloat32(at, true) : widen(view.getUint16(at, true));
  const scaleBytes = bytesOf(scaleDtype);
  for (let token = 0, filled = 0; token < tokens.length; token += tokenBytes) {
    let groupAt = token + (dtype === 'q8' ? width : width / 2);
    for (let first = 0; first < width; first += groupSize, groupAt += 2 * scaleBytes) {
      const [scale, bias] = [floatAt(groupAt), floatAt(groupAt + scaleBytes)];
      for (let i = first; i < first + groupSize; i++) {
        const code =
          dtype === 'q8' ? tokens[token + i] : (tokens[token + (i >> 1)] >> (4 * (i & 1))) & 15;
        values[filled++] = code * scale + bias;
      }
    }
  }
}
