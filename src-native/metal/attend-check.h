#pragma once

#include "metal/attend-kernels.h"

namespace metalkv::mtl {

// Attends a few made-up tokens with `kernel`, and throws ERR_DEVICE unless the result is the CPU
// backend's. It has a queue and buffers of its own, so it waits for no other work, on any thread.
void checkAttention(Pipelines& pipelines, AttendGeometry geometry, const AttendKernel& kernel);

}  // namespace metalkv::mtl
