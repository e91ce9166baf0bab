// The files of a DiskStore.

import { lstat, opendir } from 'node:fs/promises';
import { join } from 'node:path';
import { hasCode } from '../../util/errors';
import { groupsOf } from '../../util/io/pacing';
import { roundUp } from '../../util/numbers';
import { checkKey, isKey } from './prefix-store';

/** The subdirectory in which files are written before they are moved into place. */
export const INCOMING = 'incoming';

const SUFFIX = '.metal-kv';
const BLOCK_BYTES = 4096;
const FILES_AT_ONCE = 32;

export interface EntryFile {
  readonly key: string;
  readonly bytes: number;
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

/** The entries in a directory, which need not exist. */
export async function listEntries(directory: string): Promise<EntryFile[]> {
  const keys: string[] = [];
  const listing = await unlessAbsent(opendir(directory, { bufferSize: 512 }));
  for await (const { name } of listing ?? []) {
    const key = name.slice(0, -SUFFIX.length);
    if (name.endsWith(SUFFIX) && isKey(key)) keys.push(key);
  }
  const entries: EntryFile[] = [];
  for (const group of groupsOf(keys, FILES_AT_ONCE)) {
    const found = await Promise.all(
      group.map((key) => unlessAbsent(lstat(pathOf(directory, key)))),
    );
    found.forEach((stats, i) => {
      if (stats?.isFile())
        entries.push({ key: group[i], bytes: stats.size, usedAt: stats.mtimeMs });
    });
  }
  return entries;
}
