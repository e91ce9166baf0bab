// The caller's arrays, in the forms that the addon takes.

import { types } from 'node:util';
import * as check from '../util/check';
import { expected, MetalKVError, show } from '../util/errors';
import type { HostArray } from './addon';
import { bytesOf, TENSOR_TYPES, type TensorType } from './dtype';

/** A `Float16Array`, which Node has from version 24, described without needing its typings. */
export interface Float16ArrayLike extends ArrayBufferView {
  readonly length: number;
  readonly [Symbol.toStringTag]: 'Float16Array';
}

/**
 * Values in JavaScript's memory. Floats are converted as needed, and rounded once, to nearest even.
 * A `Uint16Array` holds the raw bits of f16 or bf16, and an `Int32Array` is for `'i32'`.
 */
export type HostData =
  Float32Array | Float64Array | Float16ArrayLike | Uint16Array | Int32Array | readonly number[];

/**
 * An array to read a tensor into. A `Float32Array` or `Float16Array` takes any float tensor,
 * converted, and an `Int32Array` takes `'i32'`. A `Uint16Array` gets the raw bits of f16 or bf16,
 * and a `Uint8Array` the raw bytes of any tensor.
 */
export type HostTarget = Float32Array | Float16ArrayLike | Uint16Array | Int32Array | Uint8Array;

export interface HostValues {
  array: HostArray;
  /** The type of the array's elements. */
  type: TensorType;
  /** The type that the caller asked for; `type` if none. */
  dtype: TensorType;
}

/** The class name of a typed array of any realm, and `undefined` for all else. */
function kindOf(value: unknown): string | undefined {
  return ArrayBuffer.isView(value) ? (value as Uint8Array)[Symbol.toStringTag] : undefined;
}

/** Throws if the array's memory has been transferred away. */
export function assertAttached(name: string, array: ArrayBufferView): void {
  if (array.byteLength > 0 || types.isSharedArrayBuffer(array.buffer)) return;
  try {
    new Uint8Array(array.buffer, 0, 0);
  } catch {
    throw new MetalKVError('ERR_INVALID_ARGUMENT', `The array given as ${name} is detached`);
  }
}

function bitsOf(array: ArrayBufferView): Uint16Array {
  return new Uint16Array(array.buffer, array.byteOffset, array.byteLength / 2);
}

export function hostValues(name: string, data: unknown, givenType: unknown): HostValues {
  const dtype = givenType === undefined ? undefined : check.oneOf('dtype', givenType, TENSOR_TYPES);
  const kind = kindOf(data);
  if (kind) assertAttached(name, data as ArrayBufferView);
  const refuse = (what: string): never => {
    throw expected(`the dtype of ${name}, a ${kind},`, what, dtype);
  };
  const isFloats = kind === 'Float32Array' || kind === 'Float16Array';
  if (isFloats && dtype !== 'i32') {
    return kind === 'Float32Array'
      ? { array: data as Float32Array, type: 'f32', dtype: dtype ?? 'f32' }
      : { array: bitsOf(data as ArrayBufferView), type: 'f16', dtype: dtype ?? 'f16' };
  }
  if (kind === 'Uint16Array') {
    const type = dtype === 'f16' || dtype === 'bf16' ? dtype : refuse("'f16' or 'bf16'");
    return { array: data as Uint16Array, type, dtype: type };
  }
  if (kind === 'Int32Array') {
    if (dtype && dtype !== 'i32') refuse("'i32'");
    return { array: data as Int32Array, type: 'i32', dtype: 'i32' };
  }
  if (isFloats || kind === 'Float64Array' || Array.isArray(data)) {
    const type = dtype ?? 'f32';
    return { array: encode(name, data as ArrayLike<unknown>, type), type, dtype: type };
  }
  throw expected(name, 'a Float32Array, Uint16Array, Int32Array or array of numbers', data);
}

/** The array as the addon takes it, to receive `count` elements of `dtype`. */
export function hostTarget(
  target: unknown,
  dtype: TensorType,
  count: number,
): Omit<HostValues, 'dtype'> {
  const kind = kindOf(target);
  const array = target as HostArray;
  if (kind) assertAttached('target', array);
  let result: Omit<HostValues, 'dtype'> | undefined;
  if (kind === 'Uint8Array') result = { array, type: dtype };
  else if (dtype === 'i32') result = kind === 'Int32Array' ? { array, type: dtype } : undefined;
  else if (kind === 'Float32Array') result = { array, type: 'f32' };
  else if (kind === 'Float16Array') result = { array: bitsOf(array), type: 'f16' };
  else if (kind === 'Uint16Array' && dtype !== 'f32') result = { array, type: dtype };
  if (!result) throw expected('target', `a typed array that can hold ${dtype}`, target);

  const length = kind === 'Uint8Array' ? count * bytesOf(dtype) : count;
  if (array.length === length) return result;
  throw expected('the length of target', String(length), array.length, 'ERR_SHAPE_MISMATCH');
}

/** Numbers as elements of `type`, each rounded once. */
export function encode(name: string, values: ArrayLike<unknown>, type: TensorType): HostArray {
  const item = (i: number): number => {
    const value = values[i];
    if (typeof value === 'number' && (type !== 'i32' || (value | 0) === value)) return value;
    throw expected(`${name}[${i}]`, type === 'i32' ? 'a 32-bit integer' : 'a number', value);
  };
  const ArrayType = { f32: Float32Array, i32: Int32Array, f16: Uint16Array, bf16: Uint16Array }[
    type
  ];
  const array = newHostArray<HostArray>(ArrayType, values.length);
  const fractionBits = type === 'f16' ? 10 : 7;
  for (let i = 0; i < array.length; i++) {
    array[i] = bytesOf(type) === 2 ? halfBits(item(i), fractionBits) : item(i);
  }
  return array;
}

export function newHostArray<T>(ArrayType: new (length: number) => T, length: number): T {
  try {
    return new ArrayType(length);
  } catch (cause) {
    const message = `The host cannot make an array of ${show(length)} elements`;
    throw new MetalKVError('ERR_OUT_OF_MEMORY', message, { cause });
  }
}

/** The nearest 16-bit float with that many fraction bits, ties to even. */
function halfBits(value: number, fractionBits: number): number {
  const infinity = 0x8000 - 2 ** fractionBits;
  if (Number.isNaN(value)) return infinity + 2 ** (fractionBits - 1);
  const sign = value < 0 || Object.is(value, -0) ? 0x8000 : 0;
  const size = Math.min(Math.abs(value), 2 ** 128);
  const minExponent = 2 - 2 ** (14 - fractionBits);
  // If log2 rounds across a power of two, the steps round to that power, which has the same bits.
  const exponent = Math.max(Math.floor(Math.log2(size)), minExponent);
  const steps = size * 2 ** (fractionBits - exponent);
  const rounded = steps % 1 === 0.5 ? 2 * Math.round(steps / 2) : Math.round(steps);
  return sign + Math.min((exponent - minExponent) * 2 ** fractionBits + rounded, infinity);
}
