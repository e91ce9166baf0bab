// The kinds of cache that the property tests mix, and how to feed each of them.

import fc from 'fast-check';
import { build } from '../support/plans';

export const BOUND = 96;

const float = fc.constantFrom('f32', 'f16', 'bf16');
const small = (min, max) => fc.integer({ min, max });
const windowing = fc.oneof(
  {
    weight: 4,
    arbitrary: fc.record({
      window: small(1, 12),
      sinks: fc.constantFrom(0, 0, 1, 3, 5),
      rewindSlack: small(0, 5),
    }),
  },
  fc.record({ chunkSize: small(1, 12), rewindSlack: small(0, 5) }),
);

const floatHeads = fc.record({
  kvHeads: small(1, 2),
  headDim: fc.constantFrom(1, 3, 8),
  valueDim: fc.constantFrom(1, 4, 5),
  dtype: float,
  valueDtype: float,
});

// The Hadamard matrix of 64 has no rounding, so the reference finds the very same codes.
const quantizedHeads = fc
  .record({
    kvHeads: fc.constant(1),
    dtype: fc.constantFrom('q8', 'q4'),
    valueDtype: fc.constantFrom('q8', 'q4', 'f16'),
    groupSize: fc.constant(32),
    scaleDtype: float,
    rotate: fc.constantFrom(false, false, true),
    exactTokens: fc.constantFrom(0, 0, 1, 3, 8),
  })
  .map((heads) => ({
    ...heads,
    headDim: heads.rotate ? 64 : 32,
    valueDim: heads.rotate ? 64 : 32,
  }));

function kv(heads, window, contiguous) {
  return fc.tuple(heads, window, contiguous).map(([geometry, ring, isContiguous]) => ({
    name: 'kv',
    options: { ...geometry, ...ring, contiguous: isContiguous, maxTokens: BOUND },
    planes: [
      { name: 'keys', shape: [geometry.kvHeads, geometry.headDim], dtype: geometry.dtype },
      { name: 'values', shape: [geometry.kvHeads, geometry.valueDim], dtype: geometry.valueDtype },
    ],
  }));
}

const anyHeads = fc.oneof({ arbitrary: floatHeads, weight: 2 }, quantizedHeads);

export const fullKind = kv(anyHeads, fc.constant({}), fc.constantFrom(false, false, true));
export const ringKind = kv(anyHeads, windowing, fc.constantFrom(false, false, true));

export const mlaKind = fc.tuple(float, fc.boolean()).map(([dtype, dsa]) => ({
  name: 'mla',
  options: {
    kvLoraRank: 5,
    ropeHeadDim: 2,
    dsa: dsa ? { headDim: 3 } : undefined,
    dtype,
    maxTokens: BOUND,
  },
  planes: [
    { name: 'latent', shape: [5], dtype },
    { name: 'rope', shape: [2], dtype },
    ...(dsa ? [{ name: 'dsa', shape: [3], dtype }] : []),
  ],
}));

export const hiddenKind = float.map((dtype) => ({
  name: 'hidden',
  options: { width: 3, dtype, maxTokens: BOUND },
  planes: [{ name: 'hidden', shape: [3], dtype }],
}));

export const recurrentKind = fc.tuple(float, small(1, 4)).map(([dtype, count]) => {
  const shapes = [[2, 3], [1], [5], [2]].slice(0, count);
  return {
    name: 'recurrent',
    options: { shapes, dtype },
    planes: shapes.map((shape) => ({ shape, dtype })),
  };
});

export const anyKind = fc.oneof(fullKind, ringKind, ringKind, mlaKind, hiddenKind, recurrentKind);

/** A cache of one kind, or a model of several. */
export function makeCache(device, kinds) {
  const plans = kinds.map(({ name, options }) => ({ kind: name, ...options }));
  return build(device, plans.length === 1 ? plans[0] : plans);
}
