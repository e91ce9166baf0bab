#include "gpu/lanes.h"

#include <algorithm>
#include <bit>

namespace metalsim {
namespace {

using Floats = float __attribute__((vector_size(16)));
using Halves = _Float16 __attribute__((vector_size(8)));
using Signed = int __attribute__((vector_size(16)));

template <class Values>
Values arithmetic(LaneOp op, Values a, Values b) {
  switch (op) {
    case LaneOp::Max:
      return __builtin_elementwise_max(a, b);
    case LaneOp::Min:
      return __builtin_elementwise_min(a, b);
    case LaneOp::Product:
      return a * b;
    default:
      return a + b;
  }
}

LaneValue combine(LaneOp op, LaneType type, LaneValue a, LaneValue b) {
  if (op == LaneOp::And) return a & b;
  if (op == LaneOp::Or) return a | b;
  if (op == LaneOp::Xor) return a ^ b;
  if (type == LaneType::Unsigned) return arithmetic(op, a, b);
  if (type == LaneType::Signed) {
    return std::bit_cast<LaneValue>(
        arithmetic(op, std::bit_cast<Signed>(a), std::bit_cast<Signed>(b)));
  }
  Floats result = arithmetic(op, std::bit_cast<Floats>(a), std::bit_cast<Floats>(b));
  if (type == LaneType::Half) {
    result = __builtin_convertvector(__builtin_convertvector(result, Halves), Floats);
  }
  return std::bit_cast<LaneValue>(result);
}

}  // namespace

unsigned sourceLane(LaneOp op, unsigned lane, unsigned operand, unsigned width) {
  switch (op) {
    case LaneOp::ShuffleXor:
      return lane ^ operand;
    case LaneOp::ShuffleUp:
      return lane >= operand ? lane - operand : lane;
    case LaneOp::ShuffleDown:
      return lane + operand < width ? lane + operand : lane;
    default:
      return operand;
  }
}

void reduceLanes(LaneOp op, LaneType type, std::span<LaneValue> lanes) {
  if (op == LaneOp::SumBefore || op == LaneOp::SumThrough) {
    LaneValue before = {};
    for (LaneValue& lane : lanes) {
      const LaneValue through = combine(op, type, before, lane);
      lane = op == LaneOp::SumBefore ? before : through;
      before = through;
    }
    return;
  }
  // A tree, since nothing promises the order of a loop.
  for (size_t step = 1; step < lanes.size(); step *= 2) {
    for (size_t i = 0; i + step < lanes.size(); i += 2 * step) {
      lanes[i] = combine(op, type, lanes[i], lanes[i + step]);
    }
  }
  std::fill(lanes.begin() + 1, lanes.end(), lanes[0]);
}

}  // namespace metalsim
