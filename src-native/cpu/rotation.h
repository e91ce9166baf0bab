// The Hadamard rotation of core/format.h, which is its own inverse.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/kernels.h"

namespace metalkv::cpu {

// Rotates `count` values in place, in whole blocks of a `Format::rotationBlock()`. Every table of
// kernels gives the same bits. Nothing is cleaned, so a NaN spreads over its block.
inline void rotate(float* values, size_t count, uint32_t block) {
  fastestKernels().rotation.rotate(values, count, block);
}

}  // namespace metalkv::cpu
