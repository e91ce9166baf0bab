import { types } from 'node:util';
import type { KVCache } from '../../caches/kv-cache';
import type { ModelCache } from '../../caches/model-cache';
import { contextOf, type Device } from '../../device/device';
import { FLOAT_TYPES, type FloatType } from '../../device/dtype';
import { type GgufModel, readGguf } from '../../models/gguf';
import type { PlaneRange } from '../../sequence/transfer';
import * as check from '../../util/check';
import { filePath, type InputFile, withInputFile } from '../../util/io/file';
import { rotatingBuffers } from '../../util/io/pacing';
import {
  cacheOf,
  type Contents,
  describe,
  type LayerContents,
  partsOf,
  watched,
} from '../contents';
import { checkLayout, encodingsOf, type LayerEncoding } from './encodings';
import { checkFileOptions, FILE_OPTIONS, type FileOptions } from './files';
import { SIDES } from './layout';
import { StateReader } from './state-reader';
import { needsNoTranslation, rowBytesOf, rowsToTokens } from './translate';

/** The options that `importLlamaState` and `exportLlamaState` share. */
export interface LlamaStateOptions extends FileOptions {
  /** The path of the model's GGUF. Only its header is read. */
  model: string | URL;
  /**
   * Whether llama.cpp rotates quantized keys and values. Default true. It counts only for a state
   * before version 4, which does not say.
   */
  rotated?: boolean | undefined;
}

/** The options of `importLlamaState`. */
export interface LlamaImportOptions extends LlamaStateOptions {
  /** How the cache stores values. By default as the state does, or as `'f16'` if that is quantized. */
  dtype?: FloatType | undefined;
}

/** What a llama.cpp state held. */
export interface ImportedLlamaState {
  /** A `KVCache` for each layer, with one row. The caller disposes it. */
  cache: ModelCache<KVCache>;
  /** The token at each position. Empty if the state has none, as one taken from memory. */
  tokens: number[];
}

/** @internal */
export const STATE_OPTIONS = ['model', 'rotated', ...FILE_OPTIONS] as const;

/**
 * Loads a sequence state that llama.cpp saved, as a cache with Hugging Face's order of values. It
 * gives all or nothing. A model whose order is not known is `ERR_UNSUPPORTED`.
 *
 * @example
 * ```ts
 * const imported = await importLlamaState(device, 'chat.bin', { model: 'model.gguf' });
 * console.log(imported.cache.offset === imported.tokens.length); // true
 * ```
 */
export async function importLlamaState(
  device: Device,
  state: string | URL | Uint8Array,
  options: LlamaImportOptions,
): Promise<ImportedLlamaState> {
  contextOf(device);
  const given = check.options('options', options, [...STATE_OPTIONS, 'dtype']);
  const { signal, onProgress } = checkFileOptions(given);
  const rotated = check.boolean('rotated', given.rotated ?? true);
  const dtype =
    given.dtype === undefined ? undefined : check.oneOf('dtype', given.dtype, FLOAT_TYPES);
  const modelPath = filePath('model', given.model);

  return withState('state', state, signal, async (reader, file) => {
    const model = await readGguf(modelPath, signal);
    const { contents, tokens } = await contentsOfState(reader, model, { rotated, dtype });
    const cache = await cacheOf(device, watched(contents, { signal, onProgress, file }));
    return { cache: cache as ModelCache<KVCache>, tokens };
  });
}

/** @internal Opens the argument `name`, a path or bytes, for as long as `use` runs. */
export async function withState<T>(
  name: string,
  state: unknown,
  signal: AbortSignal | undefined,
  use: (reader: StateReader, file?: InputFile) => Promise<T>,
): Promise<T> {
  if (types.isUint8Array(state)) {
    const readInto = (target: Uint8Array, at: number): Promise<void> =>
      Promise.resolve(target.set(state.subarray(at, at + target.length)));
    return use(await StateReader.open({ size: state.length, readInto }, 'the bytes', signal));
  }
  return withInputFile(filePath(name, state), async (file) =>
    use(await StateReader.open(file, `'${file.path}'`, signal), file),
  );
}

/** @internal A state's keys and values, as a cache of ours would hold them. */
export async function contentsOfState(
  reader: StateReader,
  model: GgufModel,
  { rotated, dtype }: { rotated: boolean; dtype?: FloatType },
): Promise<{ contents: Contents; tokens: number[] }> {
  checkLayout(reader, model);
  const encodings = encodingsOf(reader.layout, model, rotated);
  const layers = encodings.map((encoding, i) => layerOf(reader, model, i, encoding, dtype));
  const tokens = await tokensOf(reader, model);
  const allocate = rotatingBuffers();

  async function read(ranges: readonly PlaneRange[], target: Uint8Array): Promise<void> {
    // No row is more than twice as large as its token.
    const scratch = allocate(2 * target.length);
    for (const [range, part] of partsOf(ranges, target)) {
      const side = SIDES[range.plane];
      const { cache, layer, [side]: encoding } = encodings[range.layer];
      const plane = layers[range.layer].spec.planes[range.plane];
      const { start, end } = range;
      const rows = needsNoTranslation(encoding, plane)
        ? part
        : scratch.subarray(0, (end - start) * rowBytesOf(encoding, plane));
      await reader.readRows({ cache, side, layer, start, end }, rows);
      if (rows !== part) rowsToTokens(encoding, plane, rows, part);
    }
  }

  return { contents: { layers, read }, tokens };
}

function layerOf(
  reader: StateReader,
  model: GgufModel,
  number: number,
  encoding: LayerEncoding,
  wanted: FloatType | undefined,
): LayerContents {
  const [dtype, valueDtype] = SIDES.map(
    (side) => wanted ?? FLOAT_TYPES.find((name) => name === encoding[side].type.name) ?? 'f16',
  );
  const layer = describe({ kind: 'kv', options: { ...model.layers[number], dtype, valueDtype } });
  const { retention } = layer.spec;
  const length = reader.ranges[0].end;
  const { start, end } = reader.ranges[encoding.cache];
  const needed = retention.oldestNeededAt(length);
  if (start > needed || end !== length) {
    const has = `layer ${number} holds positions ${start} to ${end - 1}`;
    throw reader.refusal(`${has}, and needs ${needed} to ${length - 1} to go on`);
  }
  return { ...layer, fills: [{ length, oldest: Math.max(start, retention.oldestAt(length)) }] };
}

async function tokensOf(reader: StateReader, { path, vocabulary }: GgufModel): Promise<number[]> {
  const length = reader.ranges[0].end;
  // A program may also have saved tokens that it had yet to evaluate.
  const tokens = (await reader.readTokens()).subarray(0, length);
  if (tokens.length > 0 && tokens.length < length) {
    throw reader.refusal(`it has ${tokens.length} tokens for ${length} positions`, 'ERR_CORRUPT');
  }
  const stranger = tokens.find((token) => token < 0 || token >= vocabulary);
  if (stranger === undefined) return Array.from(tokens);
  const reason = `it has token ${stranger}, and those of '${path}' are 0 to ${vocabulary - 1}`;
  throw reader.refusal(reason, 'ERR_INCOMPATIBLE');
}
