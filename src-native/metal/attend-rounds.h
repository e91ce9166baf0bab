// Cuts the tokens of a batch's tiles into tasks that fill the GPU. It encodes nothing.
//
// In a round, the tokens of a tile are cut into partitions (split-K). A tile with one partition
// writes `out` itself; the others leave partial results for a merge. Where one round cannot take
// all of a tile's tokens, each is folded into the result so far.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <vector>

#include "metal/attend-plan.h"
#include "metal/key-table.h"

namespace metalkv::mtl {

// The tasks that one kernel has in a round.
struct Dispatch {
  std::vector<gpu::AttendTask> tasks;
  uint32_t tokens = 0;   // the most in a task
  uint32_t queries = 0;  // likewise
  uint64_t work = 0;
};

// Dispatches that share their tables and no query, and the merge of the tiles that were split.
struct Round {
  const KeyTable* keys = nullptr;
  std::array<Dispatch, AttendKernels::kCount> dispatches{};
  Dispatch merge{};
};

// Gives each round to `encode`. Between them it updates the carries of the batch's queries.
void planRounds(const Part& part, const Stage& stage, Batch& batch, const Context& context,
                const std::function<void(const Round&)>& encode);

}  // namespace metalkv::mtl
