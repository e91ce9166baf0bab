// Attention for decoding, which reads the cache once: a block's keys, a slice of tokens at a time
// for all heads, then its values likewise. The slices to come are prefetched in address order.
#include <algorithm>
#include <cstring>
#include <new>

#include "cpu/attention.h"
#include "cpu/codec.h"

namespace metalkv::cpu {
namespace {

constexpr size_t kMostSliceTokens = 32;
constexpr size_t kThinSliceBytes = 8192;
constexpr size_t kThickSliceBytes = 262144;

// Each slice goes through all queries or sums once. If those are small, thin slices keep everything
// in the first-level cache. Otherwise thick ones, in the second, go through them less often.
size_t sliceTokensOf(const AttentionTask& task, const Format& format) {
  const size_t stateBytes = task.heads.size() * task.group * format.dim * sizeof(float);
  const bool thin = stateBytes <= kThinSliceBytes && !isQuantized(format.dtype);
  const size_t mostBytes = thin ? kThinSliceBytes : kThickSliceBytes;
  size_t tokens = kMostSliceTokens;
  while (tokens > kScoreTokens && tokens * format.tokenBytes() > mostBytes) tokens /= 2;
  return tokens;
}

// Tokens of one plane, in the order in which they are read.
struct Stream {
  std::span<const std::byte* const> tokens;
  size_t tokenBytes;
};

// Feeds one plane to the kernels, slice by slice.
class PlaneReader {
 public:
  PlaneReader(const AttentionTask& task, size_t plane, const Kernels& kernels, Scratch& scratch)
      : kernels_(kernels),
        format_(task.op->planes[plane]),
        codec_(kernels, format_),
        heads_(task.heads),
        tokenBytes_(format_.tokenBytes()),
        sliceTokens_(sliceTokensOf(task, format_)),
        lead_(sliceTokens_ * tokenBytes_ > kThinSliceBytes ? sliceTokens_ : sliceTokens_ * 2) {
    view_.plane = plane;
    view_.dim = roundUp(format_.dim, kernels.lanes);
    view_.offset = codec_.offsetOf(heads_.first * format_.dim);
    if (isQuantized(format_.dtype)) {
      planAffines(scratch);
    } else if (view_.dim != format_.dim) {
      const size_t width = heads_.size() * view_.dim;
      padded_ = scratch.takeFilled(sliceTokens_ * width, 0.0F);
      for (size_t t = 0; t < sliceTokens_; t++) {
        paddedTokens_[t] = reinterpret_cast<const std::byte*>(padded_ + t * width);
      }
      view_.tokens = paddedTokens_.data();
      view_.offset = 0;
    }
  }

  size_t dim() const { return view_.dim; }

  Stream streamOf(const Block& block) const { return {block.tokensOf(view_.plane), tokenBytes_}; }

  // Runs a kernel over the tokens that are `seen`. Towards their end it prefetches `then`.
  void pass(const std::array<BandKernels::Pass, 6>& kernels, const Block& block, Range seen,
            std::span<Band> bands, const Stream& then) {
    const BandKernels::Pass kernel =
        kernels[static_cast<size_t>(padded_ ? DType::F32 : format_.dtype)];
    const Stream own{block.tokensOf(view_.plane).subspan(seen.first, seen.size()), tokenBytes_};
    for (view_.first = 0; view_.first < seen.size(); view_.first += sliceTokens_) {
      view_.count = std::min<size_t>(sliceTokens_, seen.size() - view_.first);
      const size_t ahead = view_.first + lead_;
      if (ahead < own.tokens.size()) {
        lookAt(own, ahead);
      } else {
        lookAt(then, ahead - own.tokens.size());
      }
      prepare(own.tokens.subspan(view_.first, view_.count));
      kernel(view_, bands);
    }
  }

 private:
  void planAffines(Scratch& scratch) {
    const size_t groups = groupsIn(heads_.size() * format_.dim, format_.groupSize);
    const size_t offset =
        codec_.affineOffsetOf(groupsIn(heads_.first * format_.dim, format_.groupSize));
    // A whole vector converts faster than part of one, so a short run begins among the codes.
    const size_t pairBytes = size_t{2} * bytesOf(format_.scaleType);
    const size_t extra =
        std::min(std::max<size_t>(groups, kernels_.lanes / 2) - groups, offset / pairBytes);
    affineOffset_ = offset - extra * pairBytes;
    affines_ = scratch.takeFilled(sliceTokens_ * (extra + groups), Affine{});
    view_.affines = affines_ + extra;
    view_.affineStride = extra + groups;
    view_.groupSize = format_.groupSize;
  }

  void lookAt(const Stream& stream, size_t token) {
    view_.ahead =
        reinterpret_cast<uintptr_t>(stream.tokens[std::min(token, stream.tokens.size() - 1)]);
    view_.aheadBytesPerToken = stream.tokenBytes;
  }

  void prepare(std::span<const std::byte* const> tokens) {
    if (padded_) {
      for (size_t i = 0; i < heads_.size(); i++) {
        codec_.unpackHead(tokens, heads_.first + i, padded_ + i * view_.dim,
                          heads_.size() * view_.dim);
      }
      return;
    }
    view_.tokens = tokens.data();
    if (affines_) {
      const size_t floats = view_.affineStride * 2;
      kernels_.widen[static_cast<size_t>(format_.scaleType)](tokens, affineOffset_, floats,
                                                             &affines_->scale, floats);
    }
  }

  const Kernels& kernels_;
  const Format& format_;
  Codec codec_;
  Range heads_;
  size_t tokenBytes_;
  size_t sliceTokens_;
  size_t lead_;  // in tokens, of prefetching
  PlaneView view_;

  // The scales and biases of a slice as f32, and where they begin in a token.
  Affine* affines_ = nullptr;
  size_t affineOffset_ = 0;

  // Heads that do not fill their last vector are copied here, as floats with zeros after them.
  float* padded_ = nullptr;
  std::array<const std::byte*, kMostSliceTokens> paddedTokens_{};
};

// A task's members are those of whole queries. Each query has `bandsPerHead_` bands for each KV
// head, and the last of these may end in members of zeros.
class BandAttention {
 public:
  BandAttention(const AttentionTask& task, const Kernels& kernels, Scratch& scratch)
      : task_(task),
        op_(*task.op),
        kernels_(kernels),
        planes_{PlaneReader(task, 0, kernels, scratch), PlaneReader(task, 1, kernels, scratch)},
        values_(planes_[op_.valuePlane]),
        group_(task.group),
        queries_(task.members.size() / group_),
        bandsPerHead_(divideUp(group_, kMaxBandMembers)),
        height_(divideUp(group_, bandsPerHead_)),
        bandsPerQuery_(bandsPerHead_ * task.heads.size()),
        bands_(scratch.take<Band>(queries_ * bandsPerQuery_)) {
    for (size_t i = 0; i < queries_ * bandsPerQuery_; i++) {
      Band& band = *new (&bands_[i]) Band;  // its scores are written before they are read
      band.total.fill(0);
      band.base.fill(kNoBase);
      band.head = i % bandsPerQuery_ / bandsPerHead_;
      band.sums = scratch.takeFilled(height_ * values_.dim(), 0.0F);
      const uint64_t queryStart = task.members.first + i / bandsPerQuery_ * group_;
      const uint64_t first = queryStart + i % bandsPerHead_ * height_;
      const Range members{first, std::min<uint64_t>(first + height_, queryStart + group_)};
      for (size_t plane = 0; plane < op_.queries.size(); plane++) {
        band.queries[plane] = packQueries(plane, task.heads.first + band.head, members, scratch);
      }
    }
  }

  void attend(const Block& block, const Block& next) {
    const std::array<Stream, 2> after{planes_[1].streamOf(block),
                                      planes_[0].streamOf(next.count > 0 ? next : block)};
    const Visibility visibility = task_.visibility();
    const uint32_t firstQuery = task_.queryOf(task_.members.first);
    for (uint32_t i = 0; i < queries_; i++) {
      const std::span<Band> bands(bands_ + i * bandsPerQuery_, bandsPerQuery_);
      if (block.inTree) {
        const Block branch = block.branchOf(visibility, firstQuery + i);
        attend(bands, branch, {0, branch.count}, after);
      } else {
        attend(bands, block, block.within(visibility.sightOf(firstQuery + i)), after);
      }
    }
  }

  void report(Partial* partials) const {
    for (size_t head = 0; head < task_.heads.size(); head++) {
      for (size_t query = 0; query < queries_; query++) {
        const Band* bands = bands_ + query * bandsPerQuery_ + head * bandsPerHead_;
        for (size_t member = 0; member < group_; member++) {
          reportMember(bands[member / height_], member % height_, *partials++);
        }
      }
    }
  }

 private:
  void attend(std::span<Band> bands, const Block& block, Range seen,
              const std::array<Stream, 2>& after) {
    if (seen.empty()) return;
    const BandKernels& kernels = kernels_.bands[height_ - 1];
    for (size_t plane = 0; plane < op_.queries.size(); plane++) {
      planes_[plane].pass(kernels.score, block, seen, bands, after[plane]);
    }
    for (Band& band : bands) finishScores(band, seen.size() * slotsOf(height_));
    kernels.weigh(bands, seen.size(), values_.dim());
    values_.pass(kernels.gather, block, seen, bands, after[1]);
  }

  // Calls visit(d, its index in a band's layout) for every `kRun`th value of one member.
  template <class Visit>
  void forEachRun(size_t member, size_t dim, Visit visit) const {
    const size_t lanes = kernels_.lanes;
    const size_t height = height_;
    for (size_t d = 0; d < dim; d += kRun) {
      const size_t lane = d & (lanes - 1);
      visit(d, (d - lane) * height + member * lanes + lane);
    }
  }

  const float* packQueries(size_t plane, uint64_t head, Range members, Scratch& scratch) const {
    const Dense& queries = op_.queries[plane];
    const float scale = task_.scale();
    float* packed = scratch.takeFilled(height_ * planes_[plane].dim(), 0.0F);
    float query[kMaxHeadDim + kRun];
    std::fill_n(query + queries.dim, kRun, 0.0F);
    for (size_t member = 0; member < members.size(); member++) {
      kernels_.convert(task_.addressIn(queries, head, members.first + member), queries.dtype, query,
                       DType::F32, queries.dim);
      forEachRun(member, queries.dim, [&query, packed, scale](size_t d, size_t index) {
        std::array<float, kRun> run;
        for (size_t i = 0; i < kRun; i++) run[i] = query[d + i] * scale;
        std::memcpy(packed + index, run.data(), sizeof run);
      });
    }
    return packed;
  }

  void finishScores(Band& band, size_t count) const {
    if (op_.queries.size() == 2) {
      for (size_t i = 0; i < count; i++) band.scores[0][i] += band.scores[1][i];
    }
    task_.capScores(kernels_, band.scores[0].data(), count);
  }

  void reportMember(const Band& band, size_t member, Partial& partial) const {
    float total = 0;
    for (size_t lane = member; lane < kernels_.lanes; lane += slotsOf(height_)) {
      total += band.total[lane];
    }
    partial.base = band.base[member];
    partial.total = total;
    forEachRun(member, op_.out.dim, [from = band.sums, to = partial.sums](size_t d, size_t index) {
      std::memcpy(to + d, from + index, kRun * sizeof(float));
    });
  }

  const AttentionTask& task_;
  const AttendOp& op_;
  const Kernels& kernels_;
  std::array<PlaneReader, 2> planes_;
  PlaneReader& values_;
  size_t group_;
  size_t queries_;
  size_t bandsPerHead_;
  size_t height_;
  size_t bandsPerQuery_;
  Band* bands_;  // [query][head][band]
};

}  // namespace

void attendInBands(const AttentionTask& task, const Context& context, Scratch& scratch,
                   Partial* partials) {
  BandAttention attention(task, context.kernels, scratch);
  task.walk().forEachBlock(
      context.pool, [&](const Block& block, const Block& next) { attention.attend(block, next); });
  attention.report(partials);
}

}  // namespace metalkv::cpu
