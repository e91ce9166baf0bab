import type { AnyCache } from '../../caches/any-cache';
import type { ModelCache } from '../../caches/model-cache';
import { contextOf, type Device } from '../../device/device';
import { MAX_POSITION } from '../../device/dtype';
import type { PlaneRange } from '../../sequence/transfer';
import * as check from '../../util/check';
import { filePath, type InputFile, withInputFile } from '../../util/io/file';
import { forEachOverlapped, rotatingBuffers } from '../../util/io/pacing';
import {
  cacheOf,
  type Contents,
  describe,
  type LayerContents,
  leavesOf,
  mapTree,
  watched,
} from '../contents';
import type { LoadedCache, LoadOptions } from '../options';
import { checkingHeader, fileSource } from '../source';
import { type Plan, type PlannedLayer, readPlan } from './plan';
import { clipRun } from './rows';
import { type FileParcel, fileParcelsOf, weave } from './tokens';

/** The options of `loadMlxPromptCache`. */
export interface MlxLoadOptions extends LoadOptions {
  /** How many tokens it has seen, if the file does not say: with only recurrent layers, default 1. */
  offset?: number | undefined;
}

/**
 * Loads a prompt cache that mlx-lm saved, with every value's bits as they are. A layer that no
 * cache here can represent is `ERR_UNSUPPORTED`, with its number and class.
 *
 * @example
 * ```ts
 * await saveMlxPromptCache(cache, 'prompt.safetensors');
 * const loaded = await loadMlxPromptCache(device, 'prompt.safetensors');
 * console.log(loaded.cache.offset, loaded.cache.layers[0].kind); // 10 kv
 * ```
 */
export async function loadMlxPromptCache(
  device: Device,
  path: string | URL,
  options?: MlxLoadOptions,
): Promise<LoadedCache<ModelCache<AnyCache>>> {
  contextOf(device);
  const given = check.options('options', options, ['offset', 'signal']);
  const offset =
    given.offset === undefined ? undefined : check.integer('offset', given.offset, 0, MAX_POSITION);
  const signal = check.signal(given.signal);

  return withInputFile(filePath('path', path), async (file) => {
    const { contents, metadata } = await openMlxFile(file, offset);
    const cache = await cacheOf(device, watched(contents, { signal, file }));
    return { cache: cache as ModelCache<AnyCache>, metadata };
  });
}

/** @internal The caller keeps the file open while it reads the contents. */
export async function openMlxFile(
  file: InputFile,
  offset?: number,
): Promise<{ contents: Contents; metadata: Record<string, string>; plan: Plan }> {
  const plan = await readPlan(file, offset);
  const layers = checkingHeader(fileSource(file), () =>
    mapTree(plan.layers, (layer) => contentsOf(layer, plan)),
  );
  const planned = leavesOf(plan.layers);
  const specs = leavesOf(layers).map(({ spec }) => spec);
  const allocate = rotatingBuffers();

  function parcelsIn(range: PlaneRange): FileParcel[] {
    const { layer, row, plane } = range;
    const { stored, rows } = planned[layer];
    const runs = rows[row].runs.flatMap((run) => clipRun(run, range));
    return [...fileParcelsOf(range, specs[layer].planes[plane], stored.planes[plane], runs)];
  }

  const read: Contents['read'] = (ranges, target) =>
    readParcels(file, ranges.flatMap(parcelsIn), target, allocate(target.length));
  return { contents: { layers, read }, metadata: plan.metadata, plan };
}

/** Leaves out the positions that lie behind the window and its slack. */
function contentsOf(planned: PlannedLayer, { shiftedFrom }: Plan): LayerContents {
  const layer = describe(planned);
  const fills = planned.rows.map(({ length, oldest }, row) => ({
    length,
    oldest: Math.max(oldest, layer.spec.retention.oldestAt(length)),
    shiftedFrom: shiftedFrom[row],
  }));
  return { ...layer, fills };
}

/** `target` gets the tokens, and `scratch` the strips that they are woven of. */
async function readParcels(
  file: InputFile,
  parcels: readonly FileParcel[],
  target: Uint8Array,
  scratch: Uint8Array,
): Promise<void> {
  let [filled, used] = [0, 0];
  const reads = parcels.flatMap((parcel) => {
    const tokens = target.subarray(filled, (filled += parcel.bytes));
    return parcel.strips.map((strip) => ({ parcel, tokens, strip }));
  });
  await forEachOverlapped(reads, async ({ parcel, tokens, strip }) => {
    const bytes = strip.pieces ? scratch.subarray(used, (used += strip.bytes)) : tokens;
    await file.readInto(bytes, strip.offset);
    weave(bytes, strip, parcel, tokens);
  });
}
