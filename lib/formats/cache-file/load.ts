import type { AnyCache } from '../../caches/any-cache';
import { type Cache, stackOf } from '../../caches/cache';
import { contextOf, type Device } from '../../device/device';
import type { Layer } from '../../sequence/layer';
import { type Parcel, upload } from '../../sequence/transfer';
import * as check from '../../util/check';
import { expected } from '../../util/errors';
import { filePath, withInputFile } from '../../util/io/file';
import { rotatingBuffers } from '../../util/io/pacing';
import { isReadable } from '../../util/io/stream';
import { construct, populate, type StoredLayer, storedLayersOf } from '../contents';
import type { LoadedCache, LoadOptions } from '../options';
import { readHeader } from '../safetensors';
import {
  checkingHeader,
  fileSource,
  readExactly,
  refusal,
  type Source,
  streamSource,
} from '../source';
import { Layout, verifyChecksums } from './layout';
import { layersOf, readManifest } from './manifest';

/**
 * Loads what `saveCache` wrote, on any backend, as a new cache of the same class and options. It
 * verifies every byte first, so it never gives part of a cache. A stream is read to its end, or
 * destroyed if the load fails.
 *
 * @example
 * ```ts
 * await saveCache(cache, 'chat.safetensors', { metadata: { model: 'qwen3-8b' } });
 * const loaded = await loadCache(device, 'chat.safetensors');
 * console.log(loaded.cache.offset, loaded.metadata); // 10 { model: 'qwen3-8b' }
 * ```
 */
export async function loadCache(
  device: Device,
  source: string | URL | NodeJS.ReadableStream,
  options?: LoadOptions,
): Promise<LoadedCache<AnyCache>> {
  contextOf(device);
  const signal = check.signal(check.options('options', options, ['signal']).signal);
  if (!isReadable(source)) {
    const path = filePath('source', source);
    return withInputFile(path, (file) => load(device, fileSource(file), signal));
  }
  try {
    return await load(device, streamSource(source, signal), signal);
  } catch (error) {
    source.destroy();
    signal?.throwIfAborted();
    throw error;
  }
}

async function load(
  device: Device,
  source: Source,
  signal?: AbortSignal,
): Promise<LoadedCache<AnyCache>> {
  const header = await readHeader(source);
  const manifest = await readManifest(source, header);
  const { cache, leaves, layout } = checkingHeader(source, () => {
    const layers = layersOf(manifest);
    const leaves = storedLayersOf(layers);
    const cache = construct(device, layers, manifest.models);
    stackOf(cache).layers.forEach((layer, i) => applyBound(layer, leaves[i]));
    const layout = new Layout(leaves);
    layout.checkTensors(header);
    return { cache, leaves, layout };
  });
  await populate(cache, leaves, () => readLayers(source, cache, layout, signal));
  return { cache: cache as AnyCache, metadata: manifest.metadata };
}

/** Sets the layer's bound, and checks that its rows fit. */
function applyBound(layer: Layer, { bound, fills }: StoredLayer): void {
  if (bound) layer.limit(bound);
  for (const { length } of fills) {
    layer.assertFits(length);
    if (length > 0 && layer.lacksBound) {
      throw expected('the bound of a contiguous layer', 'an integer', bound);
    }
  }
}

async function readLayers(
  source: Source,
  cache: Cache,
  layout: Layout,
  signal: AbortSignal | undefined,
): Promise<void> {
  const checksums = new Uint32Array(layout.planes.length);
  const allocate = rotatingBuffers();
  const read = ({ ranges, bytes }: Parcel): Promise<Buffer> => {
    const { name } = layout.planes[layout.indexOf(ranges[0])];
    return readExactly(source, allocate(bytes), `or after ${name}`);
  };
  await upload(
    stackOf(cache).context,
    stackOf(cache).layers,
    layout.parcels(),
    read,
    (parcel, bytes) => {
      signal?.throwIfAborted();
      layout.accumulate(checksums, parcel, bytes);
    },
  );
  const stored = await readExactly(source, Buffer.alloc(checksums.byteLength), 'the checksums');
  verifyChecksums(source, layout.planes, checksums, stored);
  if ((await source.read(Buffer.alloc(1))) > 0) {
    throw refusal(source, 'it is too long: it goes on after its last tensor');
  }
}
