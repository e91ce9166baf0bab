// The real node-llama-cpp on tiny models, and a prefix cache to put in front of it.

import assert from 'node:assert/strict';
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { test } from 'node:test';
import { DiskStore, PrefixCache } from '../../dist';
import { withPrefixCache } from '../../dist/node-llama-cpp';
import { openBackend } from '../support/devices';

export const peer = import('node-llama-cpp');
const llama = peer.then(({ getLlama }) =>
  getLlama({ gpu: false, build: 'never', maxThreads: 2, logger() {} }),
);

export const ggufOf = (name: string) => join(__dirname, '../fixtures/gguf', `${name}.gguf`);

/** Tokens that differ from those of other seeds in the first place already. */
export function tokensOf(count: number, seed: number): number[] {
  let state = seed + 1;
  const next = () => 40 + ((state = (state * 48271) % 2147483647) % 90);
  return [140 + seed, ...Array.from({ length: count - 1 }, next)];
}

/** Evaluates the rest of `prompt`, in batches that end at `stops`, and gives the next logits. */
export async function finish(sequence, prompt: number[], stops: number[] = []) {
  for (const stop of [...stops, prompt.length - 1]) {
    await sequence.evaluateWithoutGeneratingNewTokens(prompt.slice(sequence.nextTokenIndex, stop));
  }
  const last = [prompt.at(-1), { generateNext: { logits: true } }];
  const [{ next }] = await sequence.controlledEvaluate([last]);
  assert.deepEqual(sequence.contextTokens, prompt);
  return Float32Array.from({ length: next.logits.size }, (_, token) => next.logits.get(token));
}

/** Runs a prompt as a chat session does. `reused` is how many of its tokens were not evaluated. */
export async function ask(sequence, prompt: number[]) {
  await sequence.adaptStateToTokens(prompt.slice(0, -1), false);
  return { reused: sequence.nextTokenIndex, logits: await finish(sequence, prompt) };
}

export function largestDifference(a: Float32Array, b: Float32Array): number {
  return Math.max(...a.map((logit, token) => Math.abs(logit - b[token])));
}

/** Batches of other sizes round differently. A wrong state is off by far more. */
export const ROUNDING = 0.01;

export async function assertAsIfCold(context, prompt: number[], logits: Float32Array) {
  await using plain = context.getSequence();
  const difference = largestDifference(logits, await finish(plain, prompt));
  assert.ok(difference < ROUNDING, `The logits are off by ${difference}`);
}

/** What one test opens. A test ends by checking that nothing leaked, and that nothing went wrong. */
export class Rig {
  readonly folder = mkdtempSync(join(tmpdir(), 'metal-kv-test-'));
  /** What `onError` was told. A test that expects errors takes them out. */
  readonly errors = [];
  /** What `onRestore` was told. */
  readonly restores = [];
  readonly device;
  prefixes: PrefixCache;
  /** Held, because a model cannot be disposed once a context of it has been collected. */
  readonly #contexts = [];

  constructor(backend: string, deviceOptions = {}) {
    this.device = openBackend(backend, deviceOptions);
    this.prefixes = new PrefixCache(this.device, { maxBytes: 2 ** 26, namespace: 'test' });
  }

  /** Puts an empty cache in the place of `prefixes`, by default on the same directory. */
  async restart(
    store = new DiskStore({ directory: join(this.folder, 'store'), maxBytes: 2 ** 28 }),
  ) {
    if (!this.prefixes.disposed) await this.prefixes.flush();
    this.prefixes.dispose();
    this.prefixes = new PrefixCache(this.device, { maxBytes: 2 ** 26, namespace: 'test', store });
  }

  async context(name: string, options = {}, modelOptions = {}) {
    const model = await (await llama).loadModel({ modelPath: ggufOf(name), ...modelOptions });
    const usual = { contextSize: 512, sequences: 6, threads: 1, ignoreMemorySafetyChecks: true };
    this.#contexts.push(await model.createContext({ ...usual, ...options }));
    return this.#contexts.at(-1);
  }

  /** A new sequence with the cache. */
  cached(context, options = {}, sequenceOptions = {}) {
    return withPrefixCache(context.getSequence(sequenceOptions), this.prefixes, {
      onError: (error) => this.errors.push(error),
      onRestore: (...told) => this.restores.push(told),
      ...options,
    });
  }

  /** Runs a prompt in a new sequence with the cache, which is then disposed. */
  async askOnce(context, prompt: number[], options = {}) {
    await using sequence = await this.cached(context, options);
    return await ask(sequence, prompt);
  }

  async [Symbol.asyncDispose]() {
    for (const { model } of this.#contexts) await model.dispose();
    if (!this.prefixes.disposed) await this.prefixes.flush();
    this.prefixes.dispose();
    this.device.synchronize();
    const { usedBytes } = this.device.memory();
    this.device.dispose();
    rmSync(this.folder, { recursive: true });
    assert.deepEqual({ errors: this.errors, usedBytes }, { errors: [], usedBytes: 0 });
  }
}

export function rigTest(name: string, body: (rig: Rig) => Promise<void>, backend = 'cpu') {
  test(name, { timeout: 120_000 }, async () => {
    await using rig = new Rig(backend);
    await body(rig);
  });
}
