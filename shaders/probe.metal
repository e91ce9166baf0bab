#include "lanes.h"

// Reduces numbers whose answers the host knows, to learn whether this device's shuffles work.
kernel void kv_probe(device float* answers [[buffer(kScratchIndex)]],  // [threads, 2]
                     uint3 local [[thread_position_in_threadgroup]],
                     uint3 size [[threads_per_threadgroup]]) {
  threadgroup float4 exchange[kMaxLanes];
  const Lanes lanes = {exchange, local.x, size.x};
  const float4 own = float4(float(local.x));
  answers[2 * local.x] = sumAcross(lanes, own, 1, lanes.count).x;

  // A GPU may divide a threadgroup into SIMD groups in any way, and a sum does not show how.
  float strangers = 0.0f;
  for (uint apart = 1; apart < lanes.count; apart *= 2) {
    if (swapWith(lanes, own, apart).w != float(local.x ^ apart)) strangers += 1.0f;
  }
  answers[2 * local.x + 1] = strangers;
}
