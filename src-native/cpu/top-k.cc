// The selection of positions for sparse attention.
#include <algorithm>
#include <cmath>
#include <functional>

#include "cpu/codec.h"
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
class alignas(64) Best {
 public:
  Best(size_t k, Scratch& scratch) : k_(k), ranks_(scratch.take<Rank>(2 * k)) {}

  void offer(Rank rank) {
    if (rank < threshold_) return;
    ranks_[count_++] = rank;
    if (count_ == 2 * k_) prune();
  }

  void absorb(const Best& other) {
    for (size_t i = 0; i < other.count_; i++) offer(other.ranks_[i]);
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

// Scores tokens for one query, whose heads are the members of tiles.
class Scorer {
 public:
  Scorer(const TopKOp& op, uint32_t row, uint32_t column, const Kernels& kernels, Scratch& scratch)
      : op_(op),
        kernels_(kernels),
        dim_(op.keys.dim),
        height_(kernels.tileMembers),
        keys_(scratch.take<float>(kBlockTokens * dim_)),
        scores_(scratch.takeFilled(kBlockTokens * height_, 0.0F)),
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

  std::array<float, kBlockTokens> score(const Block& block, const Block& next) {
    const Codec codec(kernels_, op_.keys);
    codec.unpackHead(block.tokensOf(0), 0, keys_, dim_);
    std::array<float, kBlockTokens> totals{};
    for (size_t first = 0; first < op_.queries.heads; first += height_) {
      kernels_.tile.score({keys_, dim_, block.count, dim_}, queries_ + first * dim_, scores_,
                          first == 0 ? codec.headOf(next.tokensOf(0), 0) : Wanted{});
      kernels_.tile.addRectified(scores_, block.count, weights_ + first, headsFrom(first),
                                 totals.data());
    }
    return totals;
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

// One query of one run.
class Query {
 public:
  Query(const TopKOp& op, uint32_t run, uint32_t index)
      : op_(op),
        visibility_(op.runs[run]),
        index_(index),
        row_(op.runs[run].row),
        column_(op.runs[run].column + index),
        segments_(segmentsOfRun(op.segments, run)) {}

  Best makeBest(Scratch& scratch) const {
    return {std::min<uint64_t>(op_.out.dim, countTokens(segments_)), scratch};
  }

  // Offers one of `parts` equal parts of the positions that the query sees.
  void rank(size_t part, size_t parts, Best& best, const Context& context, Scratch& scratch) const {
    if (segments_.empty()) return;
    Scorer scorer(op_, row_, column_, context.kernels, scratch);
    const Sight sight = visibility_.jointSightOf(index_, index_ + 1).any;
    const Range positions{sight.end * part / parts, sight.end * (part + 1) / parts};
    TokenWalk({&op_.keys, 1}, segments_, visibility_, sight, positions)
        .forEachBlock(context.pool, [&](const Block& block, const Block& next) {
          const std::array<float, kBlockTokens> scores = scorer.score(block, next);
          for (size_t t = 0; t < block.count; t++) {
            const uint32_t position = visibility_.logicalFor(index_, block.positions[t]);
            if (position != Visibility::kHidden) best.offer(rankOf(scores[t], position));
          }
        });
  }

  void write(Best& best) const {
    int32_t* out = reinterpret_cast<int32_t*>(op_.out.data()) + op_.out.indexOf(row_, column_, 0);
    const std::span<const Rank> ranks = best.sorted();
    std::fill(std::transform(ranks.begin(), ranks.end(), out, positionOf), out + op_.out.dim, -1);
  }

 private:
  const TopKOp& op_;
  Visibility visibility_;
  uint32_t index_;
  uint32_t row_;
  uint32_t column_;
  std::span<const Segment> segments_;
};

// With too few queries to go round, threads share each query's tokens.
void selectInParts(const std::vector<Query>& queries, const Context& context) {
  const size_t parts = context.threads;
  Scratch shared;
  std::vector<Best> bests;
  bests.reserve(queries.size() * parts);
  for (size_t i = 0; i < queries.size() * parts; i++) {
    bests.push_back(queries[i / parts].makeBest(shared));
  }
  context.pool.run(bests.size(), context.threads, [&](size_t i, Scratch& scratch) {
    queries[i / parts].rank(i % parts, parts, bests[i], context, scratch);
  });
  for (size_t query = 0; query < queries.size(); query++) {
    Best& best = bests[query * parts];
    for (size_t part = 1; part < parts; part++) best.absorb(bests[query * parts + part]);
    queries[query].write(best);
  }
}

}  // namespace

double estimate(const TopKOp& op) {
  double pairs = 0;
  for (const Segment& segment : op.segments) {
    pairs += static_cast<double>(segment.count) * op.runs[segment.row].count;
  }
  const auto products =
      static_cast<double>(roundUp(op.queries.heads, kMaxTileMembers) * op.keys.dim);
  return pairs * products / kProductsPerNanosecond +
         static_cast<double>(op.out.bytes()) / kBytesPerNanosecond;
}

void run(const TopKOp& op, const Context& context) {
  forEachPadding(op.runs, op.out, [&](uint32_t row, uint32_t column, uint64_t count) {
    auto* out = reinterpret_cast<int32_t*>(op.out.data());
    std::fill_n(out + op.out.indexOf(row, column, 0), count * op.out.dim, -1);
  });
  std::vector<Query> queries;
  for (uint32_t run = 0; run < op.runs.size(); run++) {
    for (uint32_t i = 0; i < op.runs[run].count; i++) queries.emplace_back(op, run, i);
  }
  if (queries.size() < context.threads) {
    selectInParts(queries, context);
    return;
  }
  context.pool.run(queries.size(), context.threads, [&](size_t index, Scratch& scratch) {
    const Query& query = queries[index];
    Best best = query.makeBest(scratch);
    query.rank(0, 1, best, context, scratch);
    query.write(best);
  });
}

}  // namespace metalkv::cpu
