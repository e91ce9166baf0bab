// Lists the directory of a DiskStore, which may have millions of files, in bounded memory.

import { once } from 'node:events';
import { opendir } from 'node:fs/promises';
import { Worker } from 'node:worker_threads';
import { type EntryFile, findEntry, footprintOf, keyOf, SUFFIX, unlessAbsent } from './directory';

/** Few enough that a read which queues behind them for a thread hardly waits. */
export const FILES_AT_ONCE = 64;
/** Handing one `lstat` to libuv costs far more than the call, so past this many a thread pays off. */
const FILES_PER_MESSAGE = 1024;

/**
 * Answers a list of keys with a size and a time for each. Both are NaN where there is no file. The
 * list is one string, which is sent many times faster than an array of paths.
 */
const THREAD_SOURCE = `
const { lstatSync } = require('node:fs');
const { parentPort, workerData: directory } = require('node:worker_threads');
parentPort.on('message', (list) => {
  const keys = list.split(' ');
  const answer = new Float64Array(2 * keys.length).fill(NaN);
  keys.forEach((key, i) => {
    const stats = lstatSync(directory + '/' + key + '${SUFFIX}', { throwIfNoEntry: false });
    if (stats?.isFile()) answer.set([stats.size, stats.mtimeMs], 2 * i);
  });
  parentPort.postMessage(answer);
});`;

async function findOnThread(thread: Worker, keys: string[]): Promise<EntryFile[]> {
  thread.postMessage(keys.join(' '));
  const [answer] = (await once(thread, 'message')) as [Float64Array];
  return keys
    .map((key, i) => ({ key, footprint: footprintOf(answer[2 * i]), usedAt: answer[2 * i + 1] }))
    .filter(({ usedAt }) => !Number.isNaN(usedAt));
}

/** The entries in a directory, which need not exist, some at a time. */
export async function* listEntries(directory: string): AsyncGenerator<EntryFile[]> {
  const keys: string[] = [];
  let thread: Worker | undefined;
  try {
    const listing = await unlessAbsent(opendir(directory, { bufferSize: FILES_PER_MESSAGE }));
    for await (const { name } of listing ?? []) {
      const key = keyOf(name);
      if (key) keys.push(key);
      if (keys.length < FILES_PER_MESSAGE) continue;
      thread ??= new Worker(THREAD_SOURCE, { eval: true, execArgv: [], workerData: directory });
      yield await findOnThread(thread, keys.splice(0));
    }
  } finally {
    await thread?.terminate();
  }
  while (keys.length > 0) {
    const found = keys.splice(0, FILES_AT_ONCE).map((key) => findEntry(directory, key));
    yield (await Promise.all(found)).filter((entry) => entry !== undefined);
  }
}
