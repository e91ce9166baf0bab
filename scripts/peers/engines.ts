// The real engines that caches move between, for the scripts that record and check their files.
//
//   PYTHON        a Python that has requirements.txt
//   LLAMA_SERVER  llama.cpp's server, unless it is on the PATH

import { execFileSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdtempSync, readFileSync, rmSync } from 'node:fs';
import { type AddressInfo, createServer } from 'node:net';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { setTimeout } from 'node:timers/promises';

import { importNodeLlamaCpp, install } from './node-llama-cpp';

/** After each token of a run, the probability of every token that could come next. */
export type Predictions = Float32Array[];

/** Tokens to evaluate, after the cache in the file `load`. The cache is then saved as `save`. */
export interface Run {
  tokens: number[];
  load?: string;
  save?: string;
}

export interface MlxRun extends Run {
  /** A folder, or a name on the Hugging Face hub. */
  model: string;
  /** Leaves the cache's unused slots out of the file. */
  trim?: boolean;
}

export const scratch = mkdtempSync(join(tmpdir(), 'metal-kv-engines-'));
process.on('exit', () => rmSync(scratch, { recursive: true, force: true }));

export function python(script: string, ...args: string[]): void {
  const command = process.env.PYTHON ?? 'python3';
  execFileSync(command, [join(__dirname, script), ...args], { stdio: 'inherit' });
}

/** Runs the `metal-kv` command, which has to be built. */
export function convert(input: string, output: string, ...options: string[]): void {
  const args = [join(__dirname, '../../dist/cli/main.js'), 'convert', input, '-o', output];
  execFileSync(process.execPath, [...args, ...options], { stdio: ['ignore', 'ignore', 'inherit'] });
}

/** All in one process, since Python is slow to start. */
export function runMlx(runs: MlxRun[]): Predictions[] {
  const jobs = runs.map((run, i) => ({ ...run, output: join(scratch, `${i}.f32`) }));
  python('mlx-run.py', JSON.stringify(jobs));
  return jobs.map(({ tokens, output }) => {
    const all = new Float32Array(new Uint8Array(readFileSync(output)).buffer);
    const vocabulary = all.length / tokens.length;
    return tokens.map((_, i) => all.subarray(i * vocabulary, (i + 1) * vocabulary));
  });
}

/** The little of node-llama-cpp that is used here. */
interface Llama {
  loadModel(options: object): Promise<{
    createContext(options: object): Promise<{ getSequence(): Sequence }>;
    dispose(): Promise<void>;
  }>;
}

interface Sequence {
  loadStateFromFile(path: string, options: object): Promise<unknown>;
  saveStateToFile(path: string): Promise<unknown>;
  evaluateWithoutGeneratingNewTokens(tokens: number[]): Promise<void>;
  controlledEvaluate(input: unknown[]): Promise<{ next: { probabilities: Map<number, number> } }[]>;
}

let llama: Promise<Llama> | undefined;

async function openLlama(): Promise<Llama> {
  install();
  const peer = (await importNodeLlamaCpp()) as { getLlama(options: object): Promise<Llama> };
  return peer.getLlama({ gpu: false, build: 'never', logLevel: 'error', maxThreads: 1 });
}

/**
 * Runs node-llama-cpp, and predicts unless it saves. `layout` is a type for keys and values, or
 * `transposed` for f16 without flash attention.
 */
export async function runLlama(gguf: string, layout: string, run: Run): Promise<Predictions> {
  const model = await (await (llama ??= openLlama())).loadModel({ modelPath: gguf });
  const type = layout === 'transposed' ? 'F16' : layout.toUpperCase();
  const context = await model.createContext({
    contextSize: 256,
    flashAttention: layout !== 'transposed',
    experimentalKvCacheKeyType: type,
    experimentalKvCacheValueType: type,
  });
  const sequence = context.getSequence();
  try {
    if (run.load) await sequence.loadStateFromFile(run.load, { acceptRisk: true });
    if (run.save) {
      await sequence.evaluateWithoutGeneratingNewTokens(run.tokens);
      await sequence.saveStateToFile(run.save);
      return [];
    }
    const generateNext = { probabilities: true, options: { temperature: 1, topK: 0, topP: 1 } };
    const outputs = await sequence.controlledEvaluate(
      run.tokens.map((id) => [id, { generateNext }]),
    );
    return outputs.map(({ next }) => spread(next.probabilities));
  } finally {
    await model.dispose();
  }
}

function spread(probabilities: Map<number, number>): Float32Array {
  return new Float32Array(probabilities.size).map((_, token) => probabilities.get(token) ?? 0);
}

/** Sends JSON to the server, and gives its answer. */
export type Post = <Answer>(path: string, body: object) => Promise<Answer>;

/** Keeps a llama-server on loopback for as long as `use` runs. Its slot files are in `scratch`. */
export async function withServer<T>(
  gguf: string,
  options: string[],
  use: (post: Post) => Promise<T>,
): Promise<T> {
  const port = await freePort();
  const address = ['--host', '127.0.0.1', '--port', String(port), '--slot-save-path', scratch];
  const args = ['--model', gguf, '--ctx-size', '512', '--threads', '1', ...address, ...options];
  const server = spawn(process.env.LLAMA_SERVER ?? 'llama-server', args, { stdio: 'ignore' });
  await once(server, 'spawn');
  const exit = once(server, 'exit');
  // The server drops idle connections, which this process misses while it waits for Python.
  const send = (path: string, request?: RequestInit): Promise<Response> =>
    fetch(`http://127.0.0.1:${port}${path}`, { ...request, headers: { connection: 'close' } });
  try {
    while (!(await send('/health').catch(() => null))?.ok) {
      if (server.exitCode !== null || server.signalCode)
        throw new Error('llama-server did not start');
      await setTimeout(100);
    }
    return await use(async (path, body) => {
      const response = await send(path, { method: 'POST', body: JSON.stringify(body) });
      if (!response.ok) throw new Error(`llama-server refused ${path}: ${await response.text()}`);
      return response.json() as never;
    });
  } finally {
    server.kill();
    await exit;
  }
}

async function freePort(): Promise<number> {
  const probe = createServer().listen(0, '127.0.0.1');
  await once(probe, 'listening');
  const { port } = probe.address() as AddressInfo;
  await once(probe.close(), 'close');
  return port;
}

/** The mean Kullback-Leibler divergence of `moved` from `own`, in nats. */
export function divergence(own: Predictions, moved: Predictions): number {
  const sum = (values: Float32Array): number => values.reduce((total, value) => total + value, 0);
  let total = 0;
  own.forEach((p, i) => {
    // In f32 neither adds up to exactly 1, which would show in so small a result.
    const [q, pSum, qSum] = [moved[i], sum(p), sum(moved[i])];
    p.forEach((value, token) => {
      if (value > 0) total += (value / pSum) * Math.log(value / pSum / (q[token] / qSum));
    });
  });
  return total / own.length;
}

/** Prints a divergence, and makes the script fail unless it is below `limit`. */
export function report(what: string, value: number, limit: number): void {
  const holds = value < limit;
  console.log(
    `${holds ? 'ok    ' : 'FAILED'}  ${what}: KL ${value.toExponential(1)} (limit ${limit})`,
  );
  if (!holds) process.exitCode = 1;
}
