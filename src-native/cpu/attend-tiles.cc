// Attention for prefill and for MLA: each block of one KV head is unpacked to f32 once, and then
// multiplied with every tile of rows that sees it.
#include <algorithm>

#include "cpu/attention.h"
#include "cpu/codec.h"

namespace metalkv::cpu {
namespace {

struct Tile {
  TileSoftmax softmax;
  Range rows;
  float* queries;
  float* sums;
};

class TileAttention {
 public:
  TileAttention(const AttentionTask& task, const Kernels& kernels, Scratch& scratch)
      : task_(task),
        op_(*task.op),
        kernels_(kernels),
        height_(kernels.tileRows),
        keyDim_(op_.queries[0].dim + (op_.queries.size() == 2 ? op_.queries[1].dim : 0)),
        // An odd number of cache lines, so that tokens do not compete for the same cache sets.
        stride_((divideUp(op_.planes[0].dim + op_.planes[1].dim, 16) | 1) * 16),
        unpacked_(scratch.take<float>(kMaxBlockTokens * stride_)),
        scores_(scratch.take<float>(kMaxBlockTokens * height_)) {
    const size_t count = divideUp(task.rows.size(), height_);
    tiles_ = {scratch.take<Tile>(count), count};
    uint64_t row = task.rows.first;
    for (Tile& tile : tiles_) {
      tile = {};
      tile.softmax.base.fill(kNoBase);
      tile.rows = {row, std::min(row + height_, task.rows.end)};
      tile.queries = scratch.take<float>(keyDim_ * height_);
      tile.sums = scratch.takeFilled(op_.out.dim * height_, 0.0F);
      packQueries(tile);
      row += height_;
    }
  }

  void attend(const Block& block) {
    unpack(block);
    for (Tile& tile : tiles_) attend(tile, block);
  }

  void report(Partial* partials) const {
    for (const Tile& tile : tiles_) {
      kernels_.tile.transpose(tile.sums, height_, op_.out.dim, tile.rows.size(), 1, partials->sums,
                              op_.out.dim);
      for (size_t row = 0; row < tile.rows.size(); row++, partials++) {
        partials->base = tile.softmax.base[row];
        partials->total = tile.softmax.total[row];
      }
    }
  }

 private:
  void packQueries(Tile& tile) {
    float* rows = unpacked_;  // free until the first block
    for (size_t row = 0; row < height_; row++) {
      float* target = rows + row * stride_;
      if (row >= tile.rows.size()) {
        std::fill_n(target, keyDim_, 0.0F);
        continue;
      }
      for (const Dense& queries : op_.queries) {
        kernels_.convert(task_.addressIn(queries, task_.heads.first, tile.rows.first + row),
                         queries.dtype, target, DType::F32, queries.dim);
        target += queries.dim;
      }
    }
    kernels_.tile.transpose(rows, stride_, height_, keyDim_, task_.scale(), tile.queries, height_);
  }

  // A token's two planes go side by side, so that a latent and its RoPE key are one key.
  void unpack(const Block& block) {
    float* target = unpacked_;
    for (size_t plane = 0; plane < op_.planes.size(); plane++) {
      const Format& format = op_.planes[plane];
      const Codec codec(kernels_, format);
      for (size_t t = 0; t < block.count; t++) {
        codec.decode(block.tokens[plane][t], task_.heads.first * format.dim, format.dim,
                     target + t * stride_, DType::F32);
      }
      target += format.dim;
    }
  }

  void attend(Tile& tile, const Block& block) {
    // Both ends of what a query sees only move forward from one query to the next.
    const Range earliest = seenBy(tile.rows.first, block);
    const Range latest = seenBy(tile.rows.end - 1, block);
    const Range seen{earliest.first, latest.end};
    if (seen.empty()) return;
    const bool masked = earliest.end != latest.end || earliest.first != latest.first;
    TileMask mask;
    if (masked) fillMask(tile, block, seen.first, mask);

    const float* first = unpacked_ + seen.first * stride_;
    const auto stride = static_cast<uint32_t>(stride_);
    const auto count = static_cast<uint32_t>(seen.size());
    const Matrix keys{first, stride, count, static_cast<uint32_t>(keyDim_)};
    const Matrix values{first + (op_.valuePlane == 0 ? 0 : op_.planes[0].dim), stride, count,
                        op_.out.dim};
    kernels_.tile.score(keys, tile.queries, scores_);
    task_.capScores(kernels_, scores_, count * height_);
    kernels_.tile.weigh(scores_, count, masked ? &mask : nullptr, tile.softmax);
    kernels_.tile.gather(values, scores_, tile.softmax.decay.data(), masked, tile.sums);
  }

  Range seenBy(uint64_t row, const Block& block) const {
    return block.seenBy(task_.positionOf(row), task_.visibility());
  }

  void fillMask(const Tile& tile, const Block& block, uint64_t origin, TileMask& mask) const {
    mask = {};
    const uint64_t group = task_.group();
    for (uint64_t row = tile.rows.first; row < tile.rows.end;) {
      const Range seen = seenBy(row, block);
      for (const uint64_t end = std::min(tile.rows.end, roundUp(row + 1, group)); row < end;
           row++) {
        mask.first[row - tile.rows.first] = static_cast<int32_t>(seen.first - origin);
        mask.end[row - tile.rows.first] = static_cast<int32_t>(seen.end - origin);
      }
    }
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
  TokenWalk walk = task.walk();
  Block block;
  for (walk.next(block, kMaxBlockTokens); block.count > 0 && !context.pool.cancelled();
       walk.next(block, kMaxBlockTokens)) {
    attention.attend(block);
  }
  attention.report(partials);
}

}  // namespace metalkv::cpu
