// Deltas of llama.cpp states: speed in memory beside memcpy, and the command's peak memory.

import { spawnSync } from 'node:child_process';
import { createHash } from 'node:crypto';
import { createReadStream } from 'node:fs';
import { mkdtemp, rm, writeFile } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { dirname, join } from 'node:path';
import { pipeline } from 'node:stream/promises';

import { decodeDelta, encodeDelta } from 'metal-kv/llama';

import { buildState, range, stateChunks, type StateSpec } from '../test/llama/synthetic';

/** Llama 3 8B in f16. */
const GEOMETRY = { layers: 32, keyBytes: 2048, valueBytes: 2048 };
const CELL_BYTES = GEOMETRY.layers * (GEOMETRY.keyBytes + GEOMETRY.valueBytes);
const TABLE_BYTES_PER_CELL = 12;
const ROUNDS = 5;

/** Preloaded into the command. On Linux, `maxRSS` would include the process that started it. */
const REPORT_PEAK_KIB = `
  import { readFileSync } from 'node:fs';
  process.on('exit', () => console.error(process.platform === 'linux'
    ? /VmHWM:\\s*(\\d+)/.exec(readFileSync('/proc/self/status', 'utf8'))[1]
    : process.resourceUsage().maxRSS));`;

/** Speeds are in GB of the child state a second, the best of `ROUNDS` interleaved rounds. */
export interface CodecResult {
  stateBytes: number;
  /** Into memory that was used before. */
  memcpy: number;
  /** Into a new array, which costs a page fault for every page. */
  memcpyToNewMemory: number;
  encode: number;
  decodeToNewMemory: number;
  decodeToReusedMemory: number;
  /** The delta's size over that of the child's new rows and its cell table. */
  deltaRatio: number;
}

export interface CommandResult {
  seconds: number;
  peakMemoryBytes: number;
}

export interface LlamaResults {
  plain: CodecResult;
  transposed: CodecResult;
  command: { stateBytes: number; share: CommandResult; unshare: CommandResult };
}

/** Needs about 4 times `memoryBytes` of memory, and twice `fileBytes` of temporary disk space. */
export async function measureLlama({
  memoryBytes = 1e9,
  fileBytes = 5e9,
} = {}): Promise<LlamaResults> {
  return {
    plain: measureCodec(memoryBytes, false),
    transposed: measureCodec(memoryBytes, true),
    command: await measureCommand(fileBytes),
  };
}

/** A child of at least `bytes`, and its first two thirds as the parent. */
function continuation(bytes: number, transposed: boolean) {
  const cells = Math.ceil(bytes / CELL_BYTES);
  const parentCells = Math.round((cells * 2) / 3);
  const upTo = (end: number): StateSpec => ({ ...GEOMETRY, transposed, streams: [range(0, end)] });
  const newBytes = (cells - parentCells) * CELL_BYTES + cells * TABLE_BYTES_PER_CELL;
  return { parent: upTo(parentCells), child: upTo(cells), newBytes };
}

function timed<T>(work: () => T): { result: T; seconds: number } {
  const start = performance.now();
  const result = work();
  return { result, seconds: (performance.now() - start) / 1000 };
}

function measureCodec(bytes: number, transposed: boolean): CodecResult {
  const states = continuation(bytes, transposed);
  const child = buildState(states.child);
  const parent = { id: 1, state: buildState(states.parent) };
  const encode = () => encodeDelta(child, parent, { minSavedBytes: 0 });
  const { delta } = encode()!;
  const out = decodeDelta(delta, parent);
  if (!child.equals(out)) throw new Error('The delta did not decode to its child');

  const contenders = {
    memcpy: () => out.set(child),
    memcpyToNewMemory: () => new Uint8Array(child.length).set(child),
    encode,
    decodeToNewMemory: () => decodeDelta(delta, parent),
    decodeToReusedMemory: () => decodeDelta(delta, parent, { out }),
  };
  const speeds = {} as Record<keyof typeof contenders, number>;
  for (let round = 0; round < ROUNDS; round++) {
    for (const name of Object.keys(contenders) as (keyof typeof contenders)[]) {
      globalThis.gc?.(); // With --expose-gc, nobody pays for freeing what another left.
      const speed = child.length / 1e9 / timed<unknown>(contenders[name]).seconds;
      speeds[name] = Math.max(speeds[name] ?? 0, speed);
    }
  }
  return { stateBytes: child.length, ...speeds, deltaRatio: delta.length / states.newBytes };
}

async function measureCommand(bytes: number): Promise<LlamaResults['command']> {
  const directory = await mkdtemp(join(tmpdir(), 'metal-kv-bench-'));
  const [parent, child, delta] = ['parent', 'child', 'delta'].map((name) => join(directory, name));
  try {
    const states = continuation(bytes, true);
    await writeFile(parent, stateChunks(states.parent));
    await writeFile(child, stateChunks(states.child));
    const before = await fingerprint(child);
    const share = runCommand('share', parent, child, '-o', delta);
    await rm(child);
    const unshare = runCommand('unshare', parent, delta, '-o', child);
    const after = await fingerprint(child);
    if (after.hash !== before.hash) throw new Error('The command did not restore the child');
    return { stateBytes: after.bytes, share, unshare };
  } finally {
    await rm(directory, { recursive: true });
  }
}

async function fingerprint(path: string): Promise<{ hash: string; bytes: number }> {
  const hash = createHash('sha256');
  const stream = createReadStream(path, { highWaterMark: 2 ** 20 });
  await pipeline(stream, hash);
  return { hash: hash.digest('hex'), bytes: stream.bytesRead };
}

function runCommand(...args: string[]): CommandResult {
  const main = join(dirname(require.resolve('metal-kv/llama')), 'cli/main.js');
  const reportPeak = `data:text/javascript,${encodeURIComponent(REPORT_PEAK_KIB)}`;
  const { result, seconds } = timed(() =>
    spawnSync(process.execPath, ['--import', reportPeak, main, ...args], { encoding: 'utf8' }),
  );
  if (result.status !== 0) throw new Error(`metal-kv ${args[0]} failed: ${result.stderr}`);
  return { seconds, peakMemoryBytes: 1024 * Number(result.stderr) };
}
