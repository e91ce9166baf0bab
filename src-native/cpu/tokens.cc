#include "cpu/tokens.h"

namespace metalkv::cpu {
namespace {

uint64_t endOf(const Segment& segment) { return uint64_t{segment.position} + segment.count; }

// Drops the segments that end at or before `position`.
std::span<const Segment> segmentsFrom(std::span<const Segment> row, uint64_t position) {
  const auto first = std::partition_point(
      row.begin(), row.end(), [&](const Segment& segment) { return endOf(segment) <= position; });
  return row.subspan(first - row.begin());
}

}  // namespace

Range Block::seenBy(uint64_t query, Visibility visibility) const {
  const auto countBefore = [this](uint64_t position) -> uint64_t {
    if (position <= positions[0]) return 0;
    if (position > positions[count - 1]) return count;
    return std::lower_bound(positions.begin(), positions.begin() + count, position) -
           positions.begin();
  };
  const bool areSinks = positions[0] < visibility.sinks;
  return {areSinks ? 0 : countBefore(visibility.windowStart(query)), countBefore(query + 1)};
}

std::span<const Segment> segmentsOfRow(const std::vector<Segment>& segments, uint32_t row) {
  const auto first = std::partition_point(
      segments.begin(), segments.end(), [&](const Segment& segment) { return segment.row < row; });
  const auto end = std::partition_point(first, segments.end(),
                                        [&](const Segment& segment) { return segment.row == row; });
  return {segments.data() + (first - segments.begin()), static_cast<size_t>(end - first)};
}

TokenWalk::TokenWalk(std::span<const Format> planes, std::span<const Segment> row, Range positions,
                     Visibility visibility, uint64_t firstQuery)
    : planes_(planes),
      segments_(segmentsFrom(row, positions.first)),
      positions_(positions),
      hidden_{visibility.sinks, visibility.windowStart(firstQuery)},
      sinks_(visibility.window == 0 ? 0 : visibility.sinks),
      firstQuery_(firstQuery) {}

void TokenWalk::fill(Block& block) {
  block.count = 0;
  if (selecting_) {
    takeSelected(block);
  } else {
    takeConsecutive(block);
  }
  if (block.count == 0) return;
  for (size_t plane = 0; plane < planes_.size(); plane++) {
    auto& tokens = block.tokens[plane];
    std::fill_n(&tokens[block.count], kScoreTokens, tokens[block.count - 1]);
  }
}

void TokenWalk::takeConsecutive(Block& block) {
  while (block.count < kBlockTokens && !segments_.empty()) {
    const Segment& segment = segments_.front();
    uint64_t& position = positions_.first;
    position = std::max<uint64_t>(position, segment.position);
    if (position >= hidden_.first) position = std::max(position, hidden_.end);
    if (positions_.empty()) return;
    if (position >= endOf(segment)) {
      segments_ = segments_.subspan(1);
      continue;
    }

    uint64_t end =
        std::min({endOf(segment), positions_.end, position + kBlockTokens - block.count});
    if (position < sinks_) {
      end = std::min(end, sinks_);
    } else if (block.count > 0 && block.positions[0] < sinks_) {
      return;
    }
    // After an odd piece of a page, a new block lets the kernels' steps line up with pages again.
    if (block.count % 16 != 0 && end - position >= 16) return;
    append(block, segment, position, end - position);
    position = end;
  }
}

void TokenWalk::takeSelected(Block& block) {
  for (; block.count < kBlockTokens && !selection_.empty(); selection_ = selection_.subspan(1)) {
    if (selection_.front() < 0) continue;
    const auto position = static_cast<uint64_t>(selection_.front());
    if (position > firstQuery_ || (position >= hidden_.first && position < hidden_.end)) continue;
    const std::span<const Segment> rest = segmentsFrom(segments_, position);
    if (rest.empty() || rest.front().position > position) continue;
    append(block, rest.front(), position, 1);
    block.positions[block.count - 1] = firstQuery_;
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
}

}  // namespace metalkv::cpu
