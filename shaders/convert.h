// Loads, stores and conversions of floats, a quad (four values) at a time. What is stored goes
// through integers alone, because the GPU may flush subnormals and change NaNs.
#pragma once

#include "pointers.h"

inline bool isQuantized(uint type) { return type == kQ8 || type == kQ4; }

// The size of `count` values. For Q4, `count` is even.
inline uint bytesOf(uint type, uint count) {
  if (type == kQ4) return count / 2;
  if (type == kQ8) return count;
  return type == kF16 || type == kBF16 ? count * 2 : count * 4;
}

inline uint loadElement(const device uchar* values, uint type, uint index) {
  if (type == kF32) return reinterpret_cast<const device uint*>(values)[index];
  return reinterpret_cast<const device ushort*>(values)[index];
}

inline void storeElement(device uchar* values, uint type, uint index, uint bits) {
  if (type == kF32) {
    reinterpret_cast<device uint*>(values)[index] = bits;
  } else {
    reinterpret_cast<device ushort*>(values)[index] = ushort(bits);
  }
}

// Packed vectors need only the alignment of their elements, which is all that the host promises.
inline uint4 loadWholeQuad(const device uchar* values, uint type, uint index) {
  const device uchar* at = values + bytesOf(type, index);
  if (type == kF32) return uint4(*reinterpret_cast<const device packed_uint4*>(at));
  return uint4(ushort4(*reinterpret_cast<const device packed_ushort4*>(at)));
}

// The bits of four values from `index` on, with zeros for those at or past `dim`.
inline uint4 loadQuad(const device uchar* values, uint type, uint index, uint dim) {
  if (index + 4 <= dim) return loadWholeQuad(values, type, index);
  uint4 bits = uint4(0);
  UNROLL for (uint i = 0; i < 3; ++i) {
    if (index + i < dim) bits[i] = loadElement(values, type, index + i);
  }
  return bits;
}

inline void storeQuad(device uchar* values, uint type, uint index, uint dim, uint4 bits) {
  device uchar* at = values + bytesOf(type, index);
  if (index + 4 > dim) {
    UNROLL for (uint i = 0; i < 3; ++i) {
      if (index + i < dim) storeElement(values, type, index + i, bits[i]);
    }
  } else if (type == kF32) {
    *reinterpret_cast<device packed_uint4*>(at) = packed_uint4(bits);
  } else {
    *reinterpret_cast<device packed_ushort4*>(at) = packed_ushort4(ushort4(bits));
  }
}

// value / 2^shift, to the nearest, with ties to even. `shift` is from 1 to 31.
inline uint shiftToNearest(uint value, uint shift) {
  return (value + (1U << (shift - 1)) - 1 + ((value >> shift) & 1)) >> shift;
}

inline uint f16ToF32(uint bits) {
  const uint signBit = (bits & 0x8000) << 16;
  const uint magnitude = bits & 0x7fff;
  if (magnitude > 0x7c00) return signBit | 0x7fc00000 | (magnitude << 13);
  if (magnitude == 0x7c00) return signBit | 0x7f800000;
  if (magnitude >= 0x0400) return signBit | ((magnitude << 13) + 0x38000000);
  if (magnitude == 0) return signBit;
  // A subnormal is a small integer, which a float holds exactly, times 2^-24.
  return signBit | (as_type<uint>(float(magnitude)) - (24U << 23));
}

inline uint f32ToF16(uint bits) {
  const uint signBit = (bits >> 16) & 0x8000;
  const uint magnitude = bits & 0x7fffffff;
  const uint mantissa = bits & 0x007fffff;
  const uint exponent = magnitude >> 23;
  if (magnitude > 0x7f800000) return signBit | 0x7e00 | (mantissa >> 13);
  if (exponent > 142) return signBit | 0x7c00;
  if (exponent > 112) return signBit | shiftToNearest(magnitude - 0x38000000, 13);
  if (exponent < 102) return signBit;
  return signBit | shiftToNearest(mantissa | 0x00800000, 126 - exponent);
}

inline uint f32ToBF16(uint bits) {
  return (bits & 0x7fffffff) > 0x7f800000 ? (bits >> 16) | 0x40 : shiftToNearest(bits, 16);
}

inline uint toF32(uint bits, uint type) {
  if (type == kF16) return f16ToF32(bits);
  return type == kBF16 ? bits << 16 : bits;
}

inline uint fromF32(uint bits, uint type) {
  if (type == kF16) return f32ToF16(bits);
  return type == kBF16 ? f32ToBF16(bits) : bits;
}

inline uint4 convertQuad(uint4 bits, uint from, uint to) {
  if (from == to) return bits;
  UNROLL for (uint i = 0; i < 4; ++i) bits[i] = fromF32(toF32(bits[i], from), to);
  return bits;
}

// For arithmetic, where the hardware's own conversion will do.
inline float4 floatsOf(uint4 bits, uint type) {
  if (type == kF16) return float4(as_type<half4>(ushort4(bits)));
  return as_type<float4>(type == kBF16 ? bits << uint4(16) : bits);
}
