// The Hadamard rotation of core/format.h. Its steps are those of the CPU's, in the same order:
// butterflies of values that are 1, 2, 4 and so on apart, and then one multiplication.
#pragma once

#include "lanes.h"

// Values that the threads of a threadgroup work on together. Each lane owns the quads `lane`,
// `lane + lanes` and so on, and needs a barrier before it touches another's.
struct SharedQuads {
  threadgroup float4* quads;
  uint count;
  uint lane;
  uint lanes;
};

// The butterflies of values that are 1 and 2 apart.
inline float4 butterfliesWithin(float4 four) {
  const float4 near = float4(four.x + four.y, four.x - four.y, four.z + four.w, four.z - four.w);
  return float4(near.x + near.z, near.y + near.w, near.x - near.z, near.y - near.w);
}

// The float nearest to 1 / sqrt(block), for a power of two.
inline float rotationFactor(uint block) {
  const uint exponent = ctz(block);
  return as_type<float>((exponent % 2 == 0 ? 0x3f800000U : 0x3f3504f3U) - (exponent / 2 << 23));
}

// Rotates whole blocks of `block` values in place. All threads of the threadgroup call it together.
// A lane may write its own quads right before, and read them right after.
inline void rotateQuads(thread const SharedQuads& shared, uint block) {
  threadgroup float4* quads = shared.quads;
  for (uint at = shared.lane; at < shared.count; at += shared.lanes) {
    quads[at] = butterfliesWithin(quads[at]);
  }
  for (uint apart = 1; apart < block / 4; apart *= 2) {
    barrier();
    for (uint pair = shared.lane; pair < shared.count / 2; pair += shared.lanes) {
      const uint at = 2 * pair - (pair & (apart - 1));
      const float4 first = quads[at];
      const float4 second = quads[at + apart];
      quads[at] = first + second;
      quads[at + apart] = first - second;
    }
  }
  barrier();
  const float4 factor = float4(rotationFactor(block));
  for (uint at = shared.lane; at < shared.count; at += shared.lanes) quads[at] = quads[at] * factor;
}
