#include "binding/relocation.h"

#include <algorithm>
#include <vector>

#include "binding/packet.h"
#include "core/segment-walk.h"

namespace metalkv {
namespace {

uint64_t tokensIn(std::span<const Segment> segments) {
  uint64_t tokens = 0;
  for (const Segment& segment : segments) tokens += segment.count;
  return tokens;
}

// The tokens of one segment in one plane. Addresses, unlike offsets, also show an overlap between
// two buffers that wrap the same memory.
struct Stretch {
  uintptr_t start;
  uintptr_t end;
  uint32_t plane;
  uint32_t firstToken;  // counted through the operation
};

std::vector<Stretch> stretchesOf(const std::vector<Segment>& segments,
                                 const std::vector<Format>& planes) {
  std::vector<Stretch> stretches;
  stretches.reserve(segments.size() * planes.size());
  uint32_t token = 0;
  for (const Segment& segment : segments) {
    for (uint32_t plane = 0; plane < planes.size(); plane++) {
      const auto start =
          reinterpret_cast<uintptr_t>(segment.buffer->data() + segment.offsets[plane]);
      stretches.push_back(
          {start, start + segment.count * planes[plane].tokenBytes(), plane, token});
    }
    token += segment.count;
  }
  return stretches;
}

// How many tokens after it was read each token that the two share is overwritten.
uint32_t delayBetween(const Stretch& source, const Stretch& target, const Format& format) {
  const auto tokenBytes = static_cast<int64_t>(format.tokenBytes());
  const auto apart = static_cast<int64_t>(source.start - target.start);
  const int64_t delay = apart / tokenBytes + target.firstToken - source.firstToken;
  expect(source.plane == target.plane && apart % tokenBytes == 0 && delay >= 0,
         "targets that overwrite only the same or an earlier token of their own plane");
  return static_cast<uint32_t>(delay);
}

}  // namespace

void pairSegments(std::span<const Segment> from, std::span<const Segment> to, RelocateOp& op) {
  expect(!from.empty() && tokensIn(from) == tokensIn(to), "a target for each of some tokens");
  op.from.reserve(from.size() + to.size());
  op.to.reserve(from.size() + to.size());
  SegmentWalk sources(from, op.planes);
  SegmentWalk targets(to, op.planes);
  while (sources.leftInSegment() > 0) {
    const uint32_t count = std::min(sources.leftInSegment(), targets.leftInSegment());
    op.from.push_back(sources.take(count));
    op.to.push_back(targets.take(count));
  }
}

uint32_t checkedDistance(const RelocateOp& op) {
  std::vector<Stretch> targets = stretchesOf(op.to, op.planes);
  std::sort(targets.begin(), targets.end(),
            [](const Stretch& a, const Stretch& b) { return a.start < b.start; });
  for (size_t i = 1; i < targets.size(); i++) {
    expect(targets[i - 1].end <= targets[i].start, "targets that do not overlap each other");
  }

  uint32_t distance = kMaxPosition;
  for (const Stretch& source : stretchesOf(op.from, op.planes)) {
    auto target = std::partition_point(targets.begin(), targets.end(),
                                       [&](const Stretch& any) { return any.end <= source.start; });
    for (; target != targets.end() && target->start < source.end; ++target) {
      const uint32_t delay = delayBetween(source, *target, op.planes[source.plane]);
      if (delay > 0) distance = std::min(distance, delay);
    }
  }
  return distance;
}

}  // namespace metalkv
