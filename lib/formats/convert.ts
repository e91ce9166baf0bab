// From a file of any format to one of any other, with no device and in a bounded amount of memory.

import type { FileHandle } from 'node:fs/promises';
import type { FloatType } from '../device/dtype';
import { type GgufModel, readGguf } from '../models/gguf';
import * as check from '../util/check';
import { expected, MetalKVError } from '../util/errors';
import { type InputFile, withInputFile } from '../util/io/file';
import { publishFile } from '../util/io/publish';
import { isCacheFile } from './cache-file/manifest';
import { openCacheFile } from './cache-file/open';
import { cacheFileWriter } from './cache-file/save';
import { type Contents, leavesOf, watched } from './contents';
import { layoutLike, stateWriter } from './llama/export';
import { type FileOptions, modeFrom, refuseOverwriting } from './llama/files';
import { contentsOfState } from './llama/import';
import { StateReader } from './llama/state-reader';
import type { MlxLayout } from './mlx/layout';
import { openMlxFile } from './mlx/load';
import { mlxFileWriter } from './mlx/save';
import { looksLikeSafetensors, parseJson, readHeader } from './safetensors';
import { fileSource } from './source';

export const FORMATS = ['llama', 'mlx', 'metal-kv'] as const;

export type Format = (typeof FORMATS)[number];

/** In the metadata of the formats that have no place for tokens, a JSON list of them. */
const TOKENS_KEY = 'tokens';

export interface ConvertOptions extends FileOptions {
  readonly to: Format;
  /** Added to the input's. */
  readonly metadata: Record<string, string>;
  /** In place of the input's. */
  readonly tokens?: number[];
  // For a llama.cpp state, as in `importLlamaState` and `exportLlamaState`.
  readonly model?: string;
  readonly like?: string;
  readonly dtype?: FloatType;
  readonly rotated: boolean;
  // As in `saveMlxPromptCache`.
  readonly mlxLm?: MlxLayout;
  readonly chunked?: boolean;
}

export interface Converted {
  from: Format;
  to: Format;
  layers: number;
  /** The length of each row. */
  rowOffsets: number[];
  /** The size of the output. */
  byteLength: number;
}

interface Opened {
  readonly contents: Contents;
  readonly metadata: Record<string, string>;
}

/** The output appears whole or not at all, and is never the input or the model. */
export function convertFile(
  input: string,
  output: string,
  options: ConvertOptions,
): Promise<Converted> {
  const { to, signal, onProgress } = options;
  return withInputFile(input, async (file) => {
    await refuseOverwriting([file], output);
    if (options.model)
      await withInputFile(options.model, (gguf) => refuseOverwriting([gguf], output));
    let model: Promise<GgufModel> | undefined;
    const getModel = (): Promise<GgufModel> => {
      if (options.model) return (model ??= readGguf(options.model, signal));
      throw lacking("the model's GGUF", '--model');
    };

    const from = await formatOf(file);
    if (options.dtype && from !== 'llama') {
      const message = `--dtype is for a llama.cpp state, and '${input}' is a file of ${from}`;
      throw new MetalKVError('ERR_INVALID_ARGUMENT', message);
    }
    const opened = await open(from, file, getModel, options);
    const contents = watched(opened.contents, { signal, onProgress, file });
    const layers = leavesOf(contents.layers);
    const rowOffsets = layers[0].fills.map(({ length }) => length);
    if (options.tokens && rowOffsets.some((length) => length !== options.tokens?.length)) {
      const what = `${rowOffsets.join(' and ')}, as the input has,`;
      throw expected('the number of tokens', what, options.tokens.length);
    }
    const metadata = { ...opened.metadata, ...options.metadata, ...metadataOf(options.tokens) };
    const write = await writerOf({ contents, metadata }, getModel, options);
    const { size } = await publishFile(
      output,
      (handle) => write(handle).then(() => handle.stat()),
      {
        mode: modeFrom([file]),
        signal,
      },
    );
    return { from, to, layers: layers.length, rowOffsets, byteLength: size };
  });
}

export function parseTokens(name: string, json: string): number[] {
  return check.list(name, parseJson(name, json), check.integer);
}

function metadataOf(tokens: number[] | undefined): Record<string, string> {
  return tokens?.length ? { [TOKENS_KEY]: JSON.stringify(tokens) } : {};
}

function lacking(what: string, option: string): MetalKVError {
  return new MetalKVError(
    'ERR_INVALID_ARGUMENT',
    `A llama.cpp state needs ${what}: give ${option}`,
  );
}

/** A llama.cpp state need not have a header, so any file that is not safetensors is taken for one. */
async function formatOf(file: InputFile): Promise<Format> {
  const start = new Uint8Array(9);
  await fileSource(file).read(start);
  if (!looksLikeSafetensors(start)) return 'llama';
  return isCacheFile(await readHeader(fileSource(file))) ? 'metal-kv' : 'mlx';
}

async function open(
  format: Format,
  file: InputFile,
  getModel: () => Promise<GgufModel>,
  options: ConvertOptions,
): Promise<Opened> {
  if (format === 'metal-kv') return openCacheFile(file, options.signal);
  if (format === 'mlx') return openMlxFile(file);
  const reader = await StateReader.open(file, `'${file.path}'`, options.signal);
  const { contents, tokens } = await contentsOfState(reader, await getModel(), options);
  return { contents, metadata: metadataOf(tokens) };
}

async function writerOf(
  { contents, metadata }: Opened,
  getModel: () => Promise<GgufModel>,
  { to, like, rotated, mlxLm, chunked, signal }: ConvertOptions,
): Promise<(file: FileHandle) => Promise<void>> {
  if (to === 'metal-kv') return cacheFileWriter(contents, metadata);
  if (to === 'mlx') return mlxFileWriter(contents, { metadata, mlxLm, chunked });
  const model = await getModel();
  if (!(TOKENS_KEY in metadata)) throw lacking('tokens, and the input has none', '--tokens');
  const tokens = parseTokens('the tokens in the metadata', metadata[TOKENS_KEY]);
  const layout = await layoutLike(like, model, signal);
  return stateWriter(contents, model, { layout, tokens, rotated });
}
