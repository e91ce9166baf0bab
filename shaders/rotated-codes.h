// Quantized values in threadgroup memory, where they can be rotated and turned. Each function
// works on the quads that a lane owns, unless it says otherwise.
#pragma once

#include "quantize.h"
#include "rotation.h"

// Low enough that the sum of a block is finite.
constant constexpr uint kLargestRotated = 245U << 23;  // 2^118

inline void cleanQuads(thread const SharedQuads& shared, uint largest) {
  for (uint at = shared.lane; at < shared.count; at += shared.lanes) {
    const float4 raw = shared.quads[at];
    shared.quads[at] = cleanQuad(as_type<uint4>(raw), largest);
  }
}

// From a plane's values to what it stores, or back. Clean values give no subnormal or infinite sum.
inline void rotateAsStored(thread const SharedQuads& shared, constant Plane& plane) {
  if (plane.rotationBlock == 0) return;
  const uint largest = plane.scaleType == kF16 ? uint(kLargestF16) : uint(kLargestRotated);
  cleanQuads(shared, largest);
  rotateQuads(shared, plane.rotationBlock);
  cleanQuads(shared, largest);
}

// A group for `quantizeGroup`.
struct SharedGroup {
  const threadgroup float4* quads;
};

inline uint4 bitsAt(thread const SharedGroup& group, uint index) {
  const float4 four = group.quads[index / 4];
  return as_type<uint4>(four);
}

// Where the shared values lie in a token: in runs of `count`, which begin `stride` apart.
struct Placing {
  uint first;
  uint count;
  uint stride;
};

inline uint placeOf(Placing placing, uint index) {
  return placing.first + index / placing.count * placing.stride + index % placing.count;
}

// Fills the quads with a token's values, rotated back.
inline void decodeShared(thread const SharedQuads& shared, const device uchar* token,
                         constant Plane& plane, Placing placing) {
  for (uint at = shared.lane; at < shared.count; at += shared.lanes) {
    shared.quads[at] = as_type<float4>(dequantizeQuad(token, plane, placeOf(placing, 4 * at)));
  }
  rotateAsStored(shared, plane);
}

// Rotates and stores the quads, which may have come from the same place.
inline void encodeShared(thread const SharedQuads& shared, device uchar* token,
                         constant Plane& plane, Placing placing) {
  rotateAsStored(shared, plane);
  threadgroup_barrier(mem_flags::mem_device | mem_flags::mem_threadgroup);
  const uint shift = plane.groupShift;
  for (uint at = shared.lane << shift; at < 4 * shared.count; at += shared.lanes << shift) {
    const SharedGroup group = {shared.quads + at / 4};
    quantizeGroup(group, token, plane, placeOf(placing, at) >> shift);
  }
}
