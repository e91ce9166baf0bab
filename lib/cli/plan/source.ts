// Finds and reads the config that the operand of `metal-kv plan` stands for.

import { existsSync } from 'node:fs';
import { readdir, readFile, stat } from 'node:fs/promises';
import { join } from 'node:path';
import type { FloatType } from '../../device/dtype';
import { type GgufBytes, MAX_HEADER_BYTES, readGgufHeader } from '../../models/gguf';
import { configOfGguf } from '../../models/gguf-config';
import { cannot, withIoErrors } from '../../util/io/errors';
import { withInputFile } from '../../util/io/file';
import { formatBytes } from '../format';

/** Far more than any config, so that naming the weights by mistake does not read them. */
const MAX_CONFIG_BYTES = 16 * 2 ** 20;

const HUB_NAME = /^\w[\w.-]*\/\w[\w.-]*$/;

export interface ConfigSource {
  /** As `ModelCache.fromConfig` takes it. */
  readonly config: object;
  /** The type that the model's cache usually has, where its kind of file names none. */
  readonly dtype?: FloatType;
}

export async function readConfig(given: string): Promise<ConfigSource> {
  if (given === '-') return configIn(await readStandardInput());
  const looksLikeFile = /\.(json|gguf)$/i.test(given);
  if (HUB_NAME.test(given) && !looksLikeFile && !existsSync(given)) {
    const command = `curl -fsSL https://huggingface.co/${given}/resolve/main/config.json | metal-kv plan -`;
    const reason = `there is no such file or folder. If it is a model on Hugging Face, run: ${command}`;
    throw cannot(
      'read',
      given,
      `${reason} (or, for a gated one: hf download ${given} config.json)`,
    );
  }
  const path = await withIoErrors('read', given, async () =>
    (await stat(given)).isDirectory() ? fileIn(given) : given,
  );
  return withInputFile(path, configIn);
}

/** A folder's config.json, or else its GGUF. */
async function fileIn(given: string): Promise<string> {
  const folder = existsSync(join(given, 'snapshots')) ? await snapshotIn(given) : given;
  const names = (await readdir(folder)).sort();
  // Of a split GGUF the first part has the header. An mmproj is only a model's image encoder.
  const gguf = names.find((name) => name.endsWith('.gguf') && !name.includes('mmproj'));
  return join(folder, gguf && !names.includes('config.json') ? gguf : 'config.json');
}

/** In the Hugging Face cache, a model's folder has a snapshot for each revision that was downloaded. */
async function snapshotIn(folder: string): Promise<string> {
  const [snapshots, main] = [join(folder, 'snapshots'), join(folder, 'refs', 'main')];
  const revisions = await readdir(snapshots);
  const wanted = existsSync(main) ? (await readFile(main, 'utf8')).trim() : undefined;
  const chosen = revisions.length === 1 ? revisions[0] : revisions.find((name) => name === wanted);
  if (chosen) return join(snapshots, chosen);
  if (existsSync(join(folder, 'config.json'))) return folder;
  throw cannot(
    'read',
    snapshots,
    `it has ${revisions.length} revisions and none is main; name the folder of one`,
  );
}

/** Stops where neither a config nor a GGUF's header can go on. */
async function readStandardInput(): Promise<GgufBytes> {
  const chunks: Buffer[] = [];
  let size = 0;
  await withIoErrors('read', '-', async () => {
    for await (const chunk of process.stdin as AsyncIterable<Buffer>) {
      chunks.push(chunk);
      if ((size += chunk.length) > MAX_HEADER_BYTES) break;
    }
  });
  const bytes = Buffer.concat(chunks);
  return {
    path: '-',
    size,
    readInto: (target, start) =>
      Promise.resolve(target.set(bytes.subarray(start, start + target.length))),
  };
}

async function configIn(file: GgufBytes): Promise<ConfigSource> {
  const start = async (length: number): Promise<Buffer> => {
    const bytes = Buffer.alloc(Math.min(length, file.size));
    await file.readInto(bytes, 0);
    return bytes;
  };
  if ((await start(4)).toString() === 'GGUF') {
    return { config: await readGgufHeader(file, configOfGguf), dtype: 'f16' };
  }
  if (file.size > MAX_CONFIG_BYTES) {
    throw cannot('read', file.path, `${formatBytes(file.size)} is too large for a config.json`);
  }
  return { config: await start(file.size) };
}
