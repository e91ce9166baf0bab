// Attention over some of a member's tokens, and how such results become one.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>

#include "cpu/scratch.h"

namespace metalkv::cpu {

// Scores are in units of log 2, so that a weight is a power of two.
constexpr float kLog2E = 1.442695041F;

// The base of a softmax that has seen nothing. It is finite, so that -inf minus it is still -inf.
constexpr float kNoBase = std::numeric_limits<float>::lowest();

// The kernels' vectors are made of runs of this many floats, which copy without a call.
constexpr size_t kRun = 4;

// The result is sums / total.
struct Partial {
  float base;   // weights are 2^(score - base)
  float total;  // of the weights
  float* sums;  // of the weighted values, with room for whole runs

  // Takes in the tokens of another.
  void join(const Partial& other, size_t dim);

  // Writes the result, which may replace the sums. A sink joins the softmax with a value of zero.
  void finish(const float* sinkLogit, size_t dim, float* out) const;
};

// Partials that have seen nothing. Their sums are undefined, and lie one after another.
std::span<Partial> takePartials(Scratch& scratch, size_t count, size_t dim);

}  // namespace metalkv::cpu
