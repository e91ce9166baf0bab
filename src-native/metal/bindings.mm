#include "metal/bindings.h"

#include <algorithm>
#include <bit>
#include <unordered_map>

#include "metal/buffer.h"

namespace metalkv::mtl {

static_assert(gpu::kF32 == static_cast<uint32_t>(DType::F32));
static_assert(gpu::kF16 == static_cast<uint32_t>(DType::F16));
static_assert(gpu::kBF16 == static_cast<uint32_t>(DType::BF16));
static_assert(gpu::kQ8 == static_cast<uint32_t>(DType::Q8));
static_assert(gpu::kQ4 == static_cast<uint32_t>(DType::Q4));

gpu::Address Bindings::addressOf(const Buffer& buffer, uint64_t offset) {
  void* handle = MetalBuffer::handleOf(buffer);
  uint32_t slot = 0;
  while (slot < count_ && handles_[slot] != handle) ++slot;
  if (slot == count_) handles_.at(count_++) = handle;
  return uint64_t{slot} << gpu::kSlotShift | offset;
}

gpu::Tensor Bindings::describe(const Dense& dense) {
  const uint64_t size = bytesOf(dense.dtype);
  return {
      .start = addressOf(*dense.buffer, dense.offset),
      .rowStride = dense.indexOf(1, 0, 0) * size,
      .columnStride = dense.indexOf(0, 1, 0) * size,
      .headStride = dense.indexOf(0, 0, 1) * size,
      .type = static_cast<uint32_t>(dense.dtype),
      .dim = dense.dim,
  };
}

gpu::Plane describe(const Format& format) {
  gpu::Plane plane{};
  plane.type = static_cast<uint32_t>(format.dtype);
  plane.heads = format.heads;
  plane.dim = format.dim;
  plane.codeBytes = static_cast<uint32_t>(format.codeBytes());
  plane.tokenBytes = static_cast<uint32_t>(format.tokenBytes());
  if (isQuantized(format.dtype)) {
    plane.scaleType = static_cast<uint32_t>(format.scaleType);
    plane.groupShift = static_cast<uint32_t>(std::countr_zero(format.groupSize));
    plane.rotationBlock = format.rotated ? format.rotationBlock() : 0;
  }
  return plane;
}

std::vector<Pass> splitIntoPasses(const std::vector<Segment>& segments, uint32_t maxBuffers,
                                  size_t maxSegments) {
  std::vector<Pass> passes(1);
  std::vector<size_t> filling{0};  // for each set of buffers, the pass that takes its segments
  std::unordered_map<const Buffer*, size_t> setOf;
  for (const Segment& segment : segments) {
    const size_t set = setOf.try_emplace(segment.buffer, setOf.size() / maxBuffers).first->second;
    if (set == filling.size() || passes[filling[set]].size() == maxSegments) {
      filling.resize(std::max(filling.size(), set + 1));
      filling[set] = passes.size();
      passes.emplace_back();
    }
    passes[filling[set]].push_back(&segment);
  }
  return passes;
}

}  // namespace metalkv::mtl
