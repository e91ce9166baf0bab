// Argument checks that the in-memory and the file forms have in common.

import { types } from 'node:util';
import * as check from '../../util/check';
import { expected } from '../../util/errors';
import type { CompareOptions } from './compare';

const DEFAULT_MIN_SAVED_BYTES = 16 * 2 ** 20;
export const MAX_CELL_EXT_BYTES = 1024;

/** Options for reading a state. */
export interface InspectOptions {
  /** The size of each cell's M-RoPE extension. By default 0, 8 and 12 are tried. */
  cellExtBytes?: number | undefined;
}

/** Options for making a delta. */
export interface EncodeOptions extends InspectOptions {
  /** The least by which the delta must be smaller than the child. The default is 16 MiB. */
  minSavedBytes?: number | undefined;
}

export const ENCODE_OPTIONS = ['minSavedBytes', 'cellExtBytes'] as const;

export function checkCellExtBytes(value: unknown): number | undefined {
  if (value === undefined) return undefined;
  return check.integer('cellExtBytes', value, 0, MAX_CELL_EXT_BYTES);
}

export function checkEncodeOptions({
  minSavedBytes = DEFAULT_MIN_SAVED_BYTES,
  cellExtBytes,
}: Partial<Record<keyof EncodeOptions, unknown>>): CompareOptions {
  return {
    minSavedBytes: check.integer('minSavedBytes', minSavedBytes),
    cellExtBytes: checkCellExtBytes(cellExtBytes),
  };
}

export function checkParentId(value: unknown): bigint {
  // A larger number has already lost digits, and could name another parent.
  const id = Number.isSafeInteger(value) ? BigInt(value as number) : value;
  if (typeof id === 'bigint' && id === BigInt.asUintN(64, id)) return id;
  throw expected('parent.id', 'an unsigned 64-bit integer (a bigint from 2^53 on)', value);
}

/** A plain view, because a `Buffer` makes its subarrays slowly. */
export function checkBytes(name: string, value: unknown): Uint8Array {
  if (!types.isUint8Array(value)) throw expected(name, 'a Uint8Array', value);
  if (value.length === 0) return new Uint8Array(); // A detached buffer allows no view.
  return new Uint8Array(value.buffer, value.byteOffset, value.length);
}
