// How values lie in memory. docs/architecture.md gives the rules of conversion and quantization.
#pragma once

#include <algorithm>
#include <cstdint>

namespace metalkv {

// The numbers are shared with lib/device/dtype.ts and the shaders.
enum class DType : uint8_t { F32 = 0, F16 = 1, BF16 = 2, I32 = 3, Q8 = 4, Q4 = 5 };

constexpr bool isQuantized(DType dtype) { return dtype == DType::Q8 || dtype == DType::Q4; }

constexpr bool isFloat(DType dtype) { return dtype <= DType::BF16; }

constexpr uint32_t bitsOf(DType dtype) {
  switch (dtype) {
    case DType::F16:
    case DType::BF16:
      return 16;
    case DType::Q8:
      return 8;
    case DType::Q4:
      return 4;
    default:
      return 32;
  }
}

// Rounded up for Q4, whose elements are half a byte.
constexpr uint32_t bytesOf(DType dtype) { return (bitsOf(dtype) + 7) / 8; }

constexpr uint32_t kMaxRotationBlock = 256;

// One token of one plane: `heads` vectors of `dim` values, one after another.
//
// A quantized token holds the codes of all its heads (Q4: the low nibble first), then a scale and a
// bias of `scaleType` for each group of `groupSize` values. A value is code * scale + bias.
//
// A rotated token holds each block of a head multiplied by the orthonormal Hadamard matrix of
// Sylvester, which is its own inverse. Every operation hides that: tensors are never rotated.
struct Format {
  DType dtype = DType::F32;
  DType scaleType = DType::F16;
  uint32_t groupSize = 0;  // 32, 64 or 128, and a divisor of `dim`; unused for floats
  uint32_t heads = 0;
  uint32_t dim = 0;
  bool rotated = false;  // only if it is quantized

  // The values in a block: the largest power of two that divides `dim`, up to the limit.
  constexpr uint32_t rotationBlock() const { return std::min(dim & (~dim + 1), kMaxRotationBlock); }

  constexpr uint64_t width() const { return uint64_t{heads} * dim; }
  constexpr uint64_t codeBytes() const { return width() * bitsOf(dtype) / 8; }
  constexpr uint64_t tokenBytes() const {
    return codeBytes() + (isQuantized(dtype) ? width() / groupSize * 2 * bytesOf(scaleType) : 0);
  }
};

}  // namespace metalkv
