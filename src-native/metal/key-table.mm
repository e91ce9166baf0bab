#include "metal/key-table.h"

#include <algorithm>

namespace metalkv::mtl {

std::vector<KeyTable> KeyTable::split(const std::vector<Segment>& segments, const Bindings& tensors,
                                      const Workspace& workspace) {
  std::vector<KeyTable> tables;
  const size_t maxSegments = workspace.maxEntries<gpu::KeySegment>();
  for (const Pass& pass : splitIntoPasses(segments, tensors.freeSlots(), maxSegments)) {
    tables.push_back(KeyTable(pass, tensors));
  }
  return tables;
}

KeyTable::KeyTable(const Pass& pass, const Bindings& tensors) : bindings_(tensors) {
  segments_.reserve(pass.size());
  runs_.reserve(pass.size());
  uint32_t start = 0;
  for (const Segment* segment : pass) {
    if (!runs_.empty() && runs_.back() != segment->row) start = 0;
    const gpu::Address base = bindings_.addressOf(*segment->buffer, 0);
    segments_.push_back({{base + segment->offsets[0], base + segment->offsets[1]},
                         start,
                         segment->count,
                         segment->position,
                         0});
    runs_.push_back(segment->row);
    start += segment->count;
  }
  // The argument must be bound, even if no run has a token.
  if (segments_.empty()) segments_.emplace_back();
}

SegmentRange KeyTable::segmentsOf(uint32_t run) const {
  const auto [first, last] = std::equal_range(runs_.begin(), runs_.end(), run);
  if (first == last) return {};
  return {static_cast<uint32_t>(first - runs_.begin()), static_cast<uint32_t>(last - first)};
}

uint32_t KeyTable::tokensBefore(SegmentRange run, uint64_t position) const {
  const gpu::KeySegment* first = segments_.data() + run.first;
  const gpu::KeySegment* after = std::partition_point(
      first, first + run.count,
      [&](const gpu::KeySegment& segment) { return segment.position < position; });
  if (after == first) return 0;
  const gpu::KeySegment& segment = after[-1];
  return segment.start +
         static_cast<uint32_t>(std::min<uint64_t>(segment.count, position - segment.position));
}

SegmentRange KeyTable::narrow(SegmentRange run, uint32_t first, uint32_t last) const {
  const auto segmentOf = [&](uint32_t token) {
    const gpu::KeySegment* segments = segments_.data() + run.first;
    const gpu::KeySegment* after = std::partition_point(
        segments, segments + run.count,
        [&](const gpu::KeySegment& segment) { return segment.start <= token; });
    return static_cast<uint32_t>(after - segments_.data() - 1);
  };
  const uint32_t low = segmentOf(first);
  return {low, segmentOf(last) - low + 1};
}

}  // namespace metalkv::mtl
