// Checks each access that a shader makes: its bounds, its alignment, and that nothing races with
// it.
#pragma once

#include "gpu/dispatch.h"
#include "gpu/order.h"

namespace metalsim {

// One load or store in a shader's code. compiler/instrument.js writes these.
struct Site {
  const char* file;
  unsigned line;
  unsigned alignment;
  unsigned lastRegion;
};

[[gnu::visibility("hidden")]] extern Order order;

// The work of the running threadgroup. Shaders add to it by this name.
extern "C" Work metalsim_work;

// Makes the dispatch's bindings the only memory in reach, and puts their addresses in `invocation`.
void beginAccesses(const Dispatch& dispatch, const Settings& settings, Invocation& invocation);
void endThreadgroupAccesses();
void endAccesses();

// Checks a whole SIMD group's load or store of a matrix.
void checkMatrixAccess(const MatrixMemory& matrix, Place place, bool isStore);

}  // namespace metalsim
