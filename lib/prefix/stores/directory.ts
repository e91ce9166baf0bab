// The files of a DiskStore.

import { lstat } from 'node:fs';
import { opendir } from 'node:fs/promises';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { hasCode } from '../../util/errors';
import { roundUp } from '../../util/numbers';
import { checkKey, isKey } from './prefix-store';

/** The subdirectory in which files are written before they are moved into place. */
export const INCOMING = 'incoming';
/** Few enough that a read which queues behind them for a thread hardly waits. */
export const FILES_AT_ONCE = 64;

const SUFFIX = '.metal-kv';
const BLOCK_BYTES = 4096;

/** It costs the event loop less than the `lstat` of node:fs/promises. */
const statsOf = promisify(lstat);

export interface EntryFile {
  readonly key: string;
  /** What it counts for toward the limit. */
  readonly footprint: number;
  /** In milliseconds since 1970. */
  readonly usedAt: number;
}

export const pathOf = (directory: string, key: string): string =>
  join(directory, checkKey(key) + SUFFIX);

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
  const stats = await unlessAbsent(statsOf(pathOf(directory, key)));
  if (!stats?.isFile()) return undefined;
  return { key, footprint: footprintOf(stats.size), usedAt: stats.mtimeMs };
}

/** The entries in a directory, which need not exist, a few at a time. */
export async function* listEntries(directory: string): AsyncGenerator<EntryFile[]> {
  const keys: string[] = [];
  const takeEntries = async (): Promise<EntryFile[]> => {
    const found = await Promise.all(keys.splice(0).map((key) => findEntry(directory, key)));
    return found.filter((entry) => entry !== undefined);
  };
  const listing = await unlessAbsent(opendir(directory, { bufferSize: 512 }));
  for await (const { name } of listing ?? []) {
    const key = name.slice(0, -SUFFIX.length);
    if (name.endsWith(SUFFIX) && isKey(key)) keys.push(key);
    if (keys.length === FILES_AT_ONCE) yield await takeEntries();
  }
  yield await takeEntries();
}
