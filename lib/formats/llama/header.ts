// The frame of a delta: header, plan, literals, checksum. docs/formats.md is the specification.

import { MetalKVError } from '../../util/errors';
import { Checksum, CHECKSUM_BYTES } from './checksum';
import { type Source, startsWith, type Steps } from './steps';

const MAGIC = Buffer.from('MKVDELTA', 'latin1');
export const DELTA_VERSION = 1;

/** Where each field of the header starts. */
const AT = {
  version: 8,
  planBytes: 12,
  literalBytes: 16,
  stateBytes: 24,
  sharedBytes: 32,
  parentId: 40,
  parentBytes: 48,
  parentChecksum: 56,
  checksum: 72,
};

export const HEADER_BYTES = AT.checksum + CHECKSUM_BYTES;

const SIZE_FIELDS = ['literalBytes', 'stateBytes', 'sharedBytes', 'parentBytes'] as const;

export interface DeltaHeader {
  planBytes: number;
  literalBytes: number;
  stateBytes: number;
  sharedBytes: number;
  parentId: bigint;
  parentBytes: number;
  parentChecksum: Buffer;
}

export function deltaLength(planBytes: number, literalBytes: number): number {
  return HEADER_BYTES + planBytes + literalBytes + CHECKSUM_BYTES;
}

export function damaged(how: string): MetalKVError {
  return new MetalKVError('ERR_CORRUPT', `The delta is damaged: ${how}`);
}

export function hasDeltaMagic(source: Source): Steps<boolean> {
  return startsWith(source, 0, MAGIC);
}

export function encodeHeader(header: DeltaHeader): Buffer {
  const bytes = Buffer.alloc(HEADER_BYTES);
  bytes.set(MAGIC);
  bytes.writeUInt32LE(DELTA_VERSION, AT.version);
  bytes.writeUInt32LE(header.planBytes, AT.planBytes);
  for (const field of SIZE_FIELDS) bytes.writeBigUInt64LE(BigInt(header[field]), AT[field]);
  bytes.writeBigUInt64LE(header.parentId, AT.parentId);
  bytes.set(header.parentChecksum, AT.parentChecksum);
  bytes.set(headerChecksum(bytes), AT.checksum);
  return bytes;
}

/** Reads and verifies the header alone. */
export function* readHeader(delta: Source): Steps<DeltaHeader> {
  if (!(yield* hasDeltaMagic(delta))) {
    throw new MetalKVError(
      'ERR_CORRUPT',
      `Not a delta: it does not begin with '${MAGIC.toString()}'. A whole state needs no decoding`,
    );
  }
  if (delta.size < HEADER_BYTES) throw damaged('it is cut short inside its header');
  const bytes = Buffer.from(yield* delta.read(0, HEADER_BYTES));
  // Every version keeps this checksum in its place, so damage is never taken for a newer version.
  if (!headerChecksum(bytes).equals(bytes.subarray(AT.checksum))) {
    throw damaged('its header does not match its checksum');
  }
  const version = bytes.readUInt32LE(AT.version);
  if (version !== DELTA_VERSION) {
    throw new MetalKVError(
      'ERR_UNSUPPORTED',
      `The delta has format version ${version}, and this release reads version ${DELTA_VERSION}`,
    );
  }
  const size = (at: number) => Number(bytes.readBigUInt64LE(at));
  return {
    planBytes: bytes.readUInt32LE(AT.planBytes),
    literalBytes: size(AT.literalBytes),
    stateBytes: size(AT.stateBytes),
    sharedBytes: size(AT.sharedBytes),
    parentId: bytes.readBigUInt64LE(AT.parentId),
    parentBytes: size(AT.parentBytes),
    parentChecksum: bytes.subarray(AT.parentChecksum, AT.checksum),
  };
}

function headerChecksum(header: Buffer): Buffer {
  return new Checksum().update(header.subarray(0, AT.checksum)).digest();
}
