// Everything is verified before the first byte of a state is written.

import { MetalKVError } from '../../util/errors';
import { allocate, copyBytes } from './bytes';
import { CHECKSUM_BYTES, checksumOf } from './checksum';
import { damaged, type DeltaHeader, deltaLength, HEADER_BYTES, readHeader } from './header';
import { checkPlan, sectionsOf } from './plan';
import { byteLength, forEachLiteral, forEachShared, literalLength, tilesOf } from './section';
import type { Advance, Sink, Source, Steps } from './steps';

/** Reads the header, and checks that the delta is as long as it says. */
export function* openDelta(delta: Source): Steps<DeltaHeader> {
  const header = yield* readHeader(delta);
  const length = deltaLength(header.planBytes, header.literalBytes);
  if (delta.size === length) return header;
  const how = delta.size < length ? 'it is cut short' : 'it is too long';
  throw damaged(`${how}, with ${delta.size} bytes where its header says ${length}`);
}

/** Throws unless this is the delta's parent. Advances by the parent's size. */
export function* verifyParent(
  header: DeltaHeader,
  { id, source }: { id: bigint | undefined; source: Source },
  advance: Advance,
): Steps<void> {
  const wrongParent = (how: string) =>
    new MetalKVError('ERR_INCOMPATIBLE', `The delta was made from another parent: ${how}`);
  if (id !== undefined && id !== header.parentId) {
    throw wrongParent(`expected id ${header.parentId}, received ${id}`);
  }
  if (source.size !== header.parentBytes) {
    throw wrongParent(`expected ${header.parentBytes} bytes, received ${source.size}`);
  }
  if (!header.parentChecksum.equals(yield* checksumOf(source, source.size, advance))) {
    throw wrongParent('this one has the right size, but other contents');
  }
}

/** Returns the plan of a sound delta. Advances by about the delta's size. */
export function* verifyDelta(
  header: DeltaHeader,
  delta: Source,
  advance: Advance,
): Steps<Uint8Array> {
  const end = delta.size - CHECKSUM_BYTES;
  const checksum = yield* checksumOf(delta, end, advance);
  if (!checksum.equals(yield* delta.read(end, CHECKSUM_BYTES))) {
    throw damaged('its contents do not match its checksum');
  }
  const plan = allocate(header.planBytes);
  plan.set(yield* delta.read(HEADER_BYTES, plan.length));
  checkPlan(plan, header);
  return plan;
}

/** Follows a verified plan. Advances by the state's size. */
export function* writeState(
  plan: Uint8Array,
  delta: Source,
  parent: Source,
  sink: Sink,
  advance: Advance,
): Steps<void> {
  let literalOffset = HEADER_BYTES + plan.length;
  for (const section of sectionsOf(plan)) {
    for (const tile of tilesOf(section)) {
      const out = yield* sink.claim(byteLength(tile));
      yield* forEachShared(tile, parent, (at, parentBytes, parentAt, length) =>
        copyBytes(parentBytes, parentAt, out, at, length),
      );
      const literals = yield* delta.read(literalOffset, literalLength(tile));
      forEachLiteral(tile, (at, packedAt, length) =>
        copyBytes(literals, packedAt, out, at, length),
      );
      literalOffset += literals.length;
      advance(out.length);
    }
  }
}
