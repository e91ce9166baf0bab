// Affine quantization. Every step is exact or correctly rounded, and none can be contracted with
// the next or turn on a subnormal, so a GPU that rounds to the nearest gives the CPU's codes.
#pragma once

#include "convert.h"

constant constexpr uint kSmallestKept = 27U << 23;  // 2^-100
constant constexpr uint kLargestKept = 253U << 23;  // 2^126
constant constexpr uint kLargestF16 = 0x477fe000;   // 65504

// NaNs and tiny values become +0, and the rest are clamped to the float whose bits are `largest`.
inline float4 cleanQuad(uint4 bits, uint largest) {
  UNROLL for (uint i = 0; i < 4; ++i) {
    const uint magnitude = bits[i] & 0x7fffffff;
    const bool dropped = magnitude < kSmallestKept || magnitude > 0x7f800000;
    bits[i] = dropped ? 0U : (bits[i] & 0x80000000) | min(magnitude, largest);
  }
  return as_type<float4>(bits);
}

inline float valueOf(uint bits, uint type) { return as_type<float>(toF32(bits, type)); }

// The bits of the largest value of `type` that is at most `value`.
inline uint roundedDown(float value, uint type) {
  const uint nearest = fromF32(as_type<uint>(value), type);
  if (valueOf(nearest, type) <= value) return nearest;
  return value < 0.0f ? nearest + 1 : nearest - 1;
}

// The bits of the smallest value of `type` that is at least `value`, which is not negative.
inline uint roundedUp(float value, uint type) {
  const uint nearest = fromF32(as_type<uint>(value), type);
  return valueOf(nearest, type) < value ? nearest + 1 : nearest;
}

inline void storeCodes(device uchar* token, uint type, uint index, uint4 codes) {
  device uchar* at = token + bytesOf(type, index);
  if (type == kQ8) {
    *reinterpret_cast<device uint*>(at) = codes.x | codes.y << 8 | codes.z << 16 | codes.w << 24;
  } else {
    *reinterpret_cast<device ushort*>(at) =
        ushort(codes.x | codes.y << 4 | codes.z << 8 | codes.w << 12);
  }
}

inline float4 nibblesOf(uint bits) {
  return float4((uint4(bits) >> uint4(0, 4, 8, 12)) & uint4(15));
}

inline float4 loadCodes(const device uchar* token, uint type, uint index) {
  const device uchar* at = token + bytesOf(type, index);
  if (type == kQ8) return float4(as_type<uchar4>(*reinterpret_cast<const device uint*>(at)));
  return nibblesOf(*reinterpret_cast<const device ushort*>(at));
}

// The floats of one group in a tensor.
struct DenseGroup {
  const device uchar* values;
  uint type;
};

// The f32 bits of the quad at `index`.
inline uint4 bitsAt(thread const DenseGroup& group, uint index) {
  return convertQuad(loadWholeQuad(group.values, group.type, index), group.type, kF32);
}

// Quantizes `values`, which `bitsAt` reads, into group number `group` of a token.
template <typename Group>
inline void quantizeGroup(thread const Group& values, device uchar* token, constant Plane& plane,
                          uint group) {
  const uint size = 1U << plane.groupShift;
  const uint scaleType = plane.scaleType;
  const uint largest = scaleType == kF16 ? uint(kLargestF16) : uint(kLargestKept);
  float4 lows = float4(FLT_MAX);
  float4 highs = float4(-FLT_MAX);
  for (uint index = 0; index < size; index += 4) {
    const float4 cleaned = cleanQuad(bitsAt(values, index), largest);
    lows = min(lows, cleaned);
    highs = max(highs, cleaned);
  }
  const float low = min(min(lows.x, lows.y), min(lows.z, lows.w));
  const float high = max(max(highs.x, highs.y), max(highs.z, highs.w));

  const uint biasBits = roundedDown(low, scaleType);
  const float base = valueOf(biasBits, scaleType);
  const float exactScale = (high - base) * (plane.type == kQ8 ? 1.0f / 255.0f : 1.0f / 15.0f);
  const bool level = as_type<uint>(exactScale) < kSmallestKept;
  const uint scaleBits = level ? 0U : roundedUp(exactScale, scaleType);
  storeElement(token + plane.codeBytes, scaleType, 2 * group, scaleBits);
  storeElement(token + plane.codeBytes, scaleType, 2 * group + 1, biasBits);

  const float4 scale = float4(valueOf(scaleBits, scaleType));
  const float4 top = float4(plane.type == kQ8 ? 255.0f : 15.0f);
  for (uint index = 0; index < size; index += 4) {
    uint4 codes = uint4(0);
    if (!level) {
      const float4 above = cleanQuad(bitsAt(values, index), largest) - float4(base);
      codes = uint4(clamp(rint(above / scale), float4(0.0f), top));
    }
    storeCodes(token, plane.type, group * size + index, codes);
  }
}

// The bits of a group's scale in x, and of its bias in y.
inline uint4 loadScaleAndBias(const device uchar* scales, uint scaleType, uint group) {
  const device uint* words = reinterpret_cast<const device uint*>(scales);
  if (scaleType == kF32) {
    return uint4(uint2(reinterpret_cast<const device packed_uint2*>(scales)[group]), 0U, 0U);
  }
  const uint both = words[group];
  return uint4(both & 0xffff, both >> 16, 0U, 0U);
}

// The f32 bits of a token's quad at `index`.
inline uint4 dequantizeQuad(const device uchar* token, constant Plane& plane, uint index) {
  const uint4 pair =
      loadScaleAndBias(token + plane.codeBytes, plane.scaleType, index >> plane.groupShift);
  return as_type<uint4>(fma(loadCodes(token, plane.type, index),
                            float4(valueOf(pair.x, plane.scaleType)),
                            float4(valueOf(pair.y, plane.scaleType))));
}
