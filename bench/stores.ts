// A full DiskStore: what its writes and hits cost as its directory grows.

import { createHash } from 'node:crypto';
import { closeSync, ftruncateSync, mkdirSync, openSync } from 'node:fs';
import { mkdtemp, readdir, rm } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { monitorEventLoopDelay } from 'node:perf_hooks';

import { type Device, DiskStore, KVCache, PrefixCache } from 'metal-kv';

import { costRow, median, type Row, seconds, type Suite } from './harness';
import { GEOMETRY, openBenchDevice, randomTensor } from './support/device';

const [USUAL, LARGE] = [10_000, 100_000];
const TOKENS = 256;
/** A chunk of 64 tokens with its header, in blocks of 4 KiB. */
const ENTRY_BYTES = 64 * GEOMETRY.kvHeads * GEOMETRY.headDim * 4 + 4096;
/** Of the store's limit. It surveys its directory at least once for each thirty-second. */
const TURNOVER = 1 / 24;
const STALL_BUDGET = { name: 'budget', value: 0.05 };

interface Costs {
  /** The mean, so that it includes waiting for surveys and evictions. */
  insert: number;
  firstInsert: number;
  hit: number;
  stall: number;
}

/** The files are sparse: a survey reads only their sizes and times. */
function fill(directory: string, entries: number): void {
  mkdirSync(directory);
  for (let i = 0; i < entries; i++) {
    const name = createHash('sha256').update(String(i)).digest('hex');
    const file = openSync(join(directory, `${name}-chunk-0.metal-kv`), 'w');
    ftruncateSync(file, ENTRY_BYTES);
    closeSync(file);
  }
}

/** A new process on a full directory, which inserts prompts and restores each, without a break. */
async function measure(device: Device, directory: string, entries: number): Promise<Costs> {
  fill(directory, entries);
  const store = new DiskStore({ directory, maxBytes: entries * ENTRY_BYTES });
  using prefixes = new PrefixCache(device, { maxBytes: 0, namespace: 'bench', store });
  using values = randomTensor(device, [1, TOKENS, GEOMETRY.kvHeads, GEOMETRY.headDim]);
  using cache = new KVCache(device, GEOMETRY);
  cache.append(values, values);
  const [inserts, hits]: number[][] = [[], []];
  const delays = monitorEventLoopDelay({ resolution: 1 });
  delays.enable();
  for (let id = 0; id < (entries * TURNOVER * 64) / TOKENS; id++) {
    const prompt = Array<number>(TOKENS + 1).fill(id);
    inserts.push(await seconds(() => prefixes.insert(cache, prompt).then(() => prefixes.flush())));
    cache.clear();
    hits.push(await seconds(() => prefixes.restore(cache, prompt)));
    if (cache.offset !== TOKENS) throw new Error(`A miss: ${JSON.stringify(prefixes.stats())}`);
    await prefixes.flush();
  }
  delays.disable();
  const oldEntriesLeft = (await readdir(directory)).length - 2 * inserts.length * (TOKENS / 64);
  if (oldEntriesLeft >= entries) throw new Error('Nothing was evicted');
  return {
    insert: inserts.reduce((sum, time) => sum + time) / inserts.length,
    firstInsert: inserts[0],
    hit: median(hits),
    stall: delays.max / 1e9,
  };
}

function* rowsOf(usual: Costs, large: Costs): Generator<Row> {
  const [few, many] = [USUAL, LARGE].map((count) => `${count.toLocaleString('en-US')} entries`);
  const growth = (work: string, cost: keyof Costs, target?: number): Row => {
    const reference = { name: `among ${few}`, value: usual[cost] };
    return costRow({
      work: `${work} among ${many}`,
      unit: 's',
      ours: large[cost],
      reference,
      target,
    });
  };
  yield growth('A hit', 'hit', 1.5);
  yield growth('An insert and its `flush`', 'insert', 1.5);
  yield growth("A new process's first insert", 'firstInsert');
  for (const [size, { stall }] of [
    [few, usual],
    [many, large],
  ] as const) {
    const work = `The longest stall among ${size}`;
    yield costRow({ work, unit: 's', ours: stall, reference: STALL_BUDGET, target: 1 });
  }
}

export const suite: Suite = {
  title: 'A full disk store',
  setting:
    'Prompts of 256 tokens in one layer (1 MiB) are inserted and restored without a break, until a ' +
    '24th of the store is replaced. A hit is the median. An insert is the mean, with the surveys and ' +
    'evictions that it waits for. A stall is the longest delay of the event loop.',
  async *run() {
    const folder = await mkdtemp(join(tmpdir(), 'metal-kv-bench-'));
    try {
      using device = openBenchDevice();
      const usual = await measure(device, join(folder, 'usual'), USUAL);
      yield* rowsOf(usual, await measure(device, join(folder, 'large'), LARGE));
    } finally {
      // A survey may still be removing files.
      await rm(folder, { recursive: true, force: true });
    }
  },
};
