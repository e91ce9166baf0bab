import { createCipheriv } from 'node:crypto';
import { type Advance, CHUNK_BYTES, type Source, type Steps } from './steps';

export const CHECKSUM_BYTES = 16;

/**
 * GMAC under an all-zero key and nonce: 128 bits, so that no other parent passes by accident, at
 * several times the speed of SHA-256. It detects damage, not forgery.
 */
export class Checksum {
  private readonly gmac = createCipheriv('aes-128-gcm', Buffer.alloc(16), Buffer.alloc(12));

  update(bytes: Uint8Array): this {
    this.gmac.setAAD(bytes);
    return this;
  }

  digest(): Buffer {
    this.gmac.final();
    return this.gmac.getAuthTag();
  }
}

/** The checksum of the first `length` bytes of `source`. */
export function* checksumOf(source: Source, length: number, advance: Advance): Steps<Buffer> {
  const checksum = new Checksum();
  for (let offset = 0; offset < length; offset += CHUNK_BYTES) {
    const chunk = yield* source.read(offset, Math.min(CHUNK_BYTES, length - offset));
    checksum.update(chunk);
    advance(chunk.length);
  }
  return checksum.digest();
}
