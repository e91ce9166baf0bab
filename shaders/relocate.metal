// Turns stored heads by RoPE, in place. A relocation has copied them there.

#include "rotated-codes.h"

// A tiny product counts as +0. Passing through integers also keeps it from being fused with a sum.
inline float productOf(uint bits, float factor) {
  const uint product = as_type<uint>(as_type<float>(bits) * factor);
  return as_type<float>((product & 0x7fffffff) < kSmallestKept ? 0U : product);
}

// The bits of own * cosine + partner * sine, with the one NaN that the CPU gives too.
inline uint turnedBits(uint own, float cosine, uint partner, float sine) {
  const uint sum = as_type<uint>(productOf(own, cosine) + productOf(partner, sine));
  return (sum & 0x7fffffff) > 0x7f800000 ? 0x7fc00000U : sum;
}

inline uint2 turnPair(uint first, uint second, const device Angle& angle) {
  return uint2(turnedBits(first, angle.cosine, second, -angle.sine),
               turnedBits(second, angle.cosine, first, angle.sine));
}

// Where the two values of pair `number` lie, counting through heads that are `dim` apart.
inline uint2 pairAt(constant RelocateParams& params, uint number, uint dim, uint offset) {
  const uint pair = number % params.pairs;
  const uint start = number / params.pairs * dim + offset;
  if (params.interleaved != 0) return uint2(start + 2 * pair, start + 2 * pair + 1);
  return uint2(start + pair, start + pair + params.pairs);
}

inline device uchar* findToken(thread const Slots& slots, constant RelocateParams& params,
                               const device MoveSegment* segments, uint number) {
  const device MoveSegment& segment = segments[findSegment(segments, params.segmentCount, number)];
  return pointerTo(slots,
                   segment.planes[0] + ulong(number - segment.start) * params.plane.tokenBytes);
}

kernel void kv_turn_floats(SLOT_ARGUMENTS,  // pages of floats [tokens, heads, dim]
                           constant RelocateParams& params [[buffer(kParamsIndex)]],
                           const device MoveSegment* segments
                           [[buffer(kSegmentsIndex)]],                          // [segmentCount]
                           const device Angle* angles [[buffer(kTasksIndex)]],  // [pairs]
                           uint3 at [[thread_position_in_grid]]) {              // (lane, token, 0)
  if (at.y >= params.tokens) return;
  const Slots slots = {{SLOT_POINTERS}};
  device uchar* token = findToken(slots, params, segments, at.y);
  const uint type = params.plane.type;
  for (uint number = at.x; number < params.plane.heads * params.pairs; number += params.lanes) {
    const uint2 places = pairAt(params, number, params.plane.dim, params.offset);
    const uint2 bits =
        turnPair(toF32(loadElement(token, type, places.x), type),
                 toF32(loadElement(token, type, places.y), type), angles[number % params.pairs]);
    storeElement(token, type, places.x, fromF32(bits.x, type));
    storeElement(token, type, places.y, fromF32(bits.y, type));
  }
}

// A threadgroup decodes the turned part of some heads of a token, and quantizes it again.
kernel void kv_turn_codes(SLOT_ARGUMENTS,  // quantized pages [tokens, heads, dim]
                          constant RelocateParams& params [[buffer(kParamsIndex)]],
                          const device MoveSegment* segments
                          [[buffer(kSegmentsIndex)]],                          // [segmentCount]
                          const device Angle* angles [[buffer(kTasksIndex)]],  // [pairs]
                          threadgroup float4* quads [[threadgroup(0)]],  // [heads, partCount / 4]
                          uint3 at [[threadgroup_position_in_grid]],     // (some heads, token, 0)
                          uint3 local [[thread_position_in_threadgroup]],
                          uint3 size [[threads_per_threadgroup]]) {
  const Slots slots = {{SLOT_POINTERS}};
  device uchar* token = findToken(slots, params, segments, at.y);
  constant Plane& plane = params.plane;
  const uint firstHead = at.x * params.heads;
  const uint heads = min(params.heads, plane.heads - firstHead);
  const SharedQuads shared = {quads, heads * params.partCount / 4, local.x, size.x};
  const Placing placing = {firstHead * plane.dim + params.partFirst, params.partCount, plane.dim};
  decodeShared(shared, token, plane, placing);

  barrier();
  threadgroup float* values = reinterpret_cast<threadgroup float*>(quads);
  for (uint number = shared.lane; number < heads * params.pairs; number += shared.lanes) {
    const uint2 places = pairAt(params, number, params.partCount, params.offset - params.partFirst);
    const float first = values[places.x];
    const float second = values[places.y];
    const uint2 bits =
        turnPair(as_type<uint>(first), as_type<uint>(second), angles[number % params.pairs]);
    values[places.x] = as_type<float>(bits.x);
    values[places.y] = as_type<float>(bits.y);
  }
  barrier();
  encodeShared(shared, token, plane, placing);
}
