#include <metal_stdlib>
using namespace metal;

kernel void produce(constant uint2& sizes [[buffer(0)]],  // (count, first)
                    device float* target [[buffer(1)]],   // [count]
                    uint i [[thread_position_in_grid]]) {
  if (i < sizes.x) target[i] = float((sizes.y + i) % 61) - 30.0f;
}

kernel void score(constant uint2& sizes [[buffer(0)]],       // (tokens, width)
                  const device float* keys [[buffer(1)]],    // [tokens, width]
                  const device float* values [[buffer(2)]],  // [tokens, width]
                  device float* out [[buffer(3)]],           // [tokens]
                  uint token [[thread_position_in_grid]]) {
  if (token >= sizes.x) return;
  float sum = 0.0f;
  for (uint i = token * sizes.y; i < (token + 1) * sizes.y; i++) sum += keys[i] * values[i];
  out[token] = sum;
}
