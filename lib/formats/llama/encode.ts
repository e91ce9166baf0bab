// The second half of encoding: writes the delta that a comparison describes.

import { copyBytes } from './bytes';
import { Checksum, CHECKSUM_BYTES, checksumOf } from './checksum';
import type { Comparison } from './compare';
import { encodeHeader } from './header';
import { sectionsOf } from './plan';
import { byteLength, forEachLiteral, literalLength, tilesOf } from './section';
import { type Advance, CHUNK_BYTES, type Sink, type Source, type Steps } from './steps';

/** Writes `comparison.deltaBytes` bytes, and advances by the sizes of both states. */
export function* writeDelta(
  comparison: Comparison,
  child: Source,
  parent: { id: bigint; source: Source },
  sink: Sink,
  advance: Advance,
): Steps<void> {
  const { plan, literalBytes, sharedBytes } = comparison;
  const header = encodeHeader({
    planBytes: plan.length,
    literalBytes,
    stateBytes: child.size,
    sharedBytes,
    parentId: parent.id,
    parentBytes: parent.source.size,
    parentChecksum: yield* checksumOf(parent.source, parent.source.size, advance),
  });

  const checksum = new Checksum();
  for (const bytes of [header, plan]) {
    for (let at = 0; at < bytes.length; at += CHUNK_BYTES) {
      const chunk = bytes.subarray(at, at + CHUNK_BYTES);
      (yield* sink.claim(chunk.length)).set(chunk);
      checksum.update(chunk);
    }
  }

  let offset = 0;
  for (const section of sectionsOf(plan)) {
    for (const tile of tilesOf(section)) {
      advance(byteLength(tile));
      if (literalLength(tile) === 0) continue;
      const own = yield* child.read(offset + tile.offset, byteLength(tile));
      const literals = yield* sink.claim(literalLength(tile));
      forEachLiteral(tile, (at, packedAt, length) =>
        copyBytes(own, at, literals, packedAt, length),
      );
      checksum.update(literals);
    }
    offset += byteLength(section);
  }
  (yield* sink.claim(CHECKSUM_BYTES)).set(checksum.digest());
}
