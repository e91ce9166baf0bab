// Cuts attention into tasks that fill the GPU and fit the workspace. It encodes nothing.
//
// The queries of a run are cut into tiles, and the tokens that a tile sees into partitions
// (split-K). A tile with one partition writes `out` itself; the others leave partial results for a
// merge. If a tile's tokens need several rounds, each round is folded into the result so far, and
// the softmax's state is carried from one to the next in scratch memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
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

// The kernels of one operation, and which of them each run gets.
struct KernelChoice {
  std::vector<TileShape> shapes;
  std::vector<size_t> ofRun;
};

// The tasks that one kernel has in a round.
struct Dispatch {
  std::vector<gpu::AttendTask> tasks;
  uint32_t longest = 0;  // tokens in a task
  uint64_t multiplyAdds = 0;
};

// Dispatches that share their tables and no query, and the merge of the tiles that were split.
struct Round {
  const KeyTable* keys = nullptr;
  Bytes nodes;
  std::vector<gpu::Query> queries;
  std::vector<Dispatch> dispatches;  // by kernel
  std::vector<gpu::AttendTask> merges;
};

// Gives each round to `encode`, in order. Before the first, it throws ERR_OUT_OF_MEMORY if the
// workspace cannot hold a tree, or carry even one query between rounds.
void planAttention(const AttendOp& op, const std::vector<KeyTable>& tables,
                   const KernelChoice& kernels, const Workspace& workspace,
                   const std::function<void(const Round&)>& encode);

}  // namespace metalkv::mtl
