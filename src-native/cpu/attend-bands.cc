// Attention for decoding: one pass over the cache, block by block, with all heads in each block.
#include <algorithm>
#include <optional>
#include <utility>

#include "cpu/attention.h"
#include "cpu/codec.h"

namespace metalkv::cpu {
namespace {

constexpr uint32_t kBlockTokens = 32;
constexpr size_t kPaddedTokens = kBlockTokens + kMaxLanes;

// Shows the kernels one plane of a block, head by head.
class PlaneReader {
 public:
  PlaneReader(const AttentionTask& task, size_t plane, const Kernels& kernels, Scratch& scratch)
      : kernels_(kernels),
        format_(task.op->planes[plane]),
        codec_(kernels, format_),
        plane_(plane),
        heads_(task.heads),
        dim_(roundUp(format_.dim, kernels.lanes)) {
    if (isQuantized(format_.dtype)) {
      groupsPerHead_ = format_.dim / format_.groupSize;
      affines_ = scratch.takeFilled(kPaddedTokens * groupsPerHead_ * heads_.size(), Affine{});
    } else if (dim_ != format_.dim) {
      padded_ = scratch.takeFilled(kPaddedTokens * dim_, 0.0F);
      for (size_t t = 0; t < kPaddedTokens; t++)
        paddedTokens_[t] = reinterpret_cast<const std::byte*>(padded_ + t * dim_);
    }
  }

  // What the kernels see: a head that does not fill its last vector is copied to padded floats.
  size_t dtype() const { return static_cast<size_t>(padded_ ? DType::F32 : format_.dtype); }
  uint32_t dim() const { return dim_; }

  void enter(const Block& block, const Block& next) {
    block_ = &block;
    next_ = next.count > 0 ? &next : &block;
    if (!affines_) return;
    const uint64_t groups = groupsPerHead_ * heads_.size();
    const uint64_t offset = codec_.affineOffsetOf(groupsPerHead_ * heads_.first);
    for (size_t t = 0; t < block.count; t++) {
      kernels_.convert(block.tokens[plane_][t] + offset, format_.scaleType, affines_ + t * groups,
                       DType::F32, groups * 2);
    }
  }

  HeadView view(uint64_t head, Range tokens) {
    HeadView view;
    view.count = tokens.size();
    view.dim = dim_;
    // The heads divide the next block between them, so that it is prefetched in address order.
    view.ahead =
        next_->tokens[plane_][0] + format_.tokenBytes() * next_->count * head / format_.heads;
    if (padded_) {
      for (size_t t = 0; t < view.count; t++) {
        codec_.decode(block_->tokens[plane_][tokens.first + t], head * format_.dim, format_.dim,
                      padded_ + t * dim_, DType::F32);
      }
      view.tokens = paddedTokens_.data();
      return view;
    }
    view.tokens = &block_->tokens[plane_][tokens.first];
    view.offset = codec_.offsetOf(head * format_.dim);
    view.groupSize = format_.groupSize;
    view.affineStride = groupsPerHead_ * heads_.size();
    view.affines =
        affines_ + tokens.first * view.affineStride + (head - heads_.first) * groupsPerHead_;
    return view;
  }

 private:
  const Kernels& kernels_;
  const Format& format_;
  Codec codec_;
  size_t plane_;
  Range heads_;
  uint32_t dim_;
  uint64_t groupsPerHead_ = 0;
  Affine* affines_ = nullptr;  // [token][head][group], for the task's heads
  float* padded_ = nullptr;
  std::array<const std::byte*, kPaddedTokens> paddedTokens_{};
  const Block* block_ = nullptr;
  const Block* next_ = nullptr;
};

// Up to `kBandRows` heads of one query that read the same KV head.
struct Band {
  BandSoftmax softmax;
  uint64_t head;
  uint64_t position;
  Range rows;
  uint32_t height;                // the rows that its kernels work on: three are run as four
  std::array<float*, 2> queries;  // by plane
  float* sums;
};

class BandAttention {
 public:
  BandAttention(const AttentionTask& task, const Kernels& kernels, Scratch& scratch)
      : task_(task),
        op_(*task.op),
        kernels_(kernels),
        scratch_(scratch),
        planes_{PlaneReader(task, 0, kernels, scratch), PlaneReader(task, 1, kernels, scratch)},
        values_(planes_[op_.valuePlane]) {
    const uint64_t group = task.group();
    Band* bands = scratch.take<Band>(task.heads.size() * task.rows.size());
    size_t count = 0;
    for (uint64_t head = task.heads.first; head < task.heads.end; head++) {
      for (uint64_t row = task.rows.first; row < task.rows.end;) {
        const uint64_t end = std::min(row + kBandRows, roundUp(row + 1, group));
        bands[count++] = makeBand(head, {row, end});
        row = end;
      }
    }
    bands_ = {bands, count};
  }

  void attend(const Block& block, const Block& next) {
    for (PlaneReader& plane : planes_) plane.enter(block, next);
    for (Band& band : bands_) {
      const Range seen = block.seenBy(band.position, task_.visibility());
      if (!seen.empty()) attend(band, seen);
    }
  }

  void report(Partial* partials) const {
    const size_t lanes = kernels_.lanes;
    for (const Band& band : bands_) {
      for (size_t row = 0; row < band.rows.size(); row++) {
        Partial& partial = *partials++;
        partial.base = band.softmax.base[row];
        for (size_t lane = row; lane < lanes; lane += band.height)
          partial.total += band.softmax.total[lane];
        for (size_t d = 0; d < op_.out.dim; d += lanes) {
          const float* vector = band.sums + d * band.height + row * lanes;
          for (size_t lane = 0; lane < std::min(lanes, op_.out.dim - d); lane++)
            partial.sums[d + lane] = vector[lane];
        }
      }
    }
  }

 private:
  Band makeBand(uint64_t head, Range rows) {
    Band band{};
    band.softmax.base.fill(kNoBase);
    band.head = head;
    band.position = task_.positionOf(rows.first);
    band.rows = rows;
    band.height = rows.size() == 3 ? 4 : rows.size();
    for (size_t plane = 0; plane < op_.queries.size(); plane++)
      band.queries[plane] = packQueries(band, plane);
    band.sums = scratch_.takeFilled(size_t{band.height} * values_.dim(), 0.0F);
    return band;
  }

  float* packQueries(const Band& band, size_t plane) {
    const Dense& queries = op_.queries[plane];
    const size_t lanes = kernels_.lanes;
    const size_t dim = planes_[plane].dim();
    const float scale = task_.scale();
    float* packed = scratch_.takeFilled(band.height * dim, 0.0F);
    float query[kMaxHeadDim];
    std::fill(query + queries.dim, query + dim, 0.0F);
    for (size_t row = 0; row < band.rows.size(); row++) {
      kernels_.convert(task_.addressIn(queries, band.head, band.rows.first + row), queries.dtype,
                       query, DType::F32, queries.dim);
      for (size_t d = 0; d < dim; d += lanes) {
        float* vector = packed + d * band.height + row * lanes;
        for (size_t lane = 0; lane < lanes; lane++) vector[lane] = query[d + lane] * scale;
      }
    }
    return packed;
  }

  void attend(Band& band, Range seen) {
    const BandKernels& kernels = kernels_.bands[band.height / 2];
    const uint32_t count = seen.size() * band.height;
    for (size_t plane = 0; plane < op_.queries.size(); plane++) {
      kernels.score[planes_[plane].dtype()](planes_[plane].view(band.head, seen),
                                            band.queries[plane], scores_[plane]);
    }
    float* scores = scores_[0];
    if (op_.queries.size() == 2) {
      for (uint32_t i = 0; i < count; i++) scores[i] += scores_[1][i];
    }
    task_.capScores(kernels_, scores, count);
    kernels.weigh(scores, seen.size(), band.softmax, band.sums, values_.dim());
    kernels.gather[values_.dtype()](values_.view(band.head, seen), scores, band.sums);
  }

  alignas(64) float scores_[2][kPaddedTokens * kBandRows] = {};  // by plane
  const AttentionTask& task_;
  const AttendOp& op_;
  const Kernels& kernels_;
  Scratch& scratch_;
  std::array<PlaneReader, 2> planes_;
  PlaneReader& values_;
  std::span<Band> bands_;
};

}  // namespace

void attendInBands(const AttentionTask& task, const Context& context, Scratch& scratch,
                   Partial* partials) {
  BandAttention attention(task, context.kernels, scratch);
  TokenWalk walk = task.walk();
  std::array<Block, 2> blocks;
  Block* block = &blocks[0];
  Block* next = &blocks[1];
  for (walk.next(*block, kBlockTokens); block->count > 0 && !context.pool.cancelled();
       std::swap(block, next)) {
    walk.next(*next, kBlockTokens);
    attention.attend(*block, *next);
  }
  attention.report(partials);
}

}  // namespace metalkv::cpu
