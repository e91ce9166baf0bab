import type { FileHandle } from 'node:fs/promises';
import { crc32 } from 'node:zlib';
import { type Cache, checkCache, stackOf } from '../../caches/cache';
import { download, releaseAll } from '../../sequence/transfer';
import * as check from '../../util/check';
import { filePath, writeFully } from '../../util/io/file';
import { pacer, rotatingBuffers } from '../../util/io/pacing';
import { publishFile } from '../../util/io/publish';
import { isWritable, writeStream } from '../../util/io/stream';
import { assertSavable } from '../contents';
import { checkMetadata, type SaveOptions } from '../options';
import { makeHeader } from '../safetensors';
import { Layout } from './layout';
import { manifestEntries, USER_PREFIX } from './manifest';

/**
 * Saves any cache as a safetensors file, as it is at the moment of the call: it can be changed or
 * disposed at once. A file is replaced atomically and durably. A stream is ended, or destroyed if
 * the save fails part of the way.
 *
 * @example
 * ```ts
 * await saveCache(model, 'chat.safetensors', { metadata: { model: 'qwen3-8b' } });
 * ```
 */
export async function saveCache(
  cache: Cache,
  destination: string | URL | NodeJS.WritableStream,
  options?: SaveOptions,
): Promise<void> {
  const stack = stackOf(checkCache('cache', cache));
  const { context, layers } = stack;
  const target = isWritable(destination) ? destination : filePath('destination', destination);
  const given = check.options('options', options, ['metadata', 'signal']);
  const metadata = checkMetadata(given.metadata, USER_PREFIX);
  const signal = check.signal(given.signal);
  assertSavable(cache);

  const layout = new Layout(
    layers.map(({ spec }) => spec),
    layers.map(({ rows }) => rows),
  );
  const header = makeHeader(new Map([...manifestEntries(cache), ...metadata]), layout.tensors);
  const images = stack.captureHeld();

  async function* contents(allocate: (bytes: number) => Buffer): AsyncGenerator<Uint8Array> {
    const pause = pacer();
    const checksums = new Uint32Array(layout.planes.length);
    yield Buffer.concat([header.bytes, Buffer.from(Uint32Array.of(crc32(header.bytes)).buffer)]);
    for (const parcel of layout.parcels()) {
      await pause();
      signal?.throwIfAborted();
      const bytes = allocate(parcel.bytes);
      await download(context, images, parcel.ranges, bytes);
      layout.accumulate(checksums, parcel, bytes);
      yield bytes;
    }
    yield Buffer.from(checksums.buffer);
  }

  // A stream may keep what it is given, so each of its parts needs memory of its own.
  const parts = contents(
    typeof target === 'string' ? rotatingBuffers(2) : (bytes) => Buffer.allocUnsafeSlow(bytes),
  );
  try {
    if (typeof target === 'string') {
      await publishFile(target, (file) => writeOverlapped(file, parts), { signal });
    } else {
      await writeStream(target, parts, signal);
    }
  } finally {
    await parts.return(undefined); // It may still be reading the pages.
    releaseAll(context, images);
  }
}

/** Writes each part while the next is being made. */
async function writeOverlapped(file: FileHandle, parts: AsyncIterator<Uint8Array>): Promise<void> {
  for (let part = await parts.next(); !part.done;) {
    [, part] = await Promise.all([writeFully(file, part.value), parts.next()]);
  }
}
