// Writes and fetches of rotated planes. A threadgroup takes up to kRotatedValues values of one
// token, which are whole blocks.

#include "move.h"
#include "rotated-codes.h"

// How many quads a threadgroup takes, of those from value `first` of a token on.
inline uint quadsFrom(constant Plane& plane, uint first) {
  const uint width = plane.heads * plane.dim;
  return first < width ? min(width - first, uint(kRotatedValues)) / 4 : 0U;
}

// Where value `index` of a token lies in its tensor.
inline device uchar* denseValue(thread const Move& token, uint index) {
  return token.dense + index / token.dim * token.headStride +
         bytesOf(token.denseType, index % token.dim);
}

kernel void kv_rotate_in(SLOT_ARGUMENTS,  // pages or rings, and tensors in either layout
                         constant MoveParams& params [[buffer(kParamsIndex)]],
                         const device MoveSegment* segments
                         [[buffer(kSegmentsIndex)]],                    // [segmentCount]
                         threadgroup float4* quads [[threadgroup(0)]],  // [values / 4]
                         uint3 at [[threadgroup_position_in_grid]],     // (part, token, plane)
                         uint3 local [[thread_position_in_threadgroup]],
                         uint3 size [[threads_per_threadgroup]]) {
  constant Plane& plane = params.planes[at.z];
  const uint first = at.x * kRotatedValues;
  const SharedQuads shared = {quads, quadsFrom(plane, first), local.x, size.x};
  if (shared.count == 0) return;
  const Slots slots = {{SLOT_POINTERS}};
  const Move token = findMove(slots, params, segments, at, params.ringCapacity > 0);
  for (uint own = shared.lane; own < shared.count; own += shared.lanes) {
    const DenseGroup four = {denseValue(token, first + 4 * own), token.denseType};
    quads[own] = as_type<float4>(bitsAt(four, 0));
  }
  const Placing placing = {first, kRotatedValues, 0};
  encodeShared(shared, token.cached, plane, placing);
}

kernel void kv_rotate_out(SLOT_ARGUMENTS,  // pages, and tensors in either layout
                          constant MoveParams& params [[buffer(kParamsIndex)]],
                          const device MoveSegment* segments
                          [[buffer(kSegmentsIndex)]],                    // [segmentCount]
                          threadgroup float4* quads [[threadgroup(0)]],  // [values / 4]
                          uint3 at [[threadgroup_position_in_grid]],     // (part, token, plane)
                          uint3 local [[thread_position_in_threadgroup]],
                          uint3 size [[threads_per_threadgroup]]) {
  constant Plane& plane = params.planes[at.z];
  const uint first = at.x * kRotatedValues;
  const SharedQuads shared = {quads, quadsFrom(plane, first), local.x, size.x};
  if (shared.count == 0) return;
  const Slots slots = {{SLOT_POINTERS}};
  const Move token = findMove(slots, params, segments, at, false);
  const Placing placing = {first, kRotatedValues, 0};
  if (token.cached != nullptr) decodeShared(shared, token.cached, plane, placing);
  for (uint own = shared.lane; own < shared.count; own += shared.lanes) {
    float4 four = float4(0.0f);
    if (token.cached != nullptr) four = quads[own];
    storeQuad(denseValue(token, first + 4 * own), token.denseType, 0, 4,
              convertQuad(as_type<uint4>(four), kF32, token.denseType));
  }
}
