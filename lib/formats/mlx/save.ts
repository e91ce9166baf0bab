import type { FileHandle } from 'node:fs/promises';
import { type Cache, checkCache } from '../../caches/cache';
import * as check from '../../util/check';
import { expected } from '../../util/errors';
import { filePath, writeFully } from '../../util/io/file';
import { forEachOverlapped, rotatingBuffers } from '../../util/io/pacing';
import { publishFile } from '../../util/io/publish';
import { type Contents, leavesOf, watched, withContentsOf } from '../contents';
import { checkMetadata, type SaveOptions } from '../options';
import type { TensorEntry } from '../safetensors';
import { Document } from './document';
import { Exporter } from './export';
import { type MlxLayout, Place, PREFIXES } from './layout';
import { asItsModelWants } from './models';
import { shiftEntries } from './shifts';
import { type FileParcel, fileParcelsOf, unweave } from './tokens';

/** The options of `saveMlxPromptCache`. */
export interface MlxSaveOptions extends SaveOptions {
  /** The mlx-lm that will read it: `'0.32'` (the default) or later, or `'0.31'`. Neither reads both. */
  mlxLm?: MlxLayout | undefined;
  /** Writes layers with a window as `ChunkedKVCache`, as those with a `chunkSize` always are. Default false. */
  chunked?: boolean | undefined;
}

/**
 * Saves a model's cache, or one layer, for mlx-lm's `load_prompt_cache`. Like `saveCache` it
 * captures the moment of the call and replaces the file atomically. A layer that no class of mlx-lm
 * can represent is `ERR_UNSUPPORTED`. A cache from `fromConfig` is written as mlx-lm's model of
 * that type keeps it, or refused if that model needs what the cache does not hold.
 *
 * @example
 * ```ts
 * await saveMlxPromptCache(cache, 'prompt.safetensors', { mlxLm: '0.31' });
 * ```
 */
export async function saveMlxPromptCache(
  cache: Cache,
  path: string | URL,
  options?: MlxSaveOptions,
): Promise<void> {
  checkCache('cache', cache);
  const target = filePath('path', path);
  const given = check.options('options', options, ['metadata', 'signal', 'mlxLm', 'chunked']);
  const signal = check.signal(given.signal);
  await withContentsOf(cache, (contents) =>
    publishFile(target, mlxFileWriter(watched(contents, { signal }), given), { signal }),
  );
}

/** @internal Throws unless mlx-lm can hold the contents. The function it gives fills an empty file. */
export function mlxFileWriter(
  given: Contents,
  { metadata, mlxLm = '0.32', chunked = false }: Partial<Record<keyof MlxSaveOptions, unknown>>,
): (file: FileHandle) => Promise<void> {
  const layout = check.oneOf('mlxLm', mlxLm, ['0.31', '0.32']);
  const contents = asItsModelWants(given);
  const { user } = PREFIXES[layout];
  const document = new Document(layout, [
    ...checkNestable(metadata, user),
    ...shiftEntries(contents, user),
  ]);
  const exporter = new Exporter(document, check.boolean('chunked', chunked));
  [contents.layers].flat().forEach((layer, i) => exporter.add(layer, Place.ofLayer(layout, i)));
  const header = document.header();
  const byName = new Map(header.tensors.map((tensor) => [tensor.name, tensor]));
  const entryOf = (name: string): TensorEntry => byName.get(name) as TensorEntry;
  const layers = leavesOf(contents.layers);

  function* parcels(): Generator<FileParcel> {
    for (const { layer, plane, tensors, rows } of exporter.outputs) {
      const at = { layer: layers.indexOf(layer), plane };
      for (const [row, { runs }] of rows.entries()) {
        yield* fileParcelsOf({ ...at, row }, layer.spec.planes[plane], tensors.map(entryOf), runs);
      }
    }
  }

  return async (file) => {
    await writeFully(file, header.bytes, 0);
    // What is not written is zero: padding, the states of empty rows, and False.
    await file.truncate(header.fileBytes);
    await forEachOverlapped(document.constants, ([name, bytes]) =>
      writeFully(file, bytes, entryOf(name).offset),
    );
    const allocate = rotatingBuffers(1);
    for (const parcel of parcels()) {
      const tokens = allocate(parcel.bytes);
      await contents.read(parcel.ranges, tokens);
      await writeParcel(file, parcel, tokens);
    }
  };
}

function writeParcel(file: FileHandle, parcel: FileParcel, tokens: Uint8Array): Promise<void> {
  return forEachOverlapped(parcel.strips, (strip) =>
    writeFully(file, unweave(tokens, strip, parcel), strip.offset),
  );
}

/** mlx-lm takes the dots in keys for nesting, and would lose a value that is also a branch. */
function checkNestable(metadata: unknown, prefix: string): [string, string][] {
  const entries = checkMetadata(metadata, prefix);
  const keys = new Set(entries.map(([key]) => key));
  for (const key of keys) {
    const steps = key.split('.');
    const isBranchOfKey = steps.some((_, i) => keys.has(steps.slice(0, i).join('.')));
    if (!isBranchOfKey && !steps.includes('')) continue;
    const what = 'names joined by dots, which do not continue another key,';
    throw expected('each key of metadata', what, key.slice(prefix.length));
  }
  return entries;
}
