// Cache files in memory, and ways to take them apart.

import { Readable, Writable } from 'node:stream';
import { crc32 } from 'node:zlib';
import { saveCache } from 'metal-kv';

/** The bytes that `saveCache` writes. */
export async function bytesOf(cache, options?) {
  const chunks = [];
  const sink = new Writable({
    write(chunk, _, done) {
      chunks.push(chunk);
      done();
    },
  });
  await saveCache(cache, sink, options);
  return Buffer.concat(chunks);
}

export function streamOf(bytes, chunkBytes = bytes.length) {
  const chunks = [];
  for (let at = 0; at < bytes.length; at += chunkBytes) {
    chunks.push(bytes.subarray(at, at + chunkBytes));
  }
  return Readable.from(chunks);
}

/** A safetensors file taken apart, with no help from the library. */
export function splitFile(bytes) {
  const end = 8 + Number(bytes.readBigUInt64LE());
  const { __metadata__: metadata, ...tensors } = JSON.parse(bytes.toString('utf8', 8, end));
  return { metadata, tensors, data: Buffer.from(bytes.subarray(end)) };
}

export function joinFile({ metadata, tensors, data }) {
  return withHeader(JSON.stringify({ __metadata__: metadata, ...tensors }), data);
}

export function withHeader(json, data = Buffer.alloc(0)) {
  const length = Buffer.alloc(8);
  length.writeBigUInt64LE(BigInt(Buffer.byteLength(json)));
  return Buffer.concat([length, Buffer.from(json), data]);
}

/** A file with a changed header, and with the right checksum for that. */
export function resealed(bytes, edit) {
  const file = splitFile(bytes);
  const manifest = JSON.parse(file.metadata['metal-kv.cache']);
  edit(manifest, file);
  file.metadata['metal-kv.cache'] = JSON.stringify(manifest);
  const changed = joinFile(file);
  const dataStart = changed.length - file.data.length;
  changed.writeUInt32LE(crc32(changed.subarray(0, dataStart)), dataStart);
  return changed;
}
