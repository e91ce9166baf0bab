// What the header of a GGUF model says about the keys and values that llama.cpp keeps for it.

import { MAX_HEAD_DIM, MAX_POSITION } from '../device/dtype';
import * as check from '../util/check';
import { expected, messageOf, MetalKVError, show } from '../util/errors';
import { type InputFile, withInputFile } from '../util/io/file';

interface Architecture {
  /** Whether llama.cpp's converter moves the two values that RoPE turns together next to each other. */
  readonly interleavedKeys: boolean;
  /** If it can have a sliding window: every this many layers one is full, unless the file says. */
  readonly slidingPeriod?: number;
}

/**
 * A wrong order of values gives no error, only nonsense. So an architecture is listed only once
 * scripts/peers/llama-fixtures.ts has recorded it, and test/llama holds it against mlx-lm.
 */
const ARCHITECTURES = new Map<string, Architecture>([
  ['gemma3', { interleavedKeys: false, slidingPeriod: 6 }],
  ['granite', { interleavedKeys: true }],
  ['llama', { interleavedKeys: true }],
  ['qwen2', { interleavedKeys: false }],
  ['qwen3', { interleavedKeys: false }],
  ['qwen3moe', { interleavedKeys: false }],
  ['smollm3', { interleavedKeys: true }],
]);

// Several times those of any model of these architectures.
export const MAX_HEADER_BYTES = 24 * 2 ** 20;
const MAX_LAYERS = 512;
const MAX_HEADS = 4096;

/** The library asks for more when it comes this near to the end of what it has. */
const READ_AHEAD_BYTES = 2 ** 19;

export interface GgufLayer {
  readonly kvHeads: number;
  readonly headDim: number;
  readonly valueDim: number;
  readonly window?: number;
}

export interface GgufModel {
  readonly path: string;
  readonly interleavedKeys: boolean;
  /** The number of token ids. */
  readonly vocabulary: number;
  readonly layers: readonly GgufLayer[];
  /** The layers in each of llama.cpp's caches: the full ones, and then any that slide. */
  readonly caches: readonly (readonly number[])[];
}

export type Metadata = Readonly<Record<string, unknown>>;

/** A GGUF, or at least its start. */
export type GgufBytes = Pick<InputFile, 'path' | 'size' | 'readInto'>;

/** Reads only the header. An architecture that is not listed above is `ERR_UNSUPPORTED`. */
export function readGguf(path: string, signal?: AbortSignal): Promise<GgufModel> {
  return withInputFile(path, (file) =>
    readGgufHeader(file, (metadata) => describeModel(path, metadata), signal),
  );
}

/** What `describe` makes of the header. A value that it refuses as wrong means that the file is corrupt. */
export async function readGgufHeader<T>(
  file: GgufBytes,
  describe: (metadata: Metadata) => T,
  signal?: AbortSignal,
): Promise<T> {
  try {
    return describe(await readMetadata(file, signal));
  } catch (cause) {
    signal?.throwIfAborted();
    const code = cause instanceof MetalKVError ? cause.code : undefined;
    if (code === 'ERR_IO' || code === 'ERR_UNSUPPORTED') throw cause;
    const message = `Cannot load '${file.path}' as a GGUF model: ${messageOf(cause)}`;
    throw new MetalKVError('ERR_CORRUPT', message, { cause });
  }
}

/**
 * The library takes a path that looks like a URL for one, and reads zeros past the end of a file. So
 * it never sees the path: its requests for ranges are answered here, from the open file.
 */
async function readMetadata(file: GgufBytes, signal?: AbortSignal): Promise<Metadata> {
  // eslint-disable-next-line @typescript-eslint/no-require-imports -- only conversions need it
  const { gguf } = require('@huggingface/gguf') as typeof import('@huggingface/gguf');
  const cutShort = new Error('it is cut short or damaged: its header goes on past its end');
  const readRange: typeof fetch = async (_, request) => {
    signal?.throwIfAborted();
    const { Range } = request?.headers as { Range: string };
    const [start, last] = Range.replace('bytes=', '').split('-').map(Number);
    if (start > file.size + READ_AHEAD_BYTES) throw cutShort;
    if (start > MAX_HEADER_BYTES) throw new Error(`its header is over ${MAX_HEADER_BYTES} bytes`);
    const bytes = new Uint8Array(Math.max(0, Math.min(last + 1, file.size) - start));
    await file.readInto(bytes, start);
    return new Response(bytes);
  };
  const { metadata, tensorInfoByteRange } = await gguf('https://gguf.invalid', {
    fetch: readRange,
  });
  if (tensorInfoByteRange[1] > file.size) throw cutShort;
  return { ...metadata };
}

/** The names of the keys, and their defaults, are those of llama.cpp's llama-model.cpp. */
function describeModel(path: string, metadata: Metadata): GgufModel {
  const name = check.string('general.architecture', metadata['general.architecture']);
  const refuse = (what: string): MetalKVError =>
    new MetalKVError('ERR_UNSUPPORTED', `Cannot convert the states of '${path}': ${what}`);
  const architecture = ARCHITECTURES.get(name);
  if (!architecture) {
    const known = [...ARCHITECTURES.keys()].join(', ');
    throw refuse(
      `its architecture is ${show(name)}, and the order of values is known for ${known}`,
    );
  }

  /** A list has a number for each layer. */
  const integer = (key: string, most: number, fallback?: number, layer = 0): number => {
    const value = metadata[`${name}.${key}`] ?? fallback;
    return check.integer(`${name}.${key}`, Array.isArray(value) ? value[layer] : value, 1, most);
  };
  const heads = (layer: number): number =>
    integer('attention.head_count', MAX_HEADS, undefined, layer);
  const usualDim = Math.floor(integer('embedding_length', MAX_POSITION) / heads(0));
  const [headDim, valueDim] = ['attention.key_length', 'attention.value_length'].map((key) => {
    const dim = integer(key, MAX_HEAD_DIM, usualDim);
    if (dim % 2 === 0) return dim;
    throw expected(`${name}.${key}`, 'an even number', dim);
  });
  const { interleavedKeys, slidingPeriod } = architecture;
  if (interleavedKeys && integer('rope.dimension_count', MAX_HEAD_DIM, headDim) !== headDim) {
    throw refuse('RoPE turns only a part of each key');
  }

  const hasWindow = slidingPeriod && metadata[`${name}.attention.sliding_window`];
  const window = hasWindow ? integer('attention.sliding_window', MAX_POSITION) : undefined;
  const slides = (layer: number): boolean => {
    if (!hasWindow) return false;
    const key = `${name}.attention.sliding_window_pattern`;
    const pattern = metadata[key] ?? slidingPeriod;
    if (Array.isArray(pattern)) return Boolean(pattern[layer]);
    const period = check.integer(key, pattern);
    return period === 0 || (layer + 1) % period !== 0;
  };
  const numbers = Array.from({ length: integer('block_count', MAX_LAYERS) }, (_, layer) => layer);
  const layers = numbers.map((layer) => ({
    kvHeads: integer('attention.head_count_kv', MAX_HEADS, heads(layer), layer),
    headDim,
    valueDim,
    window: slides(layer) ? window : undefined,
  }));
  const full = numbers.filter((layer) => !slides(layer));
  const tokens = metadata['tokenizer.ggml.tokens'];
  return {
    path,
    interleavedKeys,
    vocabulary: Array.isArray(tokens) ? tokens.length : integer('vocab_size', MAX_POSITION),
    layers,
    caches: hasWindow ? [full, numbers.filter(slides)] : [full],
  };
}
