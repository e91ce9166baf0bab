// The types in which llama.cpp can keep keys and values, as ggml-common.h lays them out.

import type { FloatType } from '../../device/dtype';
import { viewOf } from './bytes';
import { fromBf16, fromF16, toBf16, toF16 } from './floats';

export interface GgmlType {
  readonly id: number;
  readonly name: string;
  /** The values in a block: 1 for floats, and more if it is quantized. */
  readonly blockSize: number;
  readonly blockBytes: number;
  decode(bytes: Uint8Array, values: Float32Array): void;
  encode(values: Float32Array, bytes: Uint8Array): void;
}

const bytesIn = (values: Float32Array): Uint8Array =>
  new Uint8Array(values.buffer, values.byteOffset, values.byteLength);

export const FLOATS: Record<FloatType, GgmlType> = {
  f32: {
    ...{ id: 0, name: 'f32', blockSize: 1, blockBytes: 4 },
    decode: (bytes, values) => bytesIn(values).set(bytes),
    encode: (values, bytes) => bytes.set(bytesIn(values)),
  },
  f16: halves(1, 'f16', fromF16, toF16),
  bf16: halves(30, 'bf16', fromBf16, toBf16),
};

function halves(
  id: number,
  name: string,
  widen: (half: number) => number,
  narrow: (value: number) => number,
): GgmlType {
  let table: Float32Array | undefined;
  return {
    ...{ id, name, blockSize: 1, blockBytes: 2 },
    decode(bytes, values) {
      const widened = (table ??= new Float32Array(2 ** 16).map((_, half) => widen(half)));
      const view = viewOf(bytes);
      for (let i = 0; i < values.length; i++) values[i] = widened[view.getUint16(2 * i, true)];
    },
    encode(values, bytes) {
      const view = viewOf(bytes);
      for (let i = 0; i < values.length; i++) view.setUint16(2 * i, narrow(values[i]), true);
    },
  };
}

const BLOCK = 32;

/** A block is an f16 scale, an f16 minimum if it has one, and codes. */
interface Quantization {
  readonly bits: 4 | 5 | 8;
  readonly hasMinimum?: boolean;
  /** A value is `level(code) * scale + minimum`. */
  level(code: number): number;
  /** The code whose level is nearest. */
  nearest(level: number): number;
  /** The scale for values from `low` to `high`. */
  scale(low: number, high: number): number;
}

/** Levels that are evenly spaced, from `first` up. */
function even(bits: 4 | 5, first: number): Pick<Quantization, 'bits' | 'level' | 'nearest'> {
  return {
    bits,
    level: (code) => code + first,
    nearest: (level) => Math.min(2 ** bits - 1, Math.floor(level - first + 0.5)),
  };
}

/** The value that is furthest from 0 gets the lowest level, so the scale may be negative. */
const extremeAt = (lowest: number) => (low: number, high: number) =>
  (-low > high ? low : high) / lowest;

const UNEVEN_LEVELS = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

const TYPES = [
  ...Object.values(FLOATS),
  quantized(2, 'q4_0', { ...even(4, -8), scale: extremeAt(-8) }),
  quantized(3, 'q4_1', {
    ...even(4, 0),
    hasMinimum: true,
    scale: (low, high) => (high - low) / 15,
  }),
  quantized(6, 'q5_0', { ...even(5, -16), scale: extremeAt(-16) }),
  quantized(7, 'q5_1', {
    ...even(5, 0),
    hasMinimum: true,
    scale: (low, high) => (high - low) / 31,
  }),
  quantized(8, 'q8_0', {
    bits: 8,
    level: (code) => (code << 24) >> 24,
    nearest: Math.round,
    scale: (low, high) => Math.max(-low, high) / 127,
  }),
  quantized(20, 'iq4_nl', {
    bits: 4,
    level: (code) => UNEVEN_LEVELS[code],
    nearest: (level) =>
      UNEVEN_LEVELS.findIndex((own, i) => 2 * level <= own + (UNEVEN_LEVELS[i + 1] ?? Infinity)),
    scale: extremeAt(UNEVEN_LEVELS[0]),
  }),
];

export function ggmlType(id: number): GgmlType | undefined {
  return TYPES.find((type) => type.id === id);
}

export function typeName(id: number): string {
  return ggmlType(id)?.name ?? `type ${id}`;
}

export function bytesOfValues({ blockSize, blockBytes }: GgmlType, count: number): number {
  return (count / blockSize) * blockBytes;
}

function quantized(id: number, name: string, scheme: Quantization): GgmlType {
  const { bits, hasMinimum } = scheme;
  const codesAt = hasMinimum ? 4 : 2;
  const blockBytes = codesAt + (BLOCK * bits) / 8;
  const levels = new Float32Array(2 ** bits).map((_, code) => scheme.level(code));
  const codes = new Uint8Array(BLOCK);
  return {
    ...{ id, name, blockSize: BLOCK, blockBytes },
    decode(bytes, values) {
      const view = viewOf(bytes);
      for (let at = 0, first = 0; first < values.length; at += blockBytes, first += BLOCK) {
        const scale = fromF16(view.getUint16(at, true));
        const minimum = hasMinimum ? fromF16(view.getUint16(at + 2, true)) : 0;
        unpack(view, at + codesAt, bits, codes);
        for (let i = 0; i < BLOCK; i++) values[first + i] = levels[codes[i]] * scale + minimum;
      }
    },
    encode(values, bytes) {
      const view = viewOf(bytes);
      for (let at = 0, first = 0; first < values.length; at += blockBytes, first += BLOCK) {
        let [low, high] = [Infinity, -Infinity];
        for (let i = first; i < first + BLOCK; i++) {
          low = Math.min(low, values[i]);
          high = Math.max(high, values[i]);
        }
        const scale = scheme.scale(low, high);
        const minimum = hasMinimum ? low : 0;
        view.setUint16(at, toF16(scale), true);
        if (hasMinimum) view.setUint16(at + 2, toF16(minimum), true);
        for (let i = 0; i < BLOCK; i++) {
          codes[i] = scheme.nearest(scale === 0 ? 0 : (values[first + i] - minimum) / scale);
        }
        pack(codes, bits, view, at + codesAt);
      }
    },
  };
}

/**
 * Codes of 8 bits are bytes. Of shorter ones, byte i has the low 4 bits of codes i and i + 16.
 * Fifth bits come before those, as one 32-bit word.
 */
function unpack(view: DataView, at: number, bits: number, codes: Uint8Array): void {
  if (bits === 8) {
    for (let i = 0; i < BLOCK; i++) codes[i] = view.getUint8(at + i);
    return;
  }
  const [fifths, lowsAt] = bits === 5 ? [view.getInt32(at, true), at + 4] : [0, at];
  for (let i = 0; i < BLOCK; i++) {
    const low = (view.getUint8(lowsAt + (i & 15)) >> (i < 16 ? 0 : 4)) & 15;
    codes[i] = low | (((fifths >>> i) & 1) << 4);
  }
}

function pack(codes: Uint8Array, bits: number, view: DataView, at: number): void {
  if (bits === 8) {
    for (let i = 0; i < BLOCK; i++) view.setUint8(at + i, codes[i]);
    return;
  }
  const lowsAt = bits === 5 ? at + 4 : at;
  for (let i = 0; i < 16; i++) view.setUint8(lowsAt + i, (codes[i] & 15) | (codes[i + 16] << 4));
  if (bits === 4) return;
  const fifths = codes.reduce((word, code, i) => word | ((code >> 4) << i), 0);
  view.setInt32(at, fifths, true);
}
