// The selection of positions for sparse attention.
#include <algorithm>
#include <cmath>
#include <functional>

#include "cpu/operations.h"
#include "cpu/tokens.h"

namespace metalkv::cpu {
namespace {

// A score and a position as one number, which is larger for the better of two candidates.
using Rank = uint64_t;

Rank rankOf(float score, uint32_t position) {
  const auto bits = bitCast<uint32_t>(score + 0.0F);  // which turns -0 into 0
  const uint32_t ordered = (bits >> 31) != 0 ? ~bits : bits | 0x80000000;
  return Rank{std::isnan(score) ? 0 : ordered} << 32 | ~position;
}

int32_t positionOf(Rank rank) { return static_cast<int32_t>(~static_cast<uint32_t>(rank)); }

// The best `k` of a stream, in linear time: candidates pile up, and the worse half is dropped.
class Best {
 public:
  Best(size_t k, Scratch& scratch) : k_(k), ranks_(scratch.take<Rank>(2 * k)) {}

  void offer(Rank rank) {
    if (rank < threshold_) return;
    ranks_[count_++] = rank;
    if (count_ == 2 * k_) prune();
  }

  std::span<const Rank> sorted() {
    if (count_ > k_) prune();
    std::sort(ranks_, ranks_ + count_, std::greater<>());
    return {ranks_, count_};
  }

 private:
  void prune() {
    std::nth_element(ranks_, ranks_ + k_ - 1, ranks_ + count_, std::greater<>());
    threshold_ = ranks_[k_ - 1];
    count_ = k_;
  }

  size_t k_;
  Rank* ranks_;
  size_t count_ = 0;
  Rank threshold_ = 0;
};

// Scores tokens for one query, whose heads are the rows of tiles.
class Scorer {
 public:
  Scorer(const TopKOp& op, uint32_t row, uint32_t column, const Kernels& kernels, Scratch& scratch)
      : op_(op),
        kernels_(kernels),
        dim_(op.keys.dim),
        height_(kernels.tileRows),
        keys_(scratch.take<float>(kMaxBlockTokens * dim_)),
        scores_(scratch.takeFilled(kMaxBlockTokens * height_, 0.0F)),
        queries_(scratch.takeFilled(roundUp(op.queries.heads, height_) * dim_, 0.0F)),
        weights_(scratch.takeFilled(roundUp(op.queries.heads, height_), 0.0F)) {
    const auto read = [&](const Dense& dense, size_t head, float* target) {
      const std::byte* source =
          dense.data() + dense.indexOf(row, column, head) * bytesOf(dense.dtype);
      kernels.convert(source, dense.dtype, target, DType::F32, dense.dim);
    };
    read(op.weights, 0, weights_);
    for (size_t first = 0; first < op.queries.heads; first += height_) {
      const size_t heads = headsFrom(first);
      for (size_t i = 0; i < heads; i++) read(op.queries, first + i, keys_ + i * dim_);
      kernels.tile.transpose(keys_, dim_, heads, dim_, 1, queries_ + first * dim_, height_);
    }
  }

  void offer(const Block& block, Best& best) {
    for (size_t t = 0; t < block.count; t++) {
      kernels_.convert(block.tokens[0][t], op_.keys.dtype, keys_ + t * dim_, DType::F32, dim_);
    }
    std::array<float, kMaxBlockTokens> totals{};
    for (size_t first = 0; first < op_.queries.heads; first += height_) {
      kernels_.tile.score({keys_, op_.keys.dim, block.count, op_.keys.dim}, queries_ + first * dim_,
                          scores_);
      kernels_.tile.addRectified(scores_, block.count, weights_ + first, headsFrom(first),
                                 totals.data());
    }
    for (size_t t = 0; t < block.count; t++) best.offer(rankOf(totals[t], block.positions[t]));
  }

 private:
  size_t headsFrom(size_t first) const { return std::min(height_, op_.queries.heads - first); }

  const TopKOp& op_;
  const Kernels& kernels_;
  size_t dim_;
  size_t height_;
  float* keys_;
  float* scores_;
  float* queries_;
  float* weights_;
};

uint64_t countTokens(std::span<const Segment> segments) {
  uint64_t count = 0;
  for (const Segment& segment : segments) count += segment.count;
  return count;
}

void selectFor(const TopKOp& op, uint32_t row, uint32_t column, const Context& context,
               Scratch& scratch) {
  int32_t* out = reinterpret_cast<int32_t*>(op.out.data()) + op.out.indexOf(row, column, 0);
  std::fill_n(out, op.out.dim, -1);
  const QueryRun& run = op.runs[row];
  const std::span<const Segment> segments = segmentsOfRow(op.segments, row);
  if (column < run.column || column - run.column >= run.count || segments.empty()) return;

  const uint64_t position = uint64_t{run.position} + (column - run.column);
  Scorer scorer(op, row, column, context.kernels, scratch);
  Best best(std::min<uint64_t>(op.out.dim, countTokens(segments)), scratch);
  TokenWalk walk({&op.keys, 1}, segments, {0, position + 1}, {}, position);
  Block block;
  for (walk.next(block, kMaxBlockTokens); block.count > 0 && !context.pool.cancelled();
       walk.next(block, kMaxBlockTokens)) {
    scorer.offer(block, best);
  }
  for (const Rank rank : best.sorted()) *out++ = positionOf(rank);
}

}  // namespace

double estimate(const TopKOp& op) {
  double pairs = 0;
  for (const Segment& segment : op.segments)
    pairs += static_cast<double>(segment.count) * op.runs[segment.row].count;
  const auto products = static_cast<double>(roundUp(op.queries.heads, kMaxTileRows) * op.keys.dim);
  return pairs * products / kProductsPerNanosecond +
         static_cast<double>(op.out.bytes()) / kBytesPerNanosecond;
}

void run(const TopKOp& op, const Context& context) {
  const size_t columns = op.out.columns;
  context.pool.run(op.out.rows * columns, context.threads, [&](size_t index, Scratch& scratch) {
    selectFor(op, index / columns, index % columns, context, scratch);
  });
}

}  // namespace metalkv::cpu
