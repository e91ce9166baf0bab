import { stackOf } from '../../caches/cache';
import type { ModelCache } from '../../caches/model-cache';
import { contextOf, type Device } from '../../device/device';
import { MAX_POSITION } from '../../device/dtype';
import type { LayerSpec } from '../../sequence/spec';
import { upload } from '../../sequence/transfer';
import * as check from '../../util/check';
import { filePath, type InputFile, withInputFile } from '../../util/io/file';
import { forEachOverlapped, rotatingBuffers } from '../../util/io/pacing';
import { construct, heldBy, leavesOf, populate } from '../contents';
import type { LoadedCache, LoadOptions } from '../options';
import { checkingHeader, fileSource } from '../source';
import { readPlan } from './plan';
import { clipRun, type PlacedRow } from './rows';
import { type FileParcel, fileParcelsOf, weave } from './tokens';

/** The options of `loadMlxPromptCache`. */
export interface MlxLoadOptions extends LoadOptions {
  /** How many tokens it has seen, if the file does not say: with only recurrent layers, default 1. */
  offset?: number;
}

/**
 * Loads a prompt cache that mlx-lm saved, with every value's bits as they are. A layer that no cache
 * here can represent is `ERR_UNSUPPORTED`, with its number and class.
 *
 * @example
 * ```ts
 * const { cache, metadata } = await loadMlxPromptCache(device, 'prompt.safetensors');
 * ```
 */
export async function loadMlxPromptCache(
  device: Device,
  path: string | URL,
  options?: MlxLoadOptions,
): Promise<LoadedCache<ModelCache>> {
  const context = contextOf(device);
  const given = check.options('options', options, ['offset', 'signal']);
  const offset =
    given.offset === undefined ? undefined : check.integer('offset', given.offset, 0, MAX_POSITION);
  const signal = check.signal(given.signal);

  return withInputFile(filePath('path', path), async (file) => {
    const { layers, metadata } = await readPlan(file, offset);
    const cache = checkingHeader(fileSource(file), () => construct(device, layers));
    const leaves = stackOf(cache).layers;
    const planned = leavesOf(layers);
    const rows = planned.map((layer, i) => layer.rows.map((row) => keptOf(leaves[i].spec, row)));

    function* parcels(): Generator<FileParcel> {
      for (const [layer, { spec }] of leaves.entries()) {
        for (const [plane, format] of spec.planes.entries()) {
          yield* fileParcelsOf(
            { layer, plane },
            format,
            planned[layer].stored.planes[plane],
            rows[layer],
          );
        }
      }
    }

    await populate(cache, rows, async () => {
      const allocate = rotatingBuffers();
      const read = (parcel: FileParcel): Promise<Uint8Array> =>
        readParcel(file, parcel, allocate(2 * parcel.bytes));
      await upload(context, leaves, parcels(), read, () => signal?.throwIfAborted());
      // There is no checksum, and mlx-lm overwrites a file in place.
      await file.requireUnchanged();
    });
    return { cache: cache as ModelCache, metadata };
  });
}

/** A row without the positions that lie behind the window and its slack. */
function keptOf(spec: LayerSpec, { length, oldest, runs }: PlacedRow): PlacedRow {
  const fill = { length, oldest: Math.max(oldest, spec.retention.oldestAt(length)) };
  const kept = heldBy(spec, fill).flatMap((range) => runs.flatMap((run) => clipRun(run, range)));
  return { ...fill, runs: kept };
}

/** The first half of `memory` gets the tokens, and the second the strips that they are woven of. */
async function readParcel(
  file: InputFile,
  parcel: FileParcel,
  memory: Buffer,
): Promise<Uint8Array> {
  const tokens = memory.subarray(0, parcel.bytes);
  let used = tokens.length;
  await forEachOverlapped(parcel.strips, async (strip) => {
    const bytes = strip.words ? memory.subarray(used, (used += strip.bytes)) : tokens;
    await file.readInto(bytes, strip.offset);
    weave(bytes, strip, parcel, tokens);
  });
  return tokens;
}
