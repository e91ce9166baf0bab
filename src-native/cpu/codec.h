// Moves values into and out of one stored token, whatever its format.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/format.h"
#include "cpu/kernels.h"

namespace metalkv::cpu {

// `first` and `count` are in values, and in a quantized format they cover whole groups, or whole
// blocks if it is rotated. In a float format they may run on into the tokens that follow.
class Codec {
 public:
  Codec(const Kernels& kernels, const Format& format) : kernels_(kernels), format_(format) {}

  // These two hide the rotation: values are rotated on their way in, and back on their way out.
  void encode(const std::byte* source, DType from, std::byte* token, uint64_t first,
              uint64_t count) const;
  void decode(const std::byte* token, uint64_t first, uint64_t count, void* target, DType to) const;

  // Decodes one head of each token to a line of f32, as it is stored: a rotated head stays so. The
  // lines are `stride` floats apart.
  void unpackHead(std::span<const std::byte* const> tokens, uint64_t head, float* target,
                  size_t stride) const;

  // The values or codes of one head of these tokens.
  Wanted headOf(std::span<const std::byte* const> tokens, uint64_t head) const {
    return {tokens, static_cast<size_t>(offsetOf(head * format_.dim)),
            static_cast<size_t>(offsetOf(format_.dim))};
  }

  // Where value `index`, or its code, lies in a token.
  uint64_t offsetOf(uint64_t index) const { return index * bitsOf(format_.dtype) / 8; }

  // Where the scale and bias of a quantized group lie in a token.
  uint64_t affineOffsetOf(uint64_t group) const {
    return format_.codeBytes() + group * 2 * bytesOf(format_.scaleType);
  }

 private:
  // At most one chunk.
  void dequantize(const std::byte* token, uint64_t first, uint64_t count, float* values) const;

  // From a plane's values to what it stores, or back.
  void rotateAsStored(float* values, uint64_t count) const;

  const Kernels& kernels_;
  const Format& format_;
};

}  // namespace metalkv::cpu
