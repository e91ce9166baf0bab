import type { FileHandle } from 'node:fs/promises';
import { type Cache, checkCache } from '../../caches/cache';
import type { Range } from '../../memory/page';
import { type GgufModel, readGguf } from '../../models/gguf';
import { DEFAULT_SLACK } from '../../models/kv';
import * as check from '../../util/check';
import { expected, MetalKVError } from '../../util/errors';
import { filePath, withInputFile } from '../../util/io/file';
import { rotatingBuffers } from '../../util/io/pacing';
import { publishFile } from '../../util/io/publish';
import {
  assertInDecoderOrder,
  type Contents,
  heldBy,
  type LayerContents,
  leavesOf,
  watched,
  withContentsOf,
} from '../contents';
import { MAX_ROW_BYTES } from './cache-reader';
import { checkLayout, defaultLayout, encodingsOf } from './encodings';
import { checkFileOptions, refuseOverwriting } from './files';
import { type LlamaStateOptions, STATE_OPTIONS, withState } from './import';
import { type Rows, SIDES, type StateLayout } from './layout';
import { writeStateFile } from './state-writer';
import { needsNoTranslation, tokensToRows } from './translate';

/** The options of `exportLlamaState`. */
export interface LlamaExportOptions extends LlamaStateOptions {
  /** The token at each position of the cache. */
  tokens: ArrayLike<number>;
  /**
   * Any state file that the target saved with this model, or its bytes. The export gets its version,
   * streams, types and layout. Without it: version 4, one stream, f16 and flash attention.
   */
  like?: string | URL | Uint8Array | undefined;
}

/**
 * Saves a model's cache of one row, with Hugging Face's order of values, as a state file for
 * llama.cpp. Like `saveCache` it captures the moment of the call and replaces the file atomically.
 *
 * @example
 * ```ts
 * const model = 'model.gguf';
 * const { cache, tokens } = await importLlamaState(device, 'chat.bin', { model });
 * await exportLlamaState(cache, 'slot.bin', { model, tokens, like: 'system.bin' });
 * ```
 */
export async function exportLlamaState(
  cache: Cache,
  path: string | URL,
  options: LlamaExportOptions,
): Promise<void> {
  checkCache('cache', cache);
  const target = filePath('path', path);
  const given = check.options('options', options, [...STATE_OPTIONS, 'tokens', 'like']);
  const { signal, onProgress } = checkFileOptions(given);
  const rotated = check.boolean('rotated', given.rotated ?? true);
  const tokens = check.list('tokens', given.tokens, check.integer);
  const modelPath = filePath('model', given.model);

  await withContentsOf(cache, async (captured) => {
    const model = await readGguf(modelPath, signal);
    await withInputFile(modelPath, (gguf) => refuseOverwriting([gguf], target));
    const layout = await layoutLike(given.like, model, signal);
    const contents = watched(captured, { signal, onProgress });
    const write = stateWriter(contents, model, { layout, tokens, rotated });
    await publishFile(target, write, { signal });
    onProgress?.(1);
  });
}

/** @internal The layout of the state `like`, or the default if that is `undefined`. */
export async function layoutLike(
  like: unknown,
  model: GgufModel,
  signal?: AbortSignal,
): Promise<StateLayout> {
  if (like === undefined) return defaultLayout(model);
  const reader = await withState('like', like, signal, (opened) => Promise.resolve(opened));
  checkLayout(reader, model);
  if (reader.layout.version !== null) return reader.layout;
  throw reader.refusal('it was taken from memory, so it has no version to follow');
}

/** @internal Throws unless the contents fit the model. The function it gives fills an empty file. */
export function stateWriter(
  contents: Contents,
  model: GgufModel,
  { layout, tokens, rotated }: { layout: StateLayout; tokens: number[]; rotated: boolean },
): (file: FileHandle) => Promise<void> {
  const layers = leavesOf(contents.layers);
  assertInDecoderOrder(contents);
  checkShapes(layers, model);
  const formats = layout.caches.flatMap(({ keys, values }) => [...keys, ...values]);
  if (formats.some(({ rowBytes }) => rowBytes > MAX_ROW_BYTES)) {
    throw misfit(model, `a token's keys or values have over ${MAX_ROW_BYTES} bytes in a layer`);
  }
  const length = lengthOf(layers, tokens, model);
  const ranges = model.caches.map((numbers) => rangeOf(layers, model, numbers, length));
  const encodings = encodingsOf(layout, model, rotated);
  const allocate = rotatingBuffers();

  async function readRows({ cache, side, layer, start, end }: Rows, target: Uint8Array) {
    const at = { layer: model.caches[cache][layer], row: 0, plane: SIDES.indexOf(side) };
    const encoding = encodings[at.layer][side];
    const plane = layers[at.layer].spec.planes[at.plane];
    const { tokenBytes } = plane;
    const own = needsNoTranslation(encoding, plane) ? target : allocate((end - start) * tokenBytes);
    await contents.read([{ ...at, tokenBytes, start, end }], own);
    if (own !== target) tokensToRows(encoding, plane, target, own);
  }

  return (file) => writeStateFile(file, layout, { tokens, ranges, readRows });
}

function misfit({ path }: GgufModel, how: string): MetalKVError {
  return new MetalKVError('ERR_INCOMPATIBLE', `Cannot make a state of '${path}': ${how}`);
}

function checkShapes(layers: readonly LayerContents[], model: GgufModel): void {
  if (layers.length !== model.layers.length) {
    throw misfit(model, `it has ${model.layers.length} layers, and the cache ${layers.length}`);
  }
  layers.forEach(({ spec }, number) => {
    if (spec.planes.some(({ rotated }) => rotated)) {
      const message = `Cannot make a state of layer ${number}: llama.cpp cannot read a cache with rotate`;
      throw new MetalKVError('ERR_UNSUPPORTED', message);
    }
    const { kvHeads, headDim, valueDim } = model.layers[number];
    const wanted = `keys ${kvHeads}x${headDim}, values ${kvHeads}x${valueDim}`;
    const found = spec.planes.map(({ name, heads, dim }) => `${name} ${heads}x${dim}`).join(', ');
    if (found === wanted) return;
    throw misfit(model, `its layer ${number} has ${wanted}, and the cache's has ${found}`);
  });
}

function lengthOf([{ fills }]: LayerContents[], tokens: number[], model: GgufModel): number {
  if (fills.length > 1) throw misfit(model, `a state has one row, and the cache ${fills.length}`);
  const length = fills.at(0)?.length ?? 0;
  if (length === 0) throw misfit(model, 'the cache is empty');
  const { shiftedFrom } = fills[0];
  if (shiftedFrom !== undefined) {
    const why = `discard has moved the tokens from ${shiftedFrom} on, which a state cannot record`;
    throw new MetalKVError('ERR_UNSUPPORTED', `Cannot make a state: ${why}. Rewind to there`);
  }
  if (tokens.length !== length) {
    throw expected('the number of tokens', `${length}, as the cache has,`, tokens.length);
  }
  check.list('tokens', tokens, (name, id) => check.integer(name, id, 0, model.vocabulary - 1));
  return length;
}

/** What those layers all hold. Of a window's slack, only as much as llama.cpp is sure to have room for. */
function rangeOf(
  layers: readonly LayerContents[],
  model: GgufModel,
  numbers: readonly number[],
  length: number,
): Range {
  const starts = numbers.map((number) => {
    const { window = Infinity } = model.layers[number];
    const { spec, fills } = layers[number];
    const { start } = heldBy(spec, fills[0]).at(-1) as Range;
    const needed = Math.max(0, length - window);
    if (start <= needed) return Math.max(start, length - window - DEFAULT_SLACK);
    const has = `the cache's holds those from ${start} on`;
    throw misfit(model, `its layer ${number} needs the positions from ${needed} on, and ${has}`);
  });
  return { start: Math.max(0, ...starts), end: length };
}
