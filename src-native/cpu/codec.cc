#include "cpu/codec.h"

#include <algorithm>

namespace metalkv::cpu {
namespace {

// Quantized values pass through f32 on the stack, this many at a time.
constexpr uint64_t kChunkValues = 1024;
constexpr uint64_t kChunkGroups = kChunkValues / 32;
static_assert(kChunkValues % kMaxRotationBlock == 0);

// Low enough that the sum of a block is finite.
constexpr float kRotateLimit = 0x1p118F;

}  // namespace

void Codec::encode(const std::byte* source, DType from, std::byte* token, uint64_t first,
                   uint64_t count) const {
  if (!isQuantized(format_.dtype)) {
    kernels_.convert(source, from, token + offsetOf(first), format_.dtype, count);
    return;
  }
  alignas(64) float values[kChunkValues];
  Affine affines[kChunkGroups];
  for (uint64_t done = 0; done < count; done += kChunkValues) {
    const uint64_t size = std::min(kChunkValues, count - done);
    const uint64_t at = first + done;
    kernels_.convert(source + done * bytesOf(from), from, values, DType::F32, size);
    if (format_.rotated) rotateAsStored(values, size);
    kernels_.quantize(format_, values, size, token + offsetOf(at), affines);
    kernels_.convert(affines, DType::F32, token + affineOffsetOf(groupsIn(at, format_.groupSize)),
                     format_.scaleType, groupsIn(size, format_.groupSize) * 2);
  }
}

void Codec::decode(const std::byte* token, uint64_t first, uint64_t count, void* target,
                   DType to) const {
  if (!isQuantized(format_.dtype)) {
    kernels_.convert(token + offsetOf(first), format_.dtype, target, to, count);
    return;
  }
  alignas(64) float values[kChunkValues];
  for (uint64_t done = 0; done < count; done += kChunkValues) {
    const uint64_t size = std::min(kChunkValues, count - done);
    dequantize(token, first + done, size, values);
    if (format_.rotated) rotateAsStored(values, size);
    kernels_.convert(values, DType::F32, static_cast<std::byte*>(target) + done * bytesOf(to), to,
                     size);
  }
}

void Codec::unpackHead(std::span<const std::byte* const> tokens, uint64_t head, float* target,
                       size_t stride) const {
  const uint64_t first = head * format_.dim;
  if (!isQuantized(format_.dtype)) {
    kernels_.widen[static_cast<size_t>(format_.dtype)](tokens, offsetOf(first), format_.dim, target,
                                                       stride);
    return;
  }
  for (size_t t = 0; t < tokens.size(); t++) {
    for (uint64_t done = 0; done < format_.dim; done += kChunkValues) {
      dequantize(tokens[t], first + done, std::min(kChunkValues, format_.dim - done),
                 target + t * stride + done);
    }
  }
}

void Codec::dequantize(const std::byte* token, uint64_t first, uint64_t count,
                       float* values) const {
  Affine affines[kChunkGroups];
  kernels_.convert(token + affineOffsetOf(groupsIn(first, format_.groupSize)), format_.scaleType,
                   affines, DType::F32, groupsIn(count, format_.groupSize) * 2);
  kernels_.dequantize(format_, token + offsetOf(first), affines, count, values);
}

// Clean values give no subnormal or infinite sum, and no NaN that would spread over the block.
void Codec::rotateAsStored(float* values, uint64_t count) const {
  const float limit = std::min(quantizeLimit(format_.scaleType), kRotateLimit);
  kernels_.rotation.clean(values, count, limit);
  kernels_.rotation.rotate(values, count, format_.rotationBlock());
  kernels_.rotation.clean(values, count, limit);
}

}  // namespace metalkv::cpu
