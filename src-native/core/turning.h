// What both backends work out on the host before they turn a plane.
#pragma once

#include <cmath>
#include <cstdint>
#include <vector>

#include "core/ops.h"

namespace metalkv {

struct Angle {
  float cosine;
  float sine;
};

// One for each pair. None holds a subnormal, which a GPU would flush.
inline std::vector<Angle> anglesOf(const Turning& turning) {
  const auto narrow = [](double value) {
    return std::abs(value) < 0x1p-100 ? 0.0F : static_cast<float>(value);
  };
  std::vector<Angle> angles;
  angles.reserve(turning.rope.pairs());
  for (const double frequency : turning.rope.frequencies) {
    const double radians = turning.by * frequency;
    angles.push_back({narrow(std::cos(radians)), narrow(std::sin(radians))});
  }
  return angles;
}

// Some consecutive values of each head.
struct HeadPart {
  uint32_t first;
  uint32_t count;
};

// The pairs, and at either end less than one block of a rotation.
constexpr uint32_t kMaxTurnedValues = 2 * kMaxTurnedPairs + 2 * kMaxRotationBlock;

// What turning has to quantize again: the groups, or the rotated blocks, that hold any pair.
inline HeadPart turnedPartOf(const Format& quantized, const Rope& rope) {
  const uint32_t unit = quantized.rotated ? quantized.rotationBlock() : quantized.groupSize;
  const uint32_t first = rope.offset / unit * unit;
  return {first, (rope.offset + 2 * rope.pairs() - first + unit - 1) / unit * unit};
}

}  // namespace metalkv
