import type { PlaneSize } from '../memory/page';

/** The floating-point types of tensors and caches. */
export type FloatType = 'f32' | 'f16' | 'bf16';
/** The element type of a tensor. */
export type TensorType = FloatType | 'i32';
/**
 * How a `KVCache` stores numbers. `q8` and `q4` are quantized as in MLX: each number is a code of 8
 * or 4 bits, which stands for `code * scale + bias`, and each group of numbers has its own scale
 * and bias. Without `rotate`, a number comes back within half a step of the scale. NaN is stored as
 * 0.
 */
export type StorageType = FloatType | 'q8' | 'q4';
/**
 * The order of a tensor's axes. `'BTHD'` is batch, tokens, heads and head size. `'BHTD'` has heads
 * before tokens, as ONNX and MLX do.
 */
export type Layout = 'BTHD' | 'BHTD';

export const FLOAT_TYPES = ['f32', 'f16', 'bf16'] as const;
export const TENSOR_TYPES = [...FLOAT_TYPES, 'i32'] as const;
export const STORAGE_TYPES = [...FLOAT_TYPES, 'q8', 'q4'] as const;
export const GROUP_SIZES = [32, 64, 128];
export const LAYOUTS = ['BTHD', 'BHTD'] as const;

/** The addon's limits, from src-native/core/ops.h. */
export const MAX_POSITION = 2 ** 31 - 1;
export const MAX_WIDTH = 2 ** 28;
export const MAX_HEAD_DIM = 4096;

/** The numbers of src-native/core/format.h. */
export const TYPE_CODES = { f32: 0, f16: 1, bf16: 2, i32: 3, q8: 4, q4: 5 } as const;

export function bytesOf(dtype: TensorType): number {
  return dtype === 'f32' || dtype === 'i32' ? 4 : 2;
}

export function isQuantized(dtype: StorageType): dtype is 'q8' | 'q4' {
  return dtype === 'q8' || dtype === 'q4';
}

/**
 * One token's values of one kind, such as its keys. A quantized token holds the codes of all heads
 * (for q4 the low nibble first), then a scale and a bias of `scaleDtype` for each group.
 */
export class Plane implements PlaneSize {
  readonly tokenBytes: number;
  readonly alignment: number;
  /** The plane as a packet describes it. Planes with equal fields hold the same bytes. */
  readonly fields: readonly number[];

  constructor(
    readonly name: string,
    readonly dtype: StorageType,
    readonly heads: number,
    readonly dim: number,
    readonly groupSize = 0,
    readonly scaleDtype: FloatType = 'f16',
    /** Whether heads are multiplied by a Hadamard matrix before they are quantized. */
    readonly rotated = false,
  ) {
    const width = heads * dim;
    if (isQuantized(dtype)) {
      const codeBytes = dtype === 'q8' ? width : width / 2;
      this.tokenBytes = codeBytes + (width / groupSize) * 2 * bytesOf(scaleDtype);
      this.alignment = 4;
      this.fields = [TYPE_CODES[dtype], TYPE_CODES[scaleDtype], groupSize, heads, dim, +rotated];
    } else {
      this.tokenBytes = width * bytesOf(dtype);
      this.alignment = bytesOf(dtype);
      this.fields = [TYPE_CODES[dtype], TYPE_CODES.f16, 0, heads, dim, 0];
    }
  }

  toString(): string {
    const groups = isQuantized(this.dtype)
      ? `/${this.groupSize}/${this.scaleDtype}${this.rotated ? '/rotated' : ''}`
      : '';
    return `${this.name} ${this.dtype}${groups} ${this.heads}x${this.dim}`;
  }
}
