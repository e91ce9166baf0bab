// Reductions across the threads of a threadgroup. All its threads must call them together.
#pragma once

#include "pointers.h"

// Whether SIMD shuffles passed the probe. Without them, only threadgroup memory is used.
constant uint kShuffle [[function_constant(kShuffleIndex)]];

struct Lanes {
  threadgroup float4* exchange;  // [count]; a reduction may overwrite it, after a barrier
  uint index;
  uint count;  // a power of two, from kShuffleWidth to kMaxLanes
};

inline void barrier() { threadgroup_barrier(mem_flags::mem_threadgroup); }

// The value of lane `index ^ apart`.
inline float4 swapWith(thread const Lanes& lanes, float4 value, uint apart) {
  if (kShuffle != 0 && apart < kShuffleWidth) {
    return simd_shuffle_xor(value, ushort(apart));
  }
  barrier();
  lanes.exchange[lanes.index] = value;
  barrier();
  return lanes.exchange[lanes.index ^ apart];
}

// Sums over the lanes that are a multiple of `stride` apart within each aligned run of `width`.
inline float4 sumAcross(thread const Lanes& lanes, float4 value, uint stride, uint width) {
  for (uint apart = stride; apart < width; apart *= 2) value += swapWith(lanes, value, apart);
  return value;
}

inline float4 maxAcross(thread const Lanes& lanes, float4 value, uint stride, uint width) {
  for (uint apart = stride; apart < width; apart *= 2) {
    value = max(value, swapWith(lanes, value, apart));
  }
  return value;
}
