// The cached tokens that one dispatch of attention or top-k can reach.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "metal/bindings.h"
#include "metal/context.h"

namespace metalkv::mtl {

// Some consecutive segments of one run. Its tokens are numbered from 0, in order of position.
struct SegmentRange {
  uint32_t first = 0;
  uint32_t count = 0;
};

class KeyTable {
 public:
  // As few tables as hold the segments, and at least one. Each also binds what `tensors` does.
  static std::vector<KeyTable> split(const std::vector<Segment>& segments, const Bindings& tensors,
                                     const Workspace& workspace);

  const Bindings& bindings() const { return bindings_; }
  Bytes bytes() const { return asBytes(segments_); }

  SegmentRange segmentsOf(uint32_t run) const;

  // How many of a run's tokens have a position below `position`.
  uint32_t tokensBefore(SegmentRange run, uint64_t position) const;

  // Those of a run's segments that hold its tokens from `first` to `last`, inclusive.
  SegmentRange narrow(SegmentRange run, uint32_t first, uint32_t last) const;

 private:
  KeyTable(const Pass& pass, const Bindings& tensors);

  Bindings bindings_;
  std::vector<gpu::KeySegment> segments_;
  std::vector<uint32_t> runs_;  // of each segment
};

}  // namespace metalkv::mtl
