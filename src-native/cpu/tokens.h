// Finds the tokens of a row, and hands them out in blocks that hide how they are paged.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "core/ops.h"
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

// The query at p sees the tokens j <= p with j > p - window or j < sinks.
struct Visibility {
  uint32_t window = 0;  // 0: none
  uint32_t sinks = 0;

  uint64_t windowStart(uint64_t query) const {
    return window == 0 || query < window ? 0 : query - window + 1;
  }
};

// Tokens in order of position. Either all of them are sinks of a window, or none is.
struct Block {
  uint32_t count = 0;
  std::array<uint32_t, kBlockTokens> positions;
  // By plane. The last address is repeated, so that kernels can work in whole steps.
  std::array<std::array<const std::byte*, kBlockTokens + kScoreTokens>, 2> tokens;

  std::span<const std::byte* const> tokensOf(size_t plane) const {
    return {tokens[plane].data(), count};
  }

  // Which of them the query at this position sees.
  Range seenBy(uint64_t query, Visibility visibility) const;
};

std::span<const Segment> segmentsOfRow(const std::vector<Segment>& segments, uint32_t row);

class TokenWalk {
 public:
  // Walks the tokens at `positions`, without those that no query from `firstQuery` on can see.
  TokenWalk(std::span<const Format> planes, std::span<const Segment> row, Range positions,
            Visibility visibility, uint64_t firstQuery);

  // Walks instead those of the listed positions that the first query sees. They may be in any
  // order, so blocks report them all at that query's own position.
  void select(std::span<const int32_t> positions) {
    selection_ = positions;
    selecting_ = true;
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
  void takeSelected(Block& block);
  void append(Block& block, const Segment& segment, uint64_t position, uint32_t count) const;

  std::span<const Format> planes_;
  std::span<const Segment> segments_;  // those not yet passed
  Range positions_;                    // those not yet passed
  Range hidden_;                       // between the sinks and the first query's window
  uint64_t sinks_;
  uint64_t firstQuery_;
  std::span<const int32_t> selection_;
  bool selecting_ = false;
};

}  // namespace metalkv::cpu
