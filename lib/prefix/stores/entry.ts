// Every value in a store: a header of 16 bytes, then the payload. See docs/formats.md.

import { crc32 } from 'node:zlib';

export const STORE_VERSION = 1;
export const HEADER_BYTES = 16;

const MAGIC = 'MKVP';
const [VERSION_AT, LENGTH_AT, CHECKSUM_AT] = [4, 8, 12];

/** With the key in it, a value that ends up under another key fails too. */
const checksumOf = (key: string, entry: Uint8Array): number => crc32(payloadOf(entry), crc32(key));

export const payloadOf = (entry: Uint8Array): Uint8Array => entry.subarray(HEADER_BYTES);

/** The caller fills all of its payload, and then seals it. */
export const newEntry = (payloadBytes: number): Buffer =>
  Buffer.allocUnsafeSlow(HEADER_BYTES + payloadBytes);

export function seal(key: string, entry: Buffer): Buffer {
  entry.write(MAGIC, 'latin1');
  entry.writeUInt32LE(STORE_VERSION, VERSION_AT);
  entry.writeUInt32LE(entry.length - HEADER_BYTES, LENGTH_AT);
  entry.writeUInt32LE(checksumOf(key, entry), CHECKSUM_AT);
  return entry;
}

/** What is wrong with the value of `key`, if anything. */
export function faultOf(key: string, value: Uint8Array, payloadBytes?: number): string | undefined {
  const entry = Buffer.from(value.buffer, value.byteOffset, value.length);
  if (entry.length < HEADER_BYTES) return 'it is cut short';
  if (entry.toString('latin1', 0, MAGIC.length) !== MAGIC) return 'metal-kv did not write it';
  const version = entry.readUInt32LE(VERSION_AT);
  if (version !== STORE_VERSION) return `it has format version ${version}, not ${STORE_VERSION}`;
  const length = entry.length - HEADER_BYTES;
  const wanted = [entry.readUInt32LE(LENGTH_AT), payloadBytes ?? length];
  const other = wanted.find((bytes) => bytes !== length);
  if (other !== undefined) return `it holds ${length} bytes, not ${other}`;
  const intact = entry.readUInt32LE(CHECKSUM_AT) === checksumOf(key, entry);
  return intact ? undefined : 'its checksum does not match';
}
