#include "cpu/tokens.h"

namespace metalkv::cpu {
namespace {

uint64_t endOf(const Segment& segment) { return uint64_t{segment.position} + segment.count; }

// Drops the segments that end at or before `position`.
std::span<const Segment> segmentsFrom(std::span<const Segment> segments, uint64_t position) {
  const auto first =
      std::partition_point(segments.begin(), segments.end(),
                           [&](const Segment& segment) { return endOf(segment) <= position; });
  return segments.subspan(first - segments.begin());
}

}  // namespace

Range Block::within(Sight sight) const {
  if (selected) return {0, count};
  const auto countBefore = [this](uint64_t position) -> uint64_t {
    if (position <= positions[0]) return 0;
    if (position > positions[count - 1]) return count;
    return std::lower_bound(positions.begin(), positions.begin() + count, position) -
           positions.begin();
  };
  return {positions[0] < sight.sinks ? 0 : countBefore(sight.first), countBefore(sight.end)};
}

Block Block::branchOf(const Visibility& visibility, uint32_t query) const {
  const Sight sight = visibility.sightOf(query);
  Block branch;
  branch.selected = true;
  for (size_t t = 0; t < count; t++) {
    if (!sight.contains(visibility.logicalFor(query, positions[t]))) continue;
    for (size_t plane = 0; plane < tokens.size(); plane++) {
      branch.tokens[plane][branch.count] = tokens[plane][t];
    }
    branch.positions[branch.count++] = treePositions[t];
  }
  branch.repeatLast(tokens.size());
  return branch;
}

void Block::repeatLast(size_t planes) {
  for (size_t plane = 0; plane < planes && count > 0; plane++) {
    std::fill_n(&tokens[plane][count], kSpareTokens, tokens[plane][count - 1]);
  }
}

TokenWalk::TokenWalk(std::span<const Format> planes, std::span<const Segment> segments,
                     const Visibility& visibility, Sight sight, Range positions)
    : planes_(planes),
      segments_(segmentsFrom(segments, positions.first)),
      positions_(positions),
      visibility_(visibility),
      sight_(sight) {}

void TokenWalk::fill(Block& block) {
  block.count = 0;
  block.pieceCount = 0;
  block.selected = selector_.has_value();
  if (selector_) {
    takeSelected(block, *selector_);
  } else {
    takeConsecutive(block);
    block.inTree = block.count > 0 && block.positions[0] >= visibility_.treeStart();
    for (size_t t = 0; block.inTree && t < block.count; t++) {
      block.treePositions[t] = visibility_.positionOf(block.positions[t] - visibility_.treeStart());
    }
  }
  block.repeatLast(planes_.size());
}

void TokenWalk::takeConsecutive(Block& block) {
  while (block.count < kBlockTokens && !segments_.empty()) {
    const Segment& segment = segments_.front();
    uint64_t& position = positions_.first;
    position = std::max<uint64_t>(position, segment.position);
    if (position >= sight_.sinks) position = std::max<uint64_t>(position, sight_.first);
    if (positions_.empty()) return;
    if (position >= endOf(segment)) {
      segments_ = segments_.subspan(1);
      continue;
    }

    uint64_t end =
        std::min({endOf(segment), positions_.end, position + kBlockTokens - block.count});
    for (const uint64_t border : {sight_.sinks, visibility_.treeStart()}) {
      if (position < border) {
        end = std::min(end, border);
      } else if (block.count > 0 && block.positions[0] < border) {
        return;
      }
    }
    // After an odd piece of a page, a new block lets the kernels' steps line up with pages again.
    if (block.count % 16 != 0 && end - position >= 16) return;
    append(block, segment, position, end - position);
    position = end;
  }
}

void TokenWalk::takeSelected(Block& block, uint32_t query) {
  const Sight sight = visibility_.sightOf(query);
  for (; block.count < kBlockTokens && !selection_.empty(); selection_ = selection_.subspan(1)) {
    // Read as unsigned, a negative index is later than every query.
    const auto logical = static_cast<uint32_t>(selection_.front());
    if (!sight.contains(logical)) continue;
    const uint32_t position = visibility_.storedFor(query, logical);
    const std::span<const Segment> rest = segmentsFrom(segments_, position);
    if (rest.empty() || rest.front().position > position) continue;
    append(block, rest.front(), position, 1);
  }
}

void TokenWalk::append(Block& block, const Segment& segment, uint64_t position,
                       uint32_t count) const {
  for (size_t plane = 0; plane < planes_.size(); plane++) {
    const uint64_t stride = planes_[plane].tokenBytes();
    const std::byte* first =
        segment.buffer->data() + segment.offsets[plane] + (position - segment.position) * stride;
    const std::byte** tokens = &block.tokens[plane][block.count];
    for (size_t i = 0; i < count; i++) tokens[i] = first + i * stride;
  }
  uint32_t* positions = &block.positions[block.count];
  for (size_t i = 0; i < count; i++) positions[i] = position + i;
  block.count += count;
  block.pieces[block.pieceCount++] = count;
}

}  // namespace metalkv::cpu
