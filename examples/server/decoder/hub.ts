// Finds a model's files: in a folder, or on Hugging Face, from where they are downloaded once.

import { createWriteStream, existsSync, mkdirSync, mkdtempSync, renameSync, rmSync } from 'node:fs';
import { homedir } from 'node:os';
import { dirname, join } from 'node:path';
import { pipeline } from 'node:stream/promises';

import { downloadFile, HubApiError, type ListFileEntry, listFiles } from '@huggingface/hub';

import { readConfig } from './config.ts';
import { INDEX_FILE, weightFiles } from './safetensors.ts';

export const DEFAULT_MODEL = 'HuggingFaceTB/SmolLM2-135M-Instruct';

const MODEL_NAME = /^\w[\w.-]*\/\w[\w.-]*$/;
const OPTIONAL_FILES = ['generation_config.json', 'chat_template.jinja', INDEX_FILE];

/** The folder of `model`, which is a path or a name such as `owner/model`. */
export async function findModel(model: string, revision = 'main'): Promise<string> {
  if (existsSync(model)) return model;
  if (!MODEL_NAME.test(model)) {
    throw new Error(`"${model}" is neither a folder nor a model's name, such as ${DEFAULT_MODEL}`);
  }
  const name = revision === 'main' ? model : `${model}@${encodeURIComponent(revision)}`;
  const folder = join(cacheFolder(), 'metal-kv', 'models', name);
  if (!existsSync(folder)) await fillAtomically(folder, (to) => downloadModel(model, revision, to));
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

async function downloadModel(repo: string, revision: string, folder: string): Promise<void> {
  const { HF_ENDPOINT, HF_TOKEN } = process.env;
  const hubUrl = (HF_ENDPOINT || 'https://huggingface.co').replace(/\/+$/, '');
  const source = { repo, revision, hubUrl, accessToken: HF_TOKEN || undefined };
  const listed = new Map<string, ListFileEntry>();
  await explained(`${repo} from ${hubUrl}`, async () => {
    for await (const file of listFiles(source)) listed.set(file.path, file);
  });

  const download = (path: string) =>
    explained(`${path} of ${repo}`, async () => {
      const file = listed.get(path);
      if (!file) throw new Error('the model has no such file');
      // With what the listing told, the library makes no second request to learn it.
      const url = `${hubUrl}/${repo}/resolve/${encodeURIComponent(revision)}/${path}`;
      const downloadInfo = { url, size: file.size, etag: file.oid ?? '' };
      const blob = (await downloadFile({ ...source, path, downloadInfo })) as Blob;
      const chunks = withProgress(path, blob.stream(), file.size);
      await pipeline(chunks, createWriteStream(join(folder, path)));
    });

  await download('config.json');
  readConfig(folder); // Refuses a model that cannot run before its weights are fetched.
  for (const path of OPTIONAL_FILES) if (listed.has(path)) await download(path);
  for (const path of ['tokenizer.json', 'tokenizer_config.json', ...weightFiles(folder)]) {
    await download(path);
  }
}

/** Runs a part of a download, and says in its error which part that was. */
async function explained(what: string, work: () => Promise<void>): Promise<void> {
  try {
    await work();
  } catch (error) {
    // The library ends a refused stream with a string, and fetch keeps the reason in `cause`.
    const reason = error instanceof Error ? ((error.cause ?? error) as Error).message : error;
    const hint = '. Check the name; a gated model needs HF_TOKEN';
    const refused = typeof error === 'string' || error instanceof HubApiError;
    throw new Error(`Cannot download ${what}: ${reason}${refused ? hint : ''}`, { cause: error });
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
    stderr.write(`Downloading ${file}: ${size(received)} of ${size(total)}${end}`);
    reported = received;
  };
  for await (const chunk of chunks) {
    received += chunk.length;
    if (received - reported >= step) report(stderr.isTTY ? '\r' : '\n');
    yield chunk;
  }
  report('\n');
}
