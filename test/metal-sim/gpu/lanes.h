// The arithmetic of SIMD-group functions.
#pragma once

#include <span>

#include "msl/calls.h"

namespace metalsim {

// Replaces each lane's value with its result. For every LaneOp but Read.
void reduceLanes(LaneOp op, LaneType type, std::span<LaneValue> lanes);

}  // namespace metalsim
