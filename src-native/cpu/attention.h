// What the planner of attention (attend.cc) shares with its two methods.
//
// A "member" of a task is one query head of one query. The members of a KV head are numbered query
// by query.
#pragma once

#include <array>
#include <complex>
#include <cstdint>
#include <span>
#include <vector>

#include "cpu/operations.h"
#include "cpu/partials.h"
#include "cpu/tokens.h"

namespace metalkv::cpu {

struct Query {
  uint32_t run;
  uint32_t index;  // in the run
};

// Some members of some KV heads, over some of the tokens of one run.
struct AttentionTask {
  const AttendOp* op = nullptr;  // or one of its parts (core/parts.h)
  uint32_t runIndex = 0;
  // The queries are the run's own, unless these take their place. They all see all of `tokens`.
  std::span<const Query> sharers;
  uint32_t group = 1;  // query heads for each KV head
  Range heads;
  Range members;
  Range tokens;  // stored positions, or with indices, places in the query's list

  Query queryOf(uint64_t member) const {
    const auto index = static_cast<uint32_t>(member / group);
    return sharers.empty() ? Query{runIndex, index} : sharers[index];
  }

  uint64_t queryHeadOf(uint64_t head, uint64_t member) const {
    return head * group + member % group;
  }

  Visibility visibilityOf(uint32_t run) const { return {op->runs[run], *op}; }
  JointSight jointSightOf(Range some) const;

  // Where one member's vector lies in a tensor of queries or results.
  std::byte* addressIn(const Dense& dense, uint64_t head, uint64_t member) const {
    const Query query = queryOf(member);
    const QueryRun& run = op->runs[query.run];
    return dense.data() +
           dense.indexOf(run.row, run.column + query.index, queryHeadOf(head, member)) *
               bytesOf(dense.dtype);
  }

  float scale() const { return op->scale * kLog2E; }

  void capScores(const Kernels& kernels, float* scores, uint32_t count) const {
    // Past this, a cap changes no score that f32 can weigh, and it would overflow in these units.
    if (op->softcap != 0 && std::fabs(op->softcap) < 1e30F) {
      kernels.softcap(scores, count, op->softcap * kLog2E);
    }
  }

  TokenWalk walk() const;
};

// Reads queries as f32, turned and rotated to suit the stored keys.
class QueryReader {
 public:
  QueryReader(const AttentionTask& task, const Kernels& kernels) : task_(task), kernels_(kernels) {}

  void read(size_t plane, uint64_t head, uint64_t member, float* target);

 private:
  void turnBack(const Rope& rope, uint32_t shift, float* query);

  const AttentionTask& task_;
  const Kernels& kernels_;
  // For each pair of the sinks' RoPE, the turns back by `shift_` positions and by one.
  std::vector<std::complex<double>> turns_;
  std::vector<std::complex<double>> unitTurns_;
  uint32_t shift_ = 0;
};

// ALiBi for the members of one band or tile.
class Slopes {
 public:
  Slopes(const Dense& byHead, const AttentionTask& task, uint64_t head, Range members);

  // Adds to scores of [token][slot], whose tokens have these logical positions.
  void addTo(float* scores, size_t slots, std::span<const uint32_t> positions) const;

 private:
  std::array<float, kMaxTileMembers> slopes_{};
  std::array<int32_t, kMaxTileMembers> positions_{};
};

// Both methods fill in one partial for each member of each head, whose sums the caller provides.

// For a few members to a KV head, where reading the cache is the cost.
void attendInBands(const AttentionTask& task, const Context& context, Scratch& scratch,
                   Partial* partials);

// For many members of a single KV head, where arithmetic is the cost.
void attendInTiles(const AttentionTask& task, const Context& context, Scratch& scratch,
                   Partial* partials);

}  // namespace metalkv::cpu
