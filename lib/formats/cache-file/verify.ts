// Checks a cache file without a device.

import { crc32 } from 'node:zlib';
import type { Header } from '../safetensors';
import { readExactly, refusal, type Source } from '../source';
import { BATCH_BYTES, verifyChecksums } from './layout';
import { type FileManifest, readManifest } from './manifest';

/** Reads the rest of a file after its header, and gives its manifest if every checksum holds. */
export async function verifyCacheFile(source: Source, header: Header): Promise<FileManifest> {
  const manifest = await readManifest(source, header);
  const planes = header.tensors.slice(1, -1);
  const computed = new Uint32Array(planes.length);
  if (header.tensors.at(-1)?.bytes !== computed.byteLength) {
    throw refusal(source, 'its last tensor is not a checksum for each of the others');
  }
  const buffer = Buffer.allocUnsafeSlow(BATCH_BYTES);
  for (const [i, { name, bytes }] of planes.entries()) {
    for (let left = bytes; left > 0; left -= buffer.length) {
      computed[i] = crc32(await readExactly(source, buffer.subarray(0, left), name), computed[i]);
    }
  }
  const stored = await readExactly(source, Buffer.alloc(computed.byteLength), 'the checksums');
  verifyChecksums(source, planes, computed, stored);
  return manifest;
}
