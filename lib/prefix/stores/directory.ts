// The files of a DiskStore.

import { lstat } from 'node:fs/promises';
import { join } from 'node:path';
import { hasCode } from '../../util/errors';
import { roundUp } from '../../util/numbers';
import { checkKey, isKey } from './prefix-store';

/** The subdirectory in which files are written before they are moved into place. */
export const INCOMING = 'incoming';

export const SUFFIX = '.metal-kv';
const BLOCK_BYTES = 4096;

export interface EntryFile {
  readonly key: string;
  /** What it counts for toward the limit. */
  readonly footprint: number;
  /** In milliseconds since 1970. */
  readonly usedAt: number;
}

export const pathOf = (directory: string, key: string): string =>
  join(directory, checkKey(key) + SUFFIX);

/** Undefined for a file that is not an entry. */
export function keyOf(fileName: string): string | undefined {
  const key = fileName.slice(0, -SUFFIX.length);
  return fileName.endsWith(SUFFIX) && isKey(key) ? key : undefined;
}

/** What a file counts for toward the limit. */
export const footprintOf = (bytes: number): number => roundUp(Math.max(bytes, 1), BLOCK_BYTES);

/** The result of a file operation, or undefined if the file is not there: any may go at any time. */
export function unlessAbsent<T>(operation: Promise<T>): Promise<T | undefined> {
  return operation.catch((error: unknown) => {
    if (hasCode(error, 'ENOENT')) return undefined;
    throw error;
  });
}

export async function findEntry(directory: string, key: string): Promise<EntryFile | undefined> {
  const stats = await unlessAbsent(lstat(pathOf(directory, key)));
  if (!stats?.isFile()) return undefined;
  return { key, footprint: footprintOf(stats.size), usedAt: stats.mtimeMs };
}
