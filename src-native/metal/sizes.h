#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

namespace metalkv::mtl {

constexpr uint64_t ceilDiv(uint64_t value, uint64_t divisor) {
  return (value + divisor - 1) / divisor;
}

constexpr uint64_t roundUp(uint64_t value, uint64_t unit) { return ceilDiv(value, unit) * unit; }

// The smallest power of two from `low` to `high`, themselves powers of two, that covers `wanted`.
constexpr uint32_t powerOfTwoFor(uint64_t wanted, uint32_t low, uint32_t high) {
  return std::bit_ceil(static_cast<uint32_t>(std::clamp<uint64_t>(wanted, low, high)));
}

}  // namespace metalkv::mtl
