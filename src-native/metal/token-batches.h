// Shares the tokens of some segments among dispatches, for kernels that treat each token alone.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "core/ops.h"
#include "metal/context.h"

namespace metalkv::mtl {

// A plane that a kernel works on.
struct BatchPlane {
  size_t index;     // among the offsets of a segment
  uint64_t stride;  // the bytes from token to token; 0 in a ring, where the kernel finds the slot
};

// What one dispatch works on.
struct TokenBatch {
  Bindings bindings;
  std::vector<gpu::MoveSegment> table;
  uint32_t tokens = 0;
  uint64_t work = 0;
};

// Each batch fits the free slots of `bound`, one table and one command buffer. A segment without a
// buffer is padding.
void forEachBatch(const Context& context, const std::vector<Segment>& segments,
                  const std::vector<BatchPlane>& planes, const Bindings& bound, uint64_t tokenWork,
                  const std::function<void(const TokenBatch&)>& visit);

// The shape of a dispatch.
struct Grid {
  MTLSize groups;
  MTLSize threads;
  uint64_t threadgroupBytes = 0;
  uint32_t lanes = 0;  // the threads that share one token of one plane
};

// Threads are (lane, token, plane), and each token has at least `lanes` of them.
Grid gridOfLanes(const Pipeline& pipeline, uint64_t lanes, uint32_t tokens, size_t planes);

// Threadgroups are (part, token, plane), and each holds up to `values` floats in its memory.
Grid gridOfParts(const Pipeline& pipeline, uint64_t parts, uint64_t values, uint32_t tokens,
                 size_t planes);

// It points into its arguments.
Launch launchOf(const Pipeline& pipeline, const TokenBatch& batch, const Grid& grid, Bytes params);

}  // namespace metalkv::mtl
