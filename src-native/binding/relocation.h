// Makes a RelocateOp of the two lists of segments that a packet gives.
#pragma once

#include <span>

#include "core/ops.h"

namespace metalkv {

// Fills `op.from` and `op.to` with the same tokens, cut wherever either list is.
void pairSegments(std::span<const Segment> from, std::span<const Segment> to, RelocateOp& op);

// Finds `RelocateOp::distance`, and refuses any overlap that the operation does not allow.
uint32_t checkedDistance(const RelocateOp& op);

}  // namespace metalkv
