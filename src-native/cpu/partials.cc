#include "cpu/partials.h"

#include <algorithm>
#include <cmath>

namespace metalkv::cpu {
namespace {

// Equal scores may both be infinite.
float weightOf(float score, float base) { return score == base ? 1.0F : std::exp2(score - base); }

}  // namespace

void Partial::join(const Partial& other, size_t dim) {
  if (other.total == 0) return;
  if (total == 0) {
    std::copy_n(other.sums, dim, sums);
    *this = {other.base, other.total, sums};
    return;
  }
  const float raised = std::max(base, other.base);
  const float own = weightOf(base, raised);
  const float theirs = weightOf(other.base, raised);
  for (size_t d = 0; d < dim; d++) sums[d] = sums[d] * own + other.sums[d] * theirs;
  *this = {raised, total * own + other.total * theirs, sums};
}

void Partial::finish(const float* sinkLogit, size_t dim, float* out) const {
  if (total == 0) {
    std::fill_n(out, dim, 0.0F);
    return;
  }
  float factor = 1 / total;
  if (sinkLogit) {
    const float sink = *sinkLogit * kLog2E;
    const float raised = std::max(base, sink);
    const float own = weightOf(base, raised);
    factor = own / (total * own + weightOf(sink, raised));
  }
  for (size_t d = 0; d < dim; d++) out[d] = sums[d] * factor;
}

std::span<Partial> takePartials(Scratch& scratch, size_t count, size_t dim) {
  const size_t stride = roundUp(dim, kRun);
  auto* partials = scratch.take<Partial>(count);
  auto* sums = scratch.take<float>(count * stride);
  for (size_t i = 0; i < count; i++) partials[i] = {kNoBase, 0, sums + i * stride};
  return {partials, count};
}

}  // namespace metalkv::cpu
