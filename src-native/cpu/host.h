// Work on the calling thread, for memory that no queued work touches. Both backends' buffers are
// host memory, so the binding uses these to move the caller's arrays without staging them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/ops.h"

namespace metalkv::cpu {

// Converts `count` floats, or copies `count` elements if the types are equal. No alignment needed.
// The source and the target do not overlap.
void convert(const std::byte* source, DType from, std::byte* target, DType to, uint64_t count);

void write(const WriteOp& op);

// For a small operation, against which another backend checks its kernels.
void attend(const AttendOp& op);

}  // namespace metalkv::cpu
