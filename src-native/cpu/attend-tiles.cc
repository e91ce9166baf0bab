// Attention for prefill and for MLA: each block of one KV head is unpacked to f32 once, and then
// multiplied with every tile of members that sees it.
#include <algorithm>
#include <new>
#include <optional>

#include "cpu/attention.h"
#include "cpu/codec.h"

namespace metalkv::cpu {
namespace {

struct Tile {
  TileSoftmax softmax;
  Range members;
  JointSight sight;
  float* queries;
  float* sums;
  std::optional<Slopes> slopes;
};

class TileAttention {
 public:
  TileAttention(const AttentionTask& task, const Kernels& kernels, Scratch& scratch)
      : task_(task),
        op_(*task.op),
        kernels_(kernels),
        height_(kernels.tileMembers),
        keyDim_(op_.queries[0].dim + (op_.queries.size() == 2 ? op_.queries[1].dim : 0)),
        // An odd number of cache lines, so that tokens do not compete for the same cache sets.
        stride_((divideUp(op_.planes[0].dim + op_.planes[1].dim, 16) | 1) * 16),
        unpacked_(scratch.take<float>(kBlockTokens * stride_)),
        scores_(scratch.take<float>(kBlockTokens * height_)) {
    const size_t count = divideUp(task.members.size(), height_);
    tiles_ = {scratch.take<Tile>(count), count};
    uint64_t member = task.members.first;
    QueryReader reader(task, kernels);
    for (Tile& tile : tiles_) {
      new (&tile) Tile{};
      tile.softmax.base.fill(kNoBase);
      tile.members = {member, std::min(member + height_, task.members.end)};
      tile.sight = task.jointSightOf(tile.members);
      tile.queries = scratch.take<float>(keyDim_ * height_);
      tile.sums = scratch.takeFilled(op_.out.dim * height_, 0.0F);
      if (const std::optional<Dense>& slopes = op_.alibiSlopes) {
        tile.slopes.emplace(*slopes, task, task.heads.first, tile.members);
      }
      packQueries(tile, reader);
      member += height_;
    }
  }

  void attend(const Block& block, const Block& next) {
    unpack(block);
    for (size_t i = 0; i < tiles_.size(); i++) {
      const Range share{next.count * i / tiles_.size(), next.count * (i + 1) / tiles_.size()};
      attend(tiles_[i], block, {wantedOf(next, 0, share), wantedOf(next, 1, share)});
    }
  }

  void report(Partial* partials) const {
    for (const Tile& tile : tiles_) {
      kernels_.tile.transpose(tile.sums, height_, op_.out.dim, tile.members.size(), 1,
                              partials->sums, roundUp(op_.out.dim, kRun));
      for (size_t member = 0; member < tile.members.size(); member++, partials++) {
        partials->base = tile.softmax.base[member];
        partials->total = tile.softmax.total[member];
      }
    }
  }

 private:
  void packQueries(Tile& tile, QueryReader& reader) {
    float* lines = unpacked_;  // free until the first block
    for (size_t member = 0; member < height_; member++) {
      float* target = lines + member * stride_;
      if (member >= tile.members.size()) {
        std::fill_n(target, keyDim_, 0.0F);
        continue;
      }
      for (size_t plane = 0; plane < op_.queries.size(); plane++) {
        reader.read(plane, task_.heads.first, tile.members.first + member, target);
        target += op_.queries[plane].dim;
      }
    }
    kernels_.tile.transpose(lines, stride_, height_, keyDim_, task_.scale(), tile.queries, height_);
  }

  // A token's two planes go side by side, so that a latent and its RoPE key are one key.
  void unpack(const Block& block) {
    float* target = unpacked_;
    for (size_t plane = 0; plane < op_.planes.size(); plane++) {
      const Format& format = op_.planes[plane];
      Codec(kernels_, format).unpackHead(block.tokensOf(plane), task_.heads.first, target, stride_);
      target += format.dim;
    }
  }

  void attend(Tile& tile, const Block& block, const std::array<Wanted, 2>& wanted) {
    const Range seen = block.within(tile.sight.any);
    if (seen.empty()) return;
    const Range common = block.within(tile.sight.all);
    const bool masked = common.size() < seen.size();

    const size_t count = seen.size();
    kernels_.tile.score({unpacked_ + seen.first * stride_, stride_, count, keyDim_}, tile.queries,
                        scores_, wanted[0]);
    task_.capScores(kernels_, scores_, count * height_);
    if (tile.slopes) tile.slopes->addTo(scores_, height_, block.logicalPositions(seen));
    if (masked) kernels_.tile.hide(scores_, maskOf(tile, block, seen).data(), count);
    kernels_.tile.weigh(scores_, count, tile.softmax);

    // A hidden token has weight 0, which is enough to hide it if its values are finite.
    const auto isFinite = [&](Range tokens) { return kernels_.tile.isFinite(valuesOf(tokens)); };
    const bool guarded = masked && !(isFinite({seen.first, std::min(common.first, seen.end)}) &&
                                     isFinite({std::max(common.end, seen.first), seen.end}));
    kernels_.tile.gather(valuesOf(seen), scores_, tile.softmax.decay.data(), guarded, tile.sums,
                         wanted[1]);
  }

  Matrix valuesOf(Range tokens) const {
    const size_t start = op_.valuePlane == 0 ? 0 : op_.planes[0].dim;
    return {unpacked_ + tokens.first * stride_ + start, stride_, tokens.size(), op_.out.dim};
  }

  Wanted wantedOf(const Block& block, size_t plane, Range tokens) const {
    return Codec(kernels_, op_.planes[plane])
        .headOf(block.tokensOf(plane).subspan(tokens.first, tokens.size()), task_.heads.first);
  }

  // For each of the tokens in `seen`, a bit for each member that sees it.
  std::array<uint32_t, kBlockTokens + 1> maskOf(const Tile& tile, const Block& block,
                                                Range seen) const {
    // Bits are first set where a member begins or ceases to see, and then carried along.
    std::array<uint32_t, kBlockTokens + 1> mask{};
    const Visibility visibility = task_.visibilityOf(task_.runIndex);
    for (uint64_t member = tile.members.first; member < tile.members.end;) {
      const uint32_t query = task_.queryOf(member).index;
      const uint64_t end = std::min(tile.members.end, uint64_t{query + 1} * task_.group);
      const auto bits = static_cast<uint32_t>(((uint64_t{1} << (end - member)) - 1)
                                              << (member - tile.members.first));
      const auto show = [&](Range tokens) {
        if (tokens.empty()) return;
        mask[tokens.first - seen.first] ^= bits;
        mask[tokens.end - seen.first] ^= bits;
      };
      const Sight sight = visibility.sightOf(query);
      if (block.inTree) {
        for (uint64_t t = seen.first; t < seen.end; t++) {
          if (sight.contains(visibility.logicalFor(query, block.positions[t]))) show({t, t + 1});
        }
      } else {
        show(block.within(sight));
      }
      member = end;
    }
    for (size_t t = 1; t < seen.size(); t++) mask[t] ^= mask[t - 1];
    return mask;
  }

  const AttentionTask& task_;
  const AttendOp& op_;
  const Kernels& kernels_;
  size_t height_;
  size_t keyDim_;
  size_t stride_;
  float* unpacked_;  // [token][stride]
  float* scores_;
  std::span<Tile> tiles_;
};

}  // namespace

void attendInTiles(const AttentionTask& task, const Context& context, Scratch& scratch,
                   Partial* partials) {
  TileAttention attention(task, context.kernels, scratch);
  task.walk().forEachBlock(
      context.pool, [&](const Block& block, const Block& next) { attention.attend(block, next); });
  attention.report(partials);
}

}  // namespace metalkv::cpu
