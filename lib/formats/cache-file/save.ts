import type { FileHandle } from 'node:fs/promises';
import { crc32 } from 'node:zlib';
import { type Cache, checkCache } from '../../caches/cache';
import * as check from '../../util/check';
import { filePath, writeFully } from '../../util/io/file';
import { pacer, rotatingBuffers } from '../../util/io/pacing';
import { publishFile } from '../../util/io/publish';
import { isWritable, writeStream } from '../../util/io/stream';
import { type Contents, storedLayersOf, watched, withContentsOf } from '../contents';
import { checkMetadata, type SaveOptions } from '../options';
import { makeHeader } from '../safetensors';
import { Layout } from './layout';
import { manifestEntries, USER_PREFIX } from './manifest';

/**
 * Saves any cache as a safetensors file. It saves the cache as it is at the moment of the call, so
 * that can be changed or disposed at once. A file is replaced atomically, and synced to disk. A
 * stream is ended, or destroyed if the save fails part of the way.
 *
 * @example
 * ```ts
 * const saving = saveCache(cache, 'chat.safetensors');
 * cache.dispose();
 * await saving;
 * ```
 */
export async function saveCache(
  cache: Cache,
  destination: string | URL | NodeJS.WritableStream,
  options?: SaveOptions,
): Promise<void> {
  checkCache('cache', cache);
  const target = isWritable(destination) ? destination : filePath('destination', destination);
  const given = check.options('options', options, ['metadata', 'signal']);
  const signal = check.signal(given.signal);
  await withContentsOf(cache, async (captured) => {
    const contents = watched(captured, { signal });
    if (typeof target === 'string') {
      return publishFile(target, cacheFileWriter(contents, given.metadata), { signal });
    }
    // A stream may keep what it is given, so each of its parts needs memory of its own.
    const parts = filePartsOf(contents, given.metadata, (bytes) => Buffer.allocUnsafeSlow(bytes));
    await writeStream(target, parts, signal).finally(() => finish(parts));
  });
}

/** @internal Checks the metadata. The function it gives fills an empty file. */
export function cacheFileWriter(
  contents: Contents,
  metadata: unknown,
): (file: FileHandle) => Promise<void> {
  const parts = filePartsOf(contents, metadata, rotatingBuffers(2));
  return (file) => writeOverlapped(file, parts).finally(() => finish(parts));
}

/** Makes the header at once, so that its faults show before anything is written. */
function filePartsOf(
  contents: Contents,
  metadata: unknown,
  allocate: (bytes: number) => Buffer,
): AsyncGenerator<Uint8Array> {
  const layout = new Layout(storedLayersOf(contents.layers));
  const entries = [...manifestEntries(contents), ...checkMetadata(metadata, USER_PREFIX)];
  const header = makeHeader(new Map(entries), layout.tensors);

  async function* parts(): AsyncGenerator<Uint8Array> {
    const pause = pacer();
    const checksums = new Uint32Array(layout.planes.length);
    yield Buffer.concat([header.bytes, Buffer.from(Uint32Array.of(crc32(header.bytes)).buffer)]);
    for (const parcel of layout.parcels()) {
      await pause();
      const bytes = allocate(parcel.bytes);
      await contents.read(parcel.ranges, bytes);
      layout.accumulate(checksums, parcel, bytes);
      yield bytes;
    }
    yield Buffer.from(checksums.buffer);
  }
  return parts();
}

/** After a failed write, a part may still be reading the contents. This waits for it. */
async function finish(parts: AsyncGenerator<Uint8Array>): Promise<void> {
  await parts.return(undefined);
}

/** Writes each part while the next is being made. */
async function writeOverlapped(file: FileHandle, parts: AsyncIterator<Uint8Array>): Promise<void> {
  for (let part = await parts.next(); !part.done;) {
    [, part] = await Promise.all([writeFully(file, part.value), parts.next()]);
  }
}
