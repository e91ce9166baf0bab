#include "metal/key-table.h"

#include <algorithm>

namespace metalkv::mtl {

std::vector<KeyTable> KeyTable::split(const std::vector<Segment>& segments, const Bindings& tensors,
                                      const Workspace& workspace) {
  std::vector<KeyTable> tables;
  const size_t maxSpans = workspace.maxEntries<gpu::KeySpan>();
  for (const Pass& pass : splitIntoPasses(segments, tensors.freeSlots(), maxSpans)) {
    tables.push_back(KeyTable(pass, tensors));
  }
  return tables;
}

KeyTable::KeyTable(const Pass& pass, const Bindings& tensors) : bindings_(tensors) {
  spans_.reserve(pass.size());
  rows_.reserve(pass.size());
  uint32_t start = 0;
  for (const Segment* segment : pass) {
    if (!rows_.empty() && rows_.back() != segment->row) start = 0;
    const gpu::Address base = bindings_.addressOf(*segment->buffer, 0);
    spans_.push_back({{base + segment->offsets[0], base + segment->offsets[1]},
                      start,
                      segment->count,
                      segment->position,
                      0});
    rows_.push_back(segment->row);
    start += segment->count;
  }
  // The argument must be bound, even if no row has a token.
  if (spans_.empty()) spans_.emplace_back();
}

SpanRange KeyTable::spansOf(uint32_t row) const {
  const auto [first, last] = std::equal_range(rows_.begin(), rows_.end(), row);
  if (first == last) return {};
  return {static_cast<uint32_t>(first - rows_.begin()), static_cast<uint32_t>(last - first)};
}

uint32_t KeyTable::tokensBefore(SpanRange row, uint64_t position) const {
  const gpu::KeySpan* first = spans_.data() + row.first;
  const gpu::KeySpan* after = std::partition_point(
      first, first + row.count, [&](const gpu::KeySpan& span) { return span.position < position; });
  if (after == first) return 0;
  const gpu::KeySpan& span = after[-1];
  return span.start +
         static_cast<uint32_t>(std::min<uint64_t>(span.count, position - span.position));
}

SpanRange KeyTable::narrow(SpanRange row, uint32_t first, uint32_t last) const {
  const auto spanOf = [&](uint32_t token) {
    const gpu::KeySpan* spans = spans_.data() + row.first;
    const gpu::KeySpan* after = std::partition_point(
        spans, spans + row.count, [&](const gpu::KeySpan& span) { return span.start <= token; });
    return static_cast<uint32_t>(after - spans_.data() - 1);
  };
  const uint32_t low = spanOf(first);
  return {low, spanOf(last) - low + 1};
}

}  // namespace metalkv::mtl
