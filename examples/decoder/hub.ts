// Finds a model's files: in a folder, or on Hugging Face, from where they are downloaded once.

import { createWriteStream, existsSync, mkdirSync, mkdtempSync, renameSync, rmSync } from 'node:fs';
import { homedir } from 'node:os';
import { dirname, join } from 'node:path';
import { pipeline } from 'node:stream/promises';

import { readConfig } from './config';
import { INDEX_FILE, weightFiles } from './safetensors';

export const DEFAULT_MODEL = 'HuggingFaceTB/SmolLM2-135M-Instruct';

const MODEL_NAME = /^\w[\w.-]*\/\w[\w.-]*$/;
const OPTIONAL_FILES = ['generation_config.json', 'chat_template.jinja', INDEX_FILE];

/** The folder of `model`, which is a path or a name such as `owner/model`. */
export async function findModel(model: string): Promise<string> {
  if (existsSync(model)) return model;
  if (!MODEL_NAME.test(model)) {
    throw new Error(`"${model}" is neither a folder nor a model's name, such as ${DEFAULT_MODEL}`);
  }
  const folder = join(cacheFolder(), 'metal-kv', 'models', model);
  if (!existsSync(folder)) await fillAtomically(folder, (to) => downloadModel(model, to));
  return folder;
}

function cacheFolder(): string {
  const usual = process.platform === 'darwin' ? 'Library/Caches' : '.cache';
  return process.env.XDG_CACHE_HOME || join(homedir(), usual);
}

/** `folder` appears whole or not at all, so one that exists needs no check and no network. */
async function fillAtomically(folder: string, fill: (to: string) => Promise<void>): Promise<void> {
  mkdirSync(dirname(folder), { recursive: true });
  const partial = mkdtempSync(`${folder}.partial-`);
  const discard = () => rmSync(partial, { recursive: true, force: true });
  const interrupt = (signal: NodeJS.Signals) => {
    discard();
    process.kill(process.pid, signal);
  };
  process.once('SIGINT', interrupt).once('SIGTERM', interrupt);
  try {
    await fill(partial);
    // Another process may have finished first.
    if (!existsSync(folder)) renameSync(partial, folder);
  } finally {
    process.off('SIGINT', interrupt).off('SIGTERM', interrupt);
    discard();
  }
}

async function downloadModel(model: string, folder: string): Promise<void> {
  await download(model, 'config.json', folder);
  readConfig(folder); // Refuses a model that cannot run before its weights are fetched.
  for (const file of OPTIONAL_FILES) await download(model, file, folder);
  for (const file of ['tokenizer.json', 'tokenizer_config.json', ...weightFiles(folder)]) {
    await download(model, file, folder);
  }
}

async function download(model: string, file: string, folder: string): Promise<void> {
  const { HF_ENDPOINT, HF_TOKEN } = process.env;
  const endpoint = (HF_ENDPOINT || 'https://huggingface.co').replace(/\/+$/, '');
  const url = `${endpoint}/${model}/resolve/main/${file}`;
  try {
    const headers = new Headers(HF_TOKEN ? { authorization: `Bearer ${HF_TOKEN}` } : {});
    const response = await fetch(url, { headers });
    if (!response.ok || !response.body) {
      await response.body?.cancel();
      if (response.status === 404 && OPTIONAL_FILES.includes(file)) return;
      const hint = response.status < 500 ? '. Check the name; a gated model needs HF_TOKEN' : '';
      throw new Error(`status ${response.status}${hint}`);
    }
    const total = Number(response.headers.get('content-length'));
    await pipeline(withProgress(file, response.body, total), createWriteStream(join(folder, file)));
  } catch (error) {
    const { message, cause } = error as Error & { cause?: Error };
    throw new Error(`Cannot download ${url}: ${cause?.message || message}`, { cause: error });
  }
}

/** Reports on stderr: in place on a terminal, and otherwise a line for each 64 MB. */
async function* withProgress(file: string, chunks: AsyncIterable<Uint8Array>, total: number) {
  const { stderr } = process;
  const size = (bytes: number) =>
    bytes < 1e6 ? `${(bytes / 1e3).toFixed(1)} kB` : `${(bytes / 1e6).toFixed(1)} MB`;
  const step = stderr.isTTY ? 1e6 : 64e6;
  let received = 0;
  let reported = 0;
  const report = (end: string) => {
    const amount = size(received) + (total >= received ? ` of ${size(total)}` : '');
    stderr.write(`Downloading ${file}: ${amount}${end}`);
    reported = received;
  };
  for await (const chunk of chunks) {
    received += chunk.length;
    if (received - reported >= step) report(stderr.isTTY ? '\r' : '\n');
    yield chunk;
  }
  report('\n');
}
