// What the planner of attention (attend.cc) shares with its two methods.
//
// A "member" of a task is one query head of one query. The members of a KV head are numbered query
// by query. Scores are in units of log 2, so that a weight is a power of two.
#pragma once

#include <cstdint>
#include <limits>
#include <span>

#include "cpu/operations.h"
#include "cpu/tokens.h"

namespace metalkv::cpu {

constexpr float kLog2E = 1.442695041F;

// The base of a softmax that has seen nothing. It is finite, so that -inf minus it is still -inf.
constexpr float kNoBase = std::numeric_limits<float>::lowest();

// The kernels' vectors are made of runs of this many floats, which copy without a call.
constexpr size_t kRun = 4;

// A member's attention over some of its tokens. The result is sums / total.
struct Partial {
  float base;   // weights are 2^(score - base)
  float total;  // of the weights
  float* sums;  // of the weighted values, with room for whole runs
};

// Some members of some KV heads of one run, over some of its tokens.
struct AttentionTask {
  const AttendOp* op = nullptr;
  uint32_t runIndex = 0;
  uint32_t group = 1;  // query heads for each KV head
  Range heads;
  Range members;
  Sight sight;   // beyond which none of them sees a token
  Range tokens;  // stored positions, or with indices, places in the query's list

  const QueryRun& run() const { return op->runs[runIndex]; }
  uint32_t queryOf(uint64_t member) const { return member / group; }
  uint64_t queryHeadOf(uint64_t head, uint64_t member) const {
    return head * group + member % group;
  }
  Visibility visibility() const { return Visibility(run(), *op); }
  JointSight jointSightOf(Range some) const {
    return visibility().jointSightOf(queryOf(some.first), queryOf(some.end - 1) + 1);
  }
  float scale() const { return op->scale * kLog2E; }

  // Where one member's vector lies in a tensor of queries or results.
  std::byte* addressIn(const Dense& dense, uint64_t head, uint64_t member) const {
    return dense.data() +
           dense.indexOf(run().row, run().column + queryOf(member), queryHeadOf(head, member)) *
               bytesOf(dense.dtype);
  }

  void capScores(const Kernels& kernels, float* scores, uint32_t count) const {
    // Past this, a cap changes no score that f32 can weigh, and it would overflow in these units.
    if (op->softcap != 0 && std::fabs(op->softcap) < 1e30F) {
      kernels.softcap(scores, count, op->softcap * kLog2E);
    }
  }

  TokenWalk walk() const;
};

// Both methods fill in one partial for each member of each head, whose sums the caller provides.

// For a few members to a KV head, where reading the cache is the cost.
void attendInBands(const AttentionTask& task, const Context& context, Scratch& scratch,
                   Partial* partials);

// For many members of a single KV head, where arithmetic is the cost.
void attendInTiles(const AttentionTask& task, const Context& context, Scratch& scratch,
                   Partial* partials);

}  // namespace metalkv::cpu
