// The rules of conversion and quantization, one value at a time. Vector code gives the same bits.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "core/format.h"

// Arrays of vectors stay in registers only if every loop over them is unrolled and every call
// that takes them is inlined.
#define METALKV_UNROLL _Pragma("GCC unroll 32")
#define METALKV_INLINE inline __attribute__((always_inline))

namespace metalkv::cpu {

template <class T>
T loadAs(const void* source) {
  T value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

template <class T>
void storeAs(void* target, T value) {
  std::memcpy(target, &value, sizeof value);
}

// Stands in for std::bit_cast, which Apple clang 14 lacks.
template <class To, class From>
To bitCast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return loadAs<To>(&value);
}

constexpr uint64_t divideUp(uint64_t value, uint64_t step) { return (value + step - 1) / step; }

constexpr uint64_t roundUp(uint64_t value, uint64_t step) { return divideUp(value, step) * step; }

// Group sizes are powers of two, so this needs no division.
constexpr size_t groupsIn(size_t values, size_t groupSize) {
  return values >> __builtin_ctzll(groupSize);
}

// An address that is not mapped is ignored, so this takes a number and not a pointer.
METALKV_INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address));  // NOLINT(performance-no-int-to-ptr)
}

inline float fromF16(uint16_t half) {
  const uint32_t sign = (half & 0x8000U) << 16;
  const uint32_t magnitude = half & 0x7fffU;
  uint32_t bits = (magnitude << 13) + ((127 - 15) << 23);
  if (magnitude < 0x0400) {
    bits = bitCast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  } else if (magnitude >= 0x7c00) {
    bits |= magnitude == 0x7c00 ? 0x7f800000U : 0x7fc00000U;
  }
  return bitCast<float>(sign | bits);
}

inline uint16_t toF16(float value) {
  const auto bits = bitCast<uint32_t>(value);
  const uint32_t sign = (bits >> 16) & 0x8000;
  const uint32_t magnitude = bits & 0x7fffffff;
  if (magnitude > 0x7f800000) return sign | 0x7e00 | ((magnitude >> 13) & 0x3ff);
  if (magnitude >= 0x47800000) return sign | 0x7c00;
  if (magnitude < 0x38800000) {
    // Floats next to 0.5 are as far apart as subnormal halves, so the addition does the rounding.
    const float shifted = std::fabs(value) + 0.5F;
    return sign | (bitCast<uint32_t>(shifted) & 0x7ff);
  }
  const uint32_t rounded = magnitude + 0xfff + ((magnitude >> 13) & 1);
  return sign | ((rounded >> 13) - ((127 - 15) << 10));
}

inline uint16_t toBF16(float value) {
  const auto bits = bitCast<uint32_t>(value);
  return std::isnan(value) ? (bits >> 16) | 0x40 : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

template <DType kType>
float loadFloat(const std::byte* source) {
  if constexpr (kType == DType::F16) return fromF16(loadAs<uint16_t>(source));
  if constexpr (kType == DType::BF16)
    return bitCast<float>(uint32_t{loadAs<uint16_t>(source)} << 16);
  if constexpr (kType == DType::F32) return loadAs<float>(source);
}

template <DType kType>
void storeFloat(std::byte* target, float value) {
  if constexpr (kType == DType::F16) storeAs(target, toF16(value));
  if constexpr (kType == DType::BF16) storeAs(target, toBF16(value));
  if constexpr (kType == DType::F32) storeAs(target, value);
}

// The nearest value of `type` at or above a `value` that lies within the type's finite range.
inline float ceilTo(DType type, float value) {
  if (type == DType::F32) return value;
  if (type == DType::F16 && std::fabs(value) < 0x1p-14F) {
    return std::ceil(value * 0x1p24F) * 0x1p-24F;
  }
  const uint32_t dropped = type == DType::F16 ? 0x1fff : 0xffff;
  const uint32_t bits = (bitCast<uint32_t>(value) + (value > 0 ? dropped : 0)) & ~dropped;
  return bitCast<float>(bits);
}

// What the codes of a quantized group stand for: code * scale + bias.
struct Affine {
  float scale;
  float bias;
};

// Smaller inputs and scales count as zero, so a GPU that flushes subnormals finds the same codes.
constexpr float kQuantizeFloor = 0x1p-100F;

constexpr float quantizeLimit(DType scaleType) {
  return scaleType == DType::F16 ? 65504.0F : 0x1p126F;
}

// Rounds outward, so that codes 0 to `levels` still span `low` to `high`.
inline Affine fitGroup(float low, float high, float levels, DType scaleType) {
  const float bias = -ceilTo(scaleType, -low);
  const float scale = (high - bias) * (1.0F / levels);
  return {scale < kQuantizeFloor ? 0.0F : ceilTo(scaleType, scale), bias};
}

}  // namespace metalkv::cpu
