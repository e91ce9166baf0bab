#pragma once

#include <cstdint>
#include <span>

#include "core/ops.h"

namespace metalkv {

// Takes the tokens of a list of segments in order, in pieces of any size.
class SegmentWalk {
 public:
  SegmentWalk(std::span<const Segment> segments, std::span<const Format> planes)
      : rest_(segments), planes_(planes) {}

  // The most that `take` can give. It is 0 only at the end of the list.
  uint32_t leftInSegment() const { return rest_.empty() ? 0 : rest_.front().count - taken_; }

  Segment take(uint32_t count) {
    Segment piece = rest_.front();
    for (size_t plane = 0; plane < planes_.size(); plane++) {
      piece.offsets[plane] += taken_ * planes_[plane].tokenBytes();
    }
    piece.position += taken_;
    taken_ = (taken_ + count) % piece.count;
    if (taken_ == 0) rest_ = rest_.subspan(1);
    piece.count = count;
    return piece;
  }

 private:
  std::span<const Segment> rest_;
  std::span<const Format> planes_;
  uint32_t taken_ = 0;  // of the first of the rest
};

}  // namespace metalkv
