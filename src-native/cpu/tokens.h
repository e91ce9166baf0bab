// Finds the tokens of a sequence, and hands them out in blocks that hide how they are paged.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "core/ops.h"
#include "core/visibility.h"
#include "cpu/kernels.h"
#include "cpu/pool.h"

namespace metalkv::cpu {

// From `first` to before `end`.
struct Range {
  uint64_t first = 0;
  uint64_t end = 0;

  bool empty() const { return end <= first; }
  uint64_t size() const { return empty() ? 0 : end - first; }
};

// Tokens in order of stored position. Either all of them are sinks of a window, or none is, and
// likewise for the tokens of a tree.
struct Block {
  uint32_t count = 0;
  bool selected = false;  // by one query, which sees them all; their order is then any
  bool inTree = false;    // and not selected
  std::array<uint32_t, kBlockTokens> positions;
  std::array<uint32_t, kBlockTokens> treePositions;  // the logical ones, if `inTree`
  // By plane. The last address is repeated, so that kernels can work in whole steps.
  std::array<std::array<const std::byte*, kBlockTokens + kSpareTokens>, 2> tokens;
  // The lengths of its pieces, in each of which the tokens lie one after another.
  uint32_t pieceCount = 0;
  std::array<uint8_t, kBlockTokens> pieces;

  std::span<const std::byte* const> tokensOf(size_t plane) const {
    return {tokens[plane].data(), count};
  }

  std::span<const uint32_t> logicalPositions(Range some) const {
    return std::span(inTree ? treePositions : positions).subspan(some.first, some.size());
  }

  // Which of them lie in a sight.
  Range within(Sight sight) const;

  // Those of a tree's tokens that one query sees, at their logical positions.
  Block branchOf(const Visibility& visibility, uint32_t query) const;

  void repeatLast(size_t planes);
};

class TokenWalk {
 public:
  // Walks the tokens at `positions` that lie in `sight`.
  TokenWalk(std::span<const Format> planes, std::span<const Segment> segments,
            const Visibility& visibility, Sight sight, Range positions);

  // Walks instead those of the listed logical positions that one query sees. They may be in any
  // order, so their blocks are `selected`.
  void select(std::span<const int32_t> positions, uint32_t query) {
    selection_ = positions;
    selector_ = query;
  }

  // Calls visit(block, next block) for each block, until the pool is cancelled.
  // The next block is there to be prefetched, and after the last one it is empty.
  template <class Visit>
  void forEachBlock(const Pool& pool, Visit visit) {
    std::array<Block, 2> blocks;
    fill(blocks[0]);
    for (size_t i = 0; blocks[i].count > 0 && !pool.cancelled(); i = 1 - i) {
      fill(blocks[1 - i]);
      visit(blocks[i], blocks[1 - i]);
    }
  }

 private:
  void fill(Block& block);
  void takeConsecutive(Block& block);
  void takeSelected(Block& block, uint32_t query);
  void append(Block& block, const Segment& segment, uint64_t position, uint32_t count) const;

  std::span<const Format> planes_;
  std::span<const Segment> segments_;  // those not yet passed
  Range positions_;                    // those not yet passed
  Visibility visibility_;
  Sight sight_;
  std::span<const int32_t> selection_;
  std::optional<uint32_t> selector_;
};

}  // namespace metalkv::cpu
