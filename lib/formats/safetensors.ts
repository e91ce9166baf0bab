// The safetensors container: a u64 length, that much JSON, then the tensors' bytes with no gaps.

import type { FloatType } from '../device/dtype';
import * as check from '../util/check';
import { expected, MetalKVError, show } from '../util/errors';
import { roundUp } from '../util/numbers';
import { checkingHeader, readExactly, refusal, type Source } from './source';

/** Parsing JSON blocks the event loop, and takes many times its size in memory. */
export const MAX_HEADER_BYTES = 4 * 2 ** 20;

const MAX_RANK = 16;
const LENGTH_BYTES = 8;
const HEADER_ALIGNMENT = 64;

// prettier-ignore
const ELEMENT_BYTES = {
  BOOL: 1, U8: 1, I8: 1, F8_E4M3: 1, F8_E5M2: 1,
  U16: 2, I16: 2, F16: 2, BF16: 2,
  U32: 4, I32: 4, F32: 4,
  U64: 8, I64: 8, F64: 8, C64: 8,
};

export type ElementType = keyof typeof ELEMENT_BYTES;

const ELEMENT_TYPES = Object.keys(ELEMENT_BYTES) as ElementType[];

export const ELEMENT_TYPE_OF = { f32: 'F32', f16: 'F16', bf16: 'BF16' } as const;

export function floatTypeOf(dtype: ElementType): FloatType | undefined {
  return (['f32', 'f16', 'bf16'] as const).find((float) => ELEMENT_TYPE_OF[float] === dtype);
}

export interface TensorShape {
  readonly name: string;
  readonly dtype: ElementType;
  readonly shape: readonly number[];
}

export interface TensorEntry extends TensorShape {
  /** From the start of the file. */
  readonly offset: number;
  readonly bytes: number;
}

export interface Header {
  /** As in the file, with the length in front. */
  readonly bytes: Buffer;
  readonly metadata: ReadonlyMap<string, string>;
  /** In the order of their data. */
  readonly tensors: readonly TensorEntry[];
  readonly fileBytes: number;
}

export function bytesOfTensor({ dtype, shape }: TensorShape): number {
  return shape.reduce((bytes, size) => bytes * size, ELEMENT_BYTES[dtype]);
}

/** The header of a file with those tensors, in that order. */
export function makeHeader(
  metadata: ReadonlyMap<string, string>,
  shapes: readonly TensorShape[],
): Header {
  const json: Record<string, unknown> = { __metadata__: Object.fromEntries(metadata) };
  let end = 0;
  const placed = shapes.map((tensor) => {
    const { name, dtype, shape } = tensor;
    const [offset, bytes] = [end, bytesOfTensor(tensor)];
    end += bytes;
    json[name] = { dtype, shape, data_offsets: [offset, end] };
    return { name, dtype, shape, offset, bytes };
  });
  const text = Buffer.from(JSON.stringify(json));
  const size = roundUp(LENGTH_BYTES + text.length, HEADER_ALIGNMENT);
  if (size - LENGTH_BYTES > MAX_HEADER_BYTES) {
    throw new MetalKVError(
      'ERR_OUT_OF_RANGE',
      `The metadata and the list of layers take ${text.length} bytes, and a header holds at most ${MAX_HEADER_BYTES}`,
    );
  }
  const bytes = Buffer.alloc(size, ' ');
  bytes.writeBigUInt64LE(BigInt(size - LENGTH_BYTES));
  text.copy(bytes, LENGTH_BYTES);
  const tensors = placed.map((tensor) => ({ ...tensor, offset: size + tensor.offset }));
  return { bytes, metadata, tensors, fileBytes: size + end };
}

/** Whether a file that begins so may be safetensors. It takes 9 bytes to tell. */
export function looksLikeSafetensors(start: Uint8Array): boolean {
  return start[LENGTH_BYTES] === '{'.charCodeAt(0) && start.subarray(4, 8).every((b) => b === 0);
}

/** Reads and checks a header. The tensors tile the rest of the file, if its size is known. */
export async function readHeader(source: Source): Promise<Header> {
  const start = Buffer.alloc(LENGTH_BYTES + 1);
  const count = await source.read(start);
  if (count === 0) throw refusal(source, 'it is empty');
  if (count < start.length) throw refusal(source, 'it is cut short, in the header');
  const length = start.readUInt32LE();
  if (!looksLikeSafetensors(start) || length < 2) {
    throw refusal(source, 'it is not a safetensors file, or its first bytes are damaged');
  }
  if (length > MAX_HEADER_BYTES) {
    throw refusal(
      source,
      `its header is damaged or too large: it claims ${length} bytes, and the limit is ${MAX_HEADER_BYTES}`,
    );
  }
  const bytes = Buffer.concat([start], LENGTH_BYTES + length);
  await readExactly(source, bytes.subarray(start.length), 'the header');
  const header = checkingHeader(source, () => parseHeader(bytes));
  const { size = header.fileBytes } = source;
  if (size === header.fileBytes) return header;
  const fault = size < header.fileBytes ? 'it is cut short' : 'it is too long';
  throw refusal(source, `${fault}: it has ${size} bytes, and its header says ${header.fileBytes}`);
}

export function parseJson(name: string, text: string): unknown {
  try {
    return JSON.parse(text);
  } catch {
    throw expected(name, 'JSON', text);
  }
}

/** The entries of a plain object. */
export function entriesOf(name: string, value: unknown): [string, unknown][] {
  if (check.isPlainObject(value)) return Object.entries(value);
  throw expected(name, 'a plain object', value);
}

function parseHeader(bytes: Buffer): Header {
  const metadata = new Map<string, string>();
  const tensors: TensorEntry[] = [];
  const json = parseJson('the header', bytes.toString('utf8', LENGTH_BYTES));
  for (const [name, entry] of entriesOf('the header', json)) {
    if (name !== '__metadata__') tensors.push(parseTensor(name, entry, bytes.length));
    else {
      for (const [key, value] of entriesOf(name, entry ?? {})) {
        metadata.set(key, check.string('each value of __metadata__', value));
      }
    }
  }
  tensors.sort((a, b) => a.offset - b.offset || a.bytes - b.bytes);
  let end = bytes.length;
  for (const tensor of tensors) {
    if (tensor.offset !== end) {
      const name = `the start of tensor ${show(tensor.name)}`;
      throw expected(name, String(end - bytes.length), tensor.offset - bytes.length);
    }
    end = check.safeSize('the file', end + tensor.bytes);
  }
  return { bytes, metadata, tensors, fileBytes: end };
}

function parseTensor(name: string, entry: unknown, dataStart: number): TensorEntry {
  const label = `tensor ${show(name)}`;
  const given = check.options(label, entry, ['dtype', 'shape', 'data_offsets']);
  const integers = (what: string, value: unknown, most: number): number[] => {
    if (Array.isArray(value) && value.length <= most) return check.list(what, value, check.integer);
    throw expected(what, `at most ${most} integers`, value);
  };
  const dtype = check.oneOf(`the dtype of ${label}`, given.dtype, ELEMENT_TYPES);
  const shape = integers(`the shape of ${label}`, given.shape, MAX_RANK);
  const [start, end] = integers(`the offsets of ${label}`, given.data_offsets, 2);
  const bytes = bytesOfTensor({ name, dtype, shape });
  if (end - start !== bytes) throw expected(`the size of ${label}`, `${bytes} bytes`, end - start);
  return { name, dtype, shape, offset: dataStart + start, bytes };
}
