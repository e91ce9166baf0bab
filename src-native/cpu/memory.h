#pragma once

#include <cstdint>
#include <memory>

#include "core/ops.h"

namespace metalkv::cpu {

uint64_t physicalMemoryBytes();

// Pages straight from the system, which cost nothing until they are touched and go back to it with
// the buffer. Throws ERR_OUT_OF_MEMORY.
std::unique_ptr<Buffer> mapBuffer(uint64_t bytes);

}  // namespace metalkv::cpu
