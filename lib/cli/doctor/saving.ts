import { PassThrough, Readable } from 'node:stream';
import { buffer } from 'node:stream/consumers';
import { KVCache } from '../../caches/kv-cache';
import type { Device } from '../../device/device';
import { loadCache } from '../../formats/cache-file/load';
import { saveCache } from '../../formats/cache-file/save';
import { messageOf } from '../../util/errors';
import { sample } from './checks';

function contents(cache: KVCache): string {
  using fetched = cache.fetch();
  return [fetched.keys, fetched.values].map((tensor) => tensor.toFloat32Array()).join();
}

/**
 * What goes wrong when a cache is saved and loaded, or `undefined` if it comes back the same. Files
 * and stores need more of Node than kernels do. This stays in memory, since a disk may be read-only.
 */
export async function faultOfSaving(device: Device): Promise<string | undefined> {
  try {
    using cache = new KVCache(device, { kvHeads: 2, headDim: 64 });
    cache.append(sample(1, 1, 37, 2, 64), sample(2, 1, 37, 2, 64));
    const stream = new PassThrough();
    const [bytes] = await Promise.all([buffer(stream), saveCache(cache, stream)]);
    using loaded = (await loadCache(device, Readable.from(bytes))).cache;
    const isSame = loaded instanceof KVCache && contents(loaded) === contents(cache);
    return isSame ? undefined : 'the loaded cache differs from the saved one';
  } catch (error) {
    return messageOf(error);
  }
}
