// Cuts attention into tasks that fill the GPU and fit the workspace. It encodes nothing.
//
// The queries of a row are cut into tiles, and the tokens that a tile sees into partitions. A tile
// with one partition writes `out` itself; the others leave partial results for a merge. If the
// segments need several passes, each pass is folded into `out`, and the softmax's state is carried
// from one to the next in scratch memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/ops.h"
#include "metal/key-table.h"
#include "metal/workspace.h"

namespace metalkv::mtl {

// How a kernel takes its work.
struct TileShape {
  uint32_t queries = 1;       // the most in one tile
  uint64_t groups = 1;        // threadgroups for each task
  uint32_t maxPartition = 0;  // tokens
};

// One dispatch of attention, and the merge that follows it if any tile was split.
struct Round {
  const KeyTable* table = nullptr;
  std::vector<gpu::AttendTask> tasks;
  std::vector<gpu::AttendTask> merges;
  uint32_t longest = 0;  // tokens in a task
  uint64_t multiplyAdds = 0;
};

// Throws ERR_OUT_OF_MEMORY if the workspace cannot carry even one tile between passes.
std::vector<Round> planAttention(const AttendOp& op, const std::vector<KeyTable>& tables,
                                 TileShape shape, const Workspace& workspace);

}  // namespace metalkv::mtl
