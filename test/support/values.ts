import { MetalKVError } from 'metal-kv';

/** A seeded generator of floats in [0, 1). */
export function seeded(seed) {
  let state = (seed * 2654435761 + 1) >>> 0;
  return () => {
    state = (Math.imul(state, 1664525) + 1013904223) >>> 0;
    return ((state ^ (state >>> 15)) >>> 0) / 2 ** 32;
  };
}

export const sizeOf = (shape) => shape.reduce((count, size) => count * size, 1);

/** A host input of values in [-1, 1). */
export function randomInput(shape, random) {
  return { data: Float32Array.from({ length: sizeOf(shape) }, () => random() * 2 - 1), shape };
}

/** A host input of multiples of 1/128 in [-1, 1), which every float type holds exactly. */
export function exactInput(shape, random) {
  const value = () => Math.floor(random() * 256) / 128 - 1;
  return { data: Float32Array.from({ length: sizeOf(shape) }, value), shape };
}

/** The values of a tensor, which is then disposed. */
export function take(tensor) {
  using owned = tensor;
  return Array.from(owned.toFloat32Array());
}

/** The largest difference between two lists. NaN, or different lengths, give Infinity. */
export function maxError(actual, expected) {
  let worst = actual.length === expected.length ? 0 : Infinity;
  for (let i = 0; i < expected.length; i++) {
    const error = Math.abs(actual[i] - expected[i]);
    worst = Number.isNaN(error) ? Infinity : Math.max(worst, error);
  }
  return worst;
}

function expectCode(error, code, message) {
  expect(error).toBeInstanceOf(MetalKVError);
  const actual = { code: error.code, message: error.message };
  expect(actual).toEqual({ code, message: expect.stringMatching(message) });
  return error;
}

/** Checks that `call` throws a MetalKVError with that code and a matching message, and gives it. */
export function expectError(call, code, message = /./) {
  let thrown;
  try {
    call();
  } catch (error) {
    thrown = error;
  }
  return expectCode(thrown, code, message);
}

/** Like `expectError`, for a promise. */
export async function expectRejection(promise, code, message = /./) {
  const thrown = await promise.then(
    () => undefined,
    (error) => error,
  );
  return expectCode(thrown, code, message);
}
