// The arithmetic of SIMD-group functions.
#pragma once

#include <span>

#include "msl/calls.h"

namespace metalsim {

// The lane whose value a shuffle gives to `lane`, in a SIMD group of `width`.
unsigned sourceLane(LaneOp op, unsigned lane, unsigned operand, unsigned width);

// Replaces each lane's value with its result. For every LaneOp that is not a shuffle.
void reduceLanes(LaneOp op, LaneType type, std::span<LaneValue> lanes);

}  // namespace metalsim
