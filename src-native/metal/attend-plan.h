// Cuts the queries of an attention into tiles, and gathers those into batches that fit the
// workspace. A tile is the queries that go through their tokens together. It encodes nothing.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "core/ops.h"
#include "core/visibility.h"
#include "metal/attend-kernels.h"
#include "metal/context.h"
#include "metal/key-table.h"

namespace metalkv::mtl {

// The most tokens that one threadgroup goes through. The GPU cannot be taken from it meanwhile.
constexpr uint32_t kMaxWalk = 4096;

// What one query of an operation costs.
struct QueryCosts {
  explicit QueryCosts(const AttendOp& op);

  uint64_t workOf(uint64_t queries, uint64_t tokens) const {
    return tokens * mtl::workOf(queries * multiplyAdds, tokenBytes);
  }

  uint64_t softmaxFloats;  // a peak and a total for each head
  uint64_t meanFloats;
  uint64_t multiplyAdds;  // for each token
  uint64_t tokenBytes;
};

// One of the parts of an attention (core/parts.h), or all of one that has none. Each part folds its
// tokens into the results of those before it.
struct Part {
  const AttendOp& op;
  AttendKernels kernels;
  std::vector<KeyTable> tables;
};

// Whether a part reads its queries from scratch memory, in the basis of its keys.
inline bool turnsQueries(const AttendOp& part) { return part.sinkRope || part.planes[0].rotated; }

struct Tile {
  size_t kernel = 0;
  uint32_t run = gpu::kNone;  // whose segments it reads; kNone for padding
  Sight sight;
  bool isFirst = true;     // false if another tile has written its queries' results before
  gpu::AttendTask task{};  // its queries, which are consecutive in the batch
};

// The tiles that one part has in a batch.
struct Stage {
  // By the depth of their family: tiles for the queries of several runs, over pages that they
  // share.
  std::vector<std::vector<Tile>> prefixes;
  std::vector<Tile> tiles;  // each for one run, over the rest
};

// Tiles that share their tables, and their room in scratch memory.
struct Batch {
  // Sets in each query what depends on the part.
  void aimAt(const AttendOp& part);

  std::vector<Stage> stages;  // for each part
  std::vector<gpu::Query> queries;
  std::vector<uint32_t> runs;  // of each query; kNone for padding
  Bytes nodes;
  // A query that needs several rounds has two places for its softmax, which they write in turn, one
  // for its means if `out` is narrower than f32, and last one for its vectors if they are turned.
  // Those lie first in scratch memory.
  uint64_t floatsPerCarry = 0;
  uint64_t carryFloats = 0;
};

// Gives each batch to `encode`. Before the first, it throws ERR_OUT_OF_MEMORY if the workspace
// cannot hold a tree or the frequencies of a RoPE, or carry one query between rounds.
void planBatches(std::span<Part> parts, const Context& context,
                 const std::function<void(Batch&)>& encode);

}  // namespace metalkv::mtl
