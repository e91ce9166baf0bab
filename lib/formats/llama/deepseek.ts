// DeepSeek-V4 keeps ordinary caches for its sliding window, and three more whose rows each stand
// for several tokens. Those hold nearly all of a long prompt. See llama-kv-cache-dsv4.cpp.

import { encodeWords, viewOf } from './bytes';
import { type Cache, MAX_LAYERS, MAX_ROW_BYTES, type Plane } from './cache-reader';
import { Runs } from './runs';
import { type Source, startsWith, type Steps } from './steps';

/** "DSV4" and a version. A mode follows: whether it is a checkpoint, which has no compressed caches. */
const MAGIC = encodeWords([0x34565344, 1]);
export const DEEPSEEK_HEADER_BYTES = MAGIC.length + 4;

/** One for full layers, which it has none of, and one for sliding layers. */
export const ORDINARY_CACHES = 2;
const COMPRESSED_CACHES = 3;

const CACHE_HEADER_BYTES = 16;
const LAYER_HEADER_BYTES = 32;

export function hasDeepSeekMagic(source: Source, offset: number): Steps<boolean> {
  return startsWith(source, offset, MAGIC);
}

/** The compressed caches from `offset` on, as far as they are sound. */
export function* readCompressedCaches(source: Source, offset: number): Steps<Cache[]> {
  const caches: Cache[] = [];
  while (caches.length < COMPRESSED_CACHES) {
    const cache = yield* readCompressedCache(source, caches.at(-1)?.end ?? offset);
    if (!cache) break;
    caches.push(cache);
  }
  return caches;
}

/** It has no cell table: a row's number serves as its position. */
function* readCompressedCache(source: Source, offset: number): Steps<Cache | null> {
  let end = offset + CACHE_HEADER_BYTES;
  if (end > source.size) return null;
  const header = viewOf(yield* source.read(offset, CACHE_HEADER_BYTES));
  const [version, cells, streams, layers] = [0, 4, 8, 12].map((at) => header.getUint32(at, true));
  if (version < 1 || version > 2 || streams !== 1 || layers > MAX_LAYERS) return null;

  const keys: Plane[] = [];
  while (keys.length < layers) {
    if (end + LAYER_HEADER_BYTES > source.size) return null;
    const layer = viewOf(yield* source.read(end, LAYER_HEADER_BYTES));
    const [rows, unitBytes] = [16, 24].map((at) => Number(layer.getBigUint64(at, true)));
    const start = end + LAYER_HEADER_BYTES;
    end = start + cells * unitBytes;
    if (rows !== cells || unitBytes < 1 || unitBytes > MAX_ROW_BYTES || end > source.size) {
      return null;
    }
    keys.push({ type: layer.getUint32(4, true), offset: start, lines: 1, unitBytes });
  }
  if (cells === 0 || layers === 0) return { streams: [null], end, compressed: true };
  const table = { offset, end: offset, cells, lastPosition: cells - 1, mostSequences: 1 };
  const positions = new Runs().add(0, 0, cells);
  const stream = { ...table, positions, transposedValues: false, rotation: null, keys, values: [] };
  return { streams: [stream], end, compressed: true };
}
