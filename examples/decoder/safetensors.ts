// Reads a model's weights from its .safetensors files, as f32.

import { closeSync, existsSync, openSync, readSync } from 'node:fs';
import { basename, join } from 'node:path';

import { readJson } from './config';
import { type Matrix, rowsOf } from './math';

export const INDEX_FILE = 'model.safetensors.index.json';

interface Entry {
  dtype: string;
  shape: number[];
  data_offsets: [start: number, end: number];
}

/** The names of the files that hold the weights. A large model lists them in an index. */
export function weightFiles(folder: string): string[] {
  if (!existsSync(join(folder, INDEX_FILE))) return ['model.safetensors'];
  const index = readJson<{ weight_map: Record<string, string> }>(folder, INDEX_FILE);
  return [...new Set(Object.values(index.weight_map))].map((file) => basename(file));
}

/** Each tensor by name, as rows along its last axis. A vector is one row. */
export function readWeights(folder: string): Map<string, Matrix> {
  return new Map(weightFiles(folder).flatMap((file) => readFile(join(folder, file))));
}

function readFile(path: string): [string, Matrix][] {
  const file = openSync(path, 'r');
  const read = (start: number, length: number): ArrayBuffer => {
    const bytes = new Uint8Array(length);
    if (readSync(file, bytes, 0, length, start) < length) throw new Error('it is cut short');
    return bytes.buffer;
  };
  try {
    const headerBytes = Number(new DataView(read(0, 8)).getBigUint64(0, true));
    if (headerBytes > 1e8) throw new Error('it is not a safetensors file (a Git LFS pointer?)');
    const header: Record<string, Entry> = JSON.parse(Buffer.from(read(8, headerBytes)).toString());
    delete header.__metadata__;
    return Object.entries(header).map(([name, { dtype, shape, data_offsets }]) => {
      const [start, end] = data_offsets;
      const values = toFloat32(dtype, read(8 + headerBytes + start, end - start));
      return [name, rowsOf(values, shape.at(-1) ?? 1)];
    });
  } catch (error) {
    throw new Error(`Cannot read ${path}: ${(error as Error).message}`, { cause: error });
  } finally {
    closeSync(file);
  }
}

function toFloat32(dtype: string, bytes: ArrayBuffer): Float32Array {
  if (dtype === 'F32') return new Float32Array(bytes);
  if (dtype !== 'BF16' && dtype !== 'F16') throw new Error(`it has weights of type ${dtype}`);
  const halves = new Uint16Array(bytes);
  const bits = new Uint32Array(halves.length);
  const values = new Float32Array(bits.buffer);
  if (dtype === 'BF16') {
    for (let i = 0; i < halves.length; i++) bits[i] = halves[i] << 16;
    return values;
  }
  for (let i = 0; i < halves.length; i++) {
    // In an f32's fields, a finite f16 is too small by the difference of their exponent biases.
    bits[i] = ((halves[i] & 0x8000) << 16) | ((halves[i] & 0x7fff) << 13);
    values[i] *= 2 ** 112;
  }
  return values;
}
