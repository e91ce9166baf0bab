// The tests of the examples run under node:test, because ONNX Runtime refuses the typed arrays of
// jest's realm. Those in this folder need no model download: `npm run test:examples` runs them.

import assert from 'node:assert/strict';
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdtempSync, rmSync } from 'node:fs';
import { createRequire } from 'node:module';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { after, test } from 'node:test';
import { setTimeout } from 'node:timers/promises';
import { EXAMPLE } from '../../scripts/setup-examples';
import { BACKENDS, openBackend, simulator } from '../support/devices';

process.env.ORT_DISABLE_TELEMETRY = '1';

/** Loads the CommonJS build of one of the example's dependencies. The server loads the ESM one. */
export const requireFromExample = createRequire(join(EXAMPLE, 'package.json'));

export const SYSTEM = {
  role: 'system',
  content: 'You are a helpful AI assistant named SmolLM, trained by Hugging Face',
};

export const user = (content) => ({ role: 'user', content });
export const assistant = (content) => ({ role: 'assistant', content });
export const cachedOf = ({ usage }) => usage.prompt_tokens_details.cached_tokens;
export const textOf = ({ choices }) => choices[0].message.content;

const root = mkdtempSync(join(tmpdir(), 'metal-kv-test-'));
after(() => rmSync(root, { recursive: true, force: true }));

/** An empty folder that is removed when the tests of the file are over. */
export const scratchFolder = () => mkdtempSync(join(root, 'store-'));

/** A test on each backend. `body` gets a device, which must be empty when it ends. */
export function testBackends(name, body, options = {}) {
  for (const backend of BACKENDS) {
    test(`${name} (${backend})`, async () => {
      using device = openBackend(backend, options);
      await body(device);
      device.synchronize();
      assert.equal(device.memory().usedBytes, 0);
      assert.deepEqual(simulator?.violations() ?? [], []);
    });
  }
}

/** The tokens that a model picks for a prompt, one step at a time and with no scheduler. */
export async function decodeAlone(model, device, prompt, count, storage = undefined) {
  using cache = model.newCache(device, storage);
  const tokens = [];
  /** How far each token was ahead of the next best. */
  const leads = [];
  for (let input = prompt; tokens.length < count; input = tokens.slice(-1)) {
    const [logits] = await forward(model, cache, [input], [input.length - 1]);
    const [second, best] = logits.toSorted().subarray(-2);
    tokens.push(logits.indexOf(best));
    leads.push(best - second);
  }
  return { tokens, leads };
}

/** One step, with these tokens for each row. By default all of them are sampled. */
export async function forward(model, cache, rows, sampled = [...rows.flat().keys()]) {
  const tokens = rows.flat();
  using workspace = model.newWorkspace(cache.device, tokens.length);
  using step = cache.beginStep({ lengths: rows.map(({ length }) => length) });
  const logits = await model.forward(cache, { step, workspace, tokens, sampled });
  step.commit();
  return logits;
}

/** The example server in a process of its own, and the openai client for it. */
export class TestServer {
  client;
  #child;
  #args;

  constructor(args) {
    this.#args = ['--store', scratchFolder(), '--port', '0', ...args];
  }

  async start() {
    const { OpenAI } = requireFromExample('openai');
    this.#child = spawn(process.execPath, ['--import', 'tsx', 'main.ts', ...this.#args], {
      cwd: EXAMPLE,
      stdio: ['ignore', 'pipe', 'inherit'],
    });
    for await (const line of createInterface(this.#child.stdout)) {
      const [, baseURL] = /^Listening on (http:\/\/127\.0\.0\.1:\d+\/v1)$/.exec(line) ?? [];
      if (!baseURL) continue;
      this.client = new OpenAI({ baseURL, apiKey: 'unused', maxRetries: 0 });
      return this;
    }
    throw new Error('The server did not start');
  }

  async stop() {
    if (this.#child.kill('SIGTERM')) await once(this.#child, 'exit');
    assert.equal(this.#child.exitCode, 0);
  }

  [Symbol.asyncDispose] = () => this.stop();

  urlOf = (path) => new URL(path, this.client.baseURL);

  create = (messages, more = {}, options = {}) =>
    this.client.chat.completions.create(this.#request(messages, more), options);

  /** The client's own helper puts the chunks together, and throws if one lacks anything. */
  stream = async (messages, more = {}) => {
    const request = this.#request(messages, { stream_options: { include_usage: true }, ...more });
    const pieces = [];
    const chunks = this.client.chat.completions.stream(request);
    chunks.on('content', (piece) => pieces.push(piece));
    return { ...(await chunks.finalChatCompletion()), pieces };
  };

  /** The metrics, once no request is running and nothing waits to be written. */
  settledMetrics = async () => {
    for (;;) {
      const page = await (await fetch(this.urlOf('/metrics'))).text();
      const samples = [...page.matchAll(/^([^#\s]+) (\d+)$/gm)];
      const metrics = Object.fromEntries(samples.map(([, name, value]) => [name, Number(value)]));
      if (metrics.chat_requests_pending + metrics.metal_kv_store_queued === 0) return metrics;
      await setTimeout(50);
    }
  };

  #request(messages, more) {
    return { model: 'any', messages, temperature: 0, max_tokens: 12, ...more };
  }
}
