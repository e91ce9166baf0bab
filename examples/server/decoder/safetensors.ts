// Reads a model's weights from its .safetensors files.

import { closeSync, existsSync, openSync, readSync } from 'node:fs';
import { basename, join } from 'node:path';

import { readJson } from './config.ts';

export const INDEX_FILE = 'model.safetensors.index.json';

/** A tensor as its file has it. */
export interface Weight {
  dtype: string;
  shape: number[];
  bytes: Uint8Array;
}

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

/** Each tensor, by name. */
export function readWeights(folder: string): Map<string, Weight> {
  return new Map(weightFiles(folder).flatMap((file) => readFile(join(folder, file))));
}

function readFile(path: string): [string, Weight][] {
  const file = openSync(path, 'r');
  const read = (start: number, length: number): Buffer => {
    const bytes = Buffer.alloc(length);
    if (readSync(file, bytes, 0, length, start) < length) throw new Error('it is cut short');
    return bytes;
  };
  try {
    const headerBytes = Number(read(0, 8).readBigUInt64LE());
    if (headerBytes > 1e8) throw new Error('it is not a safetensors file (a Git LFS pointer?)');
    const header: Record<string, Entry> = JSON.parse(read(8, headerBytes).toString());
    delete header.__metadata__;
    return Object.entries(header).map(([name, { dtype, shape, data_offsets }]) => {
      const [start, end] = data_offsets;
      return [name, { dtype, shape, bytes: read(8 + headerBytes + start, end - start) }];
    });
  } catch (error) {
    throw new Error(`Cannot read ${path}: ${(error as Error).message}`, { cause: error });
  } finally {
    closeSync(file);
  }
}
