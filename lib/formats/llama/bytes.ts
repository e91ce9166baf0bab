import { MetalKVError } from '../../util/errors';

/** Up to this length, a loop is faster than a call into native code. */
const SHORT_BYTES = 48;

export interface ByteRange {
  offset: number;
  end: number;
}

export function allocate(length: number): Uint8Array<ArrayBuffer> {
  try {
    return new Uint8Array(length);
  } catch (cause) {
    throw new MetalKVError('ERR_OUT_OF_MEMORY', `Cannot allocate ${length} bytes`, { cause });
  }
}

export function viewOf(bytes: Uint8Array): DataView {
  return new DataView(bytes.buffer, bytes.byteOffset, bytes.length);
}

/** Little-endian 32-bit integers. */
export function encodeWords(words: ArrayLike<number>): Buffer {
  return Buffer.from(Int32Array.from(words).buffer);
}

export function copyBytes(
  source: Uint8Array,
  from: number,
  target: Uint8Array,
  to: number,
  length: number,
): void {
  if (length > SHORT_BYTES) target.set(source.subarray(from, from + length), to);
  else for (let i = 0; i < length; i++) target[to + i] = source[from + i];
}

export function equalBytes(
  a: Uint8Array,
  aAt: number,
  b: Uint8Array,
  bAt: number,
  length: number,
): boolean {
  if (length > SHORT_BYTES) {
    return Buffer.compare(a.subarray(aAt, aAt + length), b.subarray(bAt, bAt + length)) === 0;
  }
  for (let i = 0; i < length; i++) if (a[aAt + i] !== b[bAt + i]) return false;
  return true;
}
