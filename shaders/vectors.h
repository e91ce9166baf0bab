// Reads head vectors in place, as floats, whatever their format.
#pragma once

#include "quantize.h"

// The formats of the two planes are function constants, so that inner loops do not branch on them.
constant uint kFirstType [[function_constant(kFirstTypeIndex)]];
constant uint kFirstScaleType [[function_constant(kFirstScaleTypeIndex)]];
constant uint kSecondType [[function_constant(kSecondTypeIndex)]];
constant uint kSecondScaleType [[function_constant(kSecondScaleTypeIndex)]];

struct HeadVector {
  const device uchar* values;  // null for a vector that must not be read, and counts as zeros
  const device uchar* scales;
  uint type;
  uint scaleType;
  uint groupShift;
  uint dim;
};

// One head of a cached token, which may be null. `which` is the number of its plane.
inline HeadVector cachedVector(const device uchar* token, constant Plane& plane, uint which,
                               uint head) {
  HeadVector found = {nullptr, nullptr, kFirstType, kFirstScaleType, plane.groupShift, plane.dim};
  if (which == 1) {
    found.type = kSecondType;
    found.scaleType = kSecondScaleType;
  }
  if (token != nullptr) {
    const uint first = head * plane.dim;
    found.values = token + bytesOf(found.type, first);
    if (isQuantized(found.type)) {
      found.scales =
          token + plane.codeBytes + bytesOf(found.scaleType, 2 * (first >> plane.groupShift));
    }
  }
  return found;
}

inline HeadVector denseVector(thread const Slots& slots, constant Tensor& dense, uint row,
                              uint column, uint head, bool present) {
  HeadVector found = {nullptr, nullptr, dense.type, kF32, 0, dense.dim};
  if (present) found.values = pointerTo(slots, dense, row, column, head);
  return found;
}

// Four values from `index` on, with zeros past the end. `whole` promises that 4 divides the dim.
inline float4 readQuad(thread const HeadVector& from, uint index, bool whole) {
  if (from.values == nullptr || index >= from.dim) return float4(0.0f);
  if (isQuantized(from.type)) {
    const uint4 bits = loadScaleAndBias(from.scales, from.scaleType, index >> from.groupShift);
    const float4 pair = floatsOf(bits, from.scaleType);
    return fma(loadCodes(from.values, from.type, index), float4(pair.x), float4(pair.y));
  }
  const uint4 bits = whole ? loadWholeQuad(from.values, from.type, index)
                           : loadQuad(from.values, from.type, index, from.dim);
  return floatsOf(bits, from.type);
}

// Quad number `q` of 16 bytes. Quantized codes come without their scale and bias.
inline float4 quadOf(uint4 bits, uint type, uint q) {
  if (type == kF32) return as_type<float4>(bits);
  if (type == kQ8) return float4(as_type<uchar4>(uint(bits[q])));
  if (type == kQ4) return nibblesOf(bits[q / 2] >> (q % 2 * 16));
  return floatsOf(uint4(as_type<ushort4>(uint2(uint(bits[2 * q]), uint(bits[2 * q + 1])))), type);
}

// One plane of the token that is `offset` tokens into a segment.
inline const device uchar* tokenIn(thread const Slots& slots, const device KeySegment& segment,
                                   constant Plane& plane, uint which, uint offset) {
  return pointerTo(slots, segment.planes[which] + ulong(offset) * plane.tokenBytes);
}

// The products of one quad with four others, which lie `pitch` apart.
inline float4 dotFour(const threadgroup float4* quads, uint pitch, float4 other) {
  return float4(dot(quads[0], other), dot(quads[pitch], other), dot(quads[2 * pitch], other),
                dot(quads[3 * pitch], other));
}
