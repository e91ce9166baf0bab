// Attention for decoding, which reads the cache once: a block's keys, a slice of tokens at a time
// for all heads, then its values likewise. The slices to come are prefetched meanwhile.
#include <algorithm>
#include <cstring>
#include <new>

#include "cpu/attention.h"
#include "cpu/codec.h"

namespace metalkv::cpu {
namespace {

// Among fewer tokens than this, the errors of rounding to integers do not average out.
constexpr size_t kFewTokens = 128;

// The most that is prefetched as one stretch (cpu/lookahead.h).
constexpr size_t kStretchBytes = 65536;

// A kernel goes through a slice of tokens head by head, so a slice has to stay in the processor's
// cache. But each slice also goes through all the queries or sums, so it must not be too thin.
size_t sliceTokensOf(const Format& format) {
  // Float kernels take 3 or 4 tokens at a time.
  const size_t step = isQuantized(format.dtype) ? kSpareTokens : 12;
  const size_t bytes = isQuantized(format.dtype) ? 131072 : 32768;
  return std::clamp<size_t>(bytes / format.tokenBytes() / step * step, step, kBlockTokens);
}

// Feeds one plane to the kernels, slice by slice.
class PlaneReader {
 public:
  PlaneReader(const AttentionTask& task, size_t plane, const Kernels& kernels, Scratch& scratch)
      : kernels_(kernels),
        format_(task.op->planes[plane]),
        codec_(kernels, format_),
        heads_(task.heads),
        sliceTokens_(sliceTokensOf(format_)),
        stretchTokens_(std::clamp<size_t>(kStretchBytes / format_.tokenBytes(), 1, 32)) {
    view_.plane = plane;
    view_.dim = roundUp(format_.dim, kernels.lanes);
    view_.offset = codec_.offsetOf(heads_.first * format_.dim);
    if (isQuantized(format_.dtype)) {
      planAffines(scratch);
    } else if (view_.dim != format_.dim) {
      planPadding(scratch);
    }
  }

  size_t dim() const { return view_.dim; }

  // How far ahead prefetching has to be. A stretch is whole only when its first stream has reached
  // its middle, so that is a slice and a little over half a stretch.
  size_t leadBytes() const {
    return (sliceTokens_ + stretchTokens_ * 5 / 8) * format_.tokenBytes();
  }

  // Appends the memory of a block's tokens to a list.
  Lines* listStretches(const Block& block, Lines* list) const {
    const std::byte* const* tokens = block.tokens[view_.plane].data();
    for (size_t left : std::span(block.pieces).first(block.pieceCount)) {
      for (size_t count = 0; left > 0; left -= count, tokens += count) {
        count = std::min(left, stretchTokens_);
        *list++ = Lines::around(*tokens, count * format_.tokenBytes());
      }
    }
    return list;
  }

  // Runs a kernel over the tokens that are `seen`, which prefetches as much as it reads.
  void pass(const std::array<BandKernels::Pass, 6>& kernels, const Block& block, Range seen,
            std::span<Band> bands, Lookahead& ahead) {
    const BandKernels::Pass kernel =
        kernels[static_cast<size_t>(padded_ ? DType::F32 : format_.dtype)];
    view_.ahead = &ahead;
    for (view_.first = 0; view_.first < seen.size(); view_.first += sliceTokens_) {
      view_.count = std::min<size_t>(sliceTokens_, seen.size() - view_.first);
      view_.aheadBytes = view_.count * format_.tokenBytes();
      prepare(block.tokensOf(view_.plane).subspan(seen.first + view_.first, view_.count));
      kernel(view_, bands);
    }
  }

 private:
  void planAffines(Scratch& scratch) {
    const size_t floats = groupsIn(heads_.size() * format_.dim, format_.groupSize) * 2;
    const size_t offset =
        codec_.affineOffsetOf(groupsIn(heads_.first * format_.dim, format_.groupSize));
    // Whole vectors convert and transpose faster than parts, so the first may begin in the codes.
    const size_t size = bytesOf(format_.scaleType);
    const size_t extra = std::min<size_t>(roundUp(floats, kernels_.lanes) - floats, offset / size);
    affineOffset_ = offset - extra * size;
    affineFloats_ = extra + floats;
    affinesByToken_ = scratch.take<float>(sliceTokens_ * affineFloats_);
    affines_ = scratch.take<float>(affineFloats_ * PlaneView::kAffineStride);
    view_.affines = affines_ + extra * PlaneView::kAffineStride;
    view_.groupSize = format_.groupSize;
  }

  void planPadding(Scratch& scratch) {
    const size_t width = heads_.size() * view_.dim;
    padded_ = scratch.takeFilled(sliceTokens_ * width, 0.0F);
    auto* tokens = scratch.take<const std::byte*>(sliceTokens_ + kSpareTokens);
    for (size_t t = 0; t < sliceTokens_ + kSpareTokens; t++) {
      tokens[t] = reinterpret_cast<const std::byte*>(padded_ + t % sliceTokens_ * width);
    }
    view_.tokens = tokens;
    view_.offset = 0;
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
      const size_t lines = roundUp(tokens.size(), kSpareTokens);
      kernels_.widen[static_cast<size_t>(format_.scaleType)](tokens, affineOffset_, affineFloats_,
                                                             affinesByToken_, affineFloats_);
      std::fill(affinesByToken_ + tokens.size() * affineFloats_,
                affinesByToken_ + lines * affineFloats_, 0.0F);
      kernels_.tile.transpose(affinesByToken_, affineFloats_, lines, affineFloats_, 1, affines_,
                              PlaneView::kAffineStride);
    }
  }

  const Kernels& kernels_;
  const Format& format_;
  Codec codec_;
  Range heads_;
  size_t sliceTokens_;
  size_t stretchTokens_;
  PlaneView view_;

  // The scales and biases of a slice as f32, before and after they are transposed for the view.
  float* affinesByToken_ = nullptr;
  float* affines_ = nullptr;
  size_t affineOffset_ = 0;  // where they begin in a token
  size_t affineFloats_ = 0;  // of one token

  // Heads that do not fill their last vector are copied here, as floats with zeros after them.
  float* padded_ = nullptr;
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
        common_(task.jointSightOf(task.members).all),
        group_(task.group),
        queries_(task.members.size() / group_),
        bandsPerHead_(divideUp(group_, kMaxBandMembers)),
        height_(divideUp(group_, bandsPerHead_)),
        bandsPerQuery_(bandsPerHead_ * task.heads.size()),
        stretches_(scratch.take<Lines>(2 * planes_.size() * kBlockTokens)),
        bands_(scratch.take<Band>(queries_ * bandsPerQuery_)) {
    const std::optional<Dense>& slopes = op_.alibiSlopes;
    if (slopes) slopes_ = scratch.take<Slopes>(queries_ * bandsPerQuery_);
    QueryReader reader(task, kernels);
    for (size_t i = 0; i < queries_ * bandsPerQuery_; i++) {
      Band& band = *new (&bands_[i]) Band;  // its scores are written before they are read
      band.total.fill(0);
      band.base.fill(kNoBase);
      band.head = i % bandsPerQuery_ / bandsPerHead_;
      band.sums = scratch.takeFilled(height_ * values_.dim(), 0.0F);
      const uint64_t head = task.heads.first + band.head;
      const uint64_t queryStart = task.members.first + i / bandsPerQuery_ * group_;
      const uint64_t first = queryStart + i % bandsPerHead_ * height_;
      const Range members{first, std::min<uint64_t>(first + height_, queryStart + group_)};
      for (size_t plane = 0; plane < op_.queries.size(); plane++) {
        band.queries[plane] = packQueries(reader, plane, head, members, scratch);
      }
      if (isQuantized(op_.planes[0].dtype)) roundQueries(band, scratch);
      const Query query = task.queryOf(first);
      band.seesFew = task.visibilityOf(query.run).sightOf(query.index).size() < kFewTokens;
      if (slopes) new (&slopes_[i]) Slopes(*slopes, task, head, members);
    }
  }

  void attend(const Block& block, const Block& next) {
    Lines* end = stretches_;
    for (const Block* any : {&block, &next}) {
      for (const PlaneReader& plane : planes_) end = plane.listStretches(*any, end);
    }
    Lookahead ahead({stretches_, end}, std::max(planes_[0].leadBytes(), planes_[1].leadBytes()));

    // Nearly always, every query sees all of the block, and one pass serves them all.
    if (!block.inTree && block.within(common_).size() == block.count) {
      attend({bands_, queries_ * bandsPerQuery_}, block, {0, block.count}, ahead);
      return;
    }
    const Visibility visibility = task_.visibilityOf(task_.runIndex);
    const uint32_t firstQuery = task_.queryOf(task_.members.first).index;
    for (uint32_t i = 0; i < queries_; i++) {
      const std::span<Band> bands(bands_ + i * bandsPerQuery_, bandsPerQuery_);
      if (block.inTree) {
        const Block branch = block.branchOf(visibility, firstQuery + i);
        attend(bands, branch, {0, branch.count}, ahead);
      } else {
        attend(bands, block, block.within(visibility.sightOf(firstQuery + i)), ahead);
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
  void attend(std::span<Band> bands, const Block& block, Range seen, Lookahead& ahead) {
    if (seen.empty()) return;
    const BandKernels& kernels = kernels_.bands[height_ - 1];
    for (size_t plane = 0; plane < op_.queries.size(); plane++) {
      planes_[plane].pass(kernels.score, block, seen, bands, ahead);
    }
    for (Band& band : bands) finishScores(band, block.logicalPositions(seen));
    kernels.weigh(bands, seen.size(), values_.dim());
    values_.pass(kernels.gather, block, seen, bands, ahead);
  }

  void roundQueries(Band& band, Scratch& scratch) const {
    const Format& keys = op_.planes[0];
    band.digits = scratch.take<int16_t>(kDigits * height_ * keys.dim);
    band.factors = scratch.take<QueryFactors>(kDigits * groupsIn(keys.dim, keys.groupSize));
    kernels_.bands[height_ - 1].round(keys, band);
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

  float* packQueries(QueryReader& reader, size_t plane, uint64_t head, Range members,
                     Scratch& scratch) const {
    const Dense& queries = op_.queries[plane];
    const float scale = task_.scale();
    float* packed = scratch.takeFilled(height_ * planes_[plane].dim(), 0.0F);
    float query[kMaxHeadDim + kRun];
    std::fill_n(query + queries.dim, kRun, 0.0F);
    for (size_t member = 0; member < members.size(); member++) {
      reader.read(plane, head, members.first + member, query);
      forEachRun(member, queries.dim, [&query, packed, scale](size_t d, size_t index) {
        std::array<float, kRun> run;
        for (size_t i = 0; i < kRun; i++) run[i] = query[d + i] * scale;
        std::memcpy(packed + index, run.data(), sizeof run);
      });
    }
    return packed;
  }

  void finishScores(Band& band, std::span<const uint32_t> positions) const {
    const size_t count = positions.size() * slotsOf(height_);
    if (op_.queries.size() == 2) {
      for (size_t i = 0; i < count; i++) band.scores[0][i] += band.scores[1][i];
    }
    task_.capScores(kernels_, band.scores[0].data(), count);
    if (slopes_) slopes_[&band - bands_].addTo(band.scores[0].data(), slotsOf(height_), positions);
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
  Sight common_;  // what every query sees
  size_t group_;
  size_t queries_;
  size_t bandsPerHead_;
  size_t height_;
  size_t bandsPerQuery_;
  Lines* stretches_;          // the memory of two blocks, in the order in which it is read
  Band* bands_;               // [query][head][band]
  Slopes* slopes_ = nullptr;  // for each band, if there are any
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
