// Puts buffers in the slots of a dispatch, and describes their contents to kernels.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/ops.h"
#include "params.h"

namespace metalkv::mtl {

class Bindings {
 public:
  uint32_t count() const { return count_; }
  uint32_t freeSlots() const { return gpu::kSlots - count_; }
  void* handleIn(uint32_t slot) const { return handles_[slot]; }

  // Gives the buffer a slot if it has none, for which one must be free.
  gpu::Address addressOf(const Buffer& buffer, uint64_t offset);

  gpu::Tensor describe(const Dense& dense);

 private:
  std::array<void*, gpu::kSlots> handles_{};  // id<MTLBuffer>s, which the operation keeps alive
  uint32_t count_ = 0;
};

gpu::Plane describe(const Format& format);

// Segments that one dispatch can reach, in their first order.
using Pass = std::vector<const Segment*>;

// Shares segments among passes of at most `maxBuffers` buffers and `maxSegments` segments. It goes
// by buffer, so that scattered pages need no more passes than orderly ones. There is always a pass.
std::vector<Pass> splitIntoPasses(const std::vector<Segment>& segments, uint32_t maxBuffers,
                                  size_t maxSegments);

}  // namespace metalkv::mtl
