import { readFileSync } from 'node:fs';
import { join } from 'node:path';

import { decodeDelta, encodeDelta } from 'metal-kv/llama';

export const fixturePath = (name) => join(__dirname, '../fixtures/llama', name);
export const fixture = (name) => readFileSync(fixturePath(name));

/** Jest's own comparison takes seconds for a few megabytes. */
export function expectSameBytes(actual, wanted) {
  expect(Buffer.compare(actual, wanted)).toBe(0);
}

/** Encodes, and if that gives a delta, checks that it decodes to the child. */
export function roundTrip(child, state, options = { minSavedBytes: 0 }) {
  const parent = { id: 7, state };
  const encoded = encodeDelta(child, parent, options);
  if (encoded) expectSameBytes(decodeDelta(encoded.delta, parent), child);
  return encoded;
}

/** Matches a `MetalKVError`. */
export function failure(code, message = /./) {
  return expect.objectContaining({
    name: 'MetalKVError',
    code,
    message: expect.stringMatching(message),
  });
}

export function withBitFlipped(bytes, at, bit = 0) {
  const copy = Buffer.from(bytes);
  copy[at] ^= 1 << bit;
  return copy;
}
