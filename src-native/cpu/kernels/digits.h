// Attention of a few members over quantized tokens, whose codes are never turned into floats.
//
// Queries and weights are rounded to 16-bit integers and multiplied with the codes as they are,
// which takes half the multiplications that floats do. Scales and biases are applied to the sums.
// Codes count from the middle of their range, so that rounding errors meet the smallest factors.
// Where those errors could still show, a second pass multiplies what the rounding left out.
// This file has what score-codes.h and gather-codes.h share.
#pragma once

#include "cpu/kernels/vector.h"

namespace metalkv::cpu {

// A sum of 128 products of this with a code fits 31 bits.
constexpr float kLargestDigit = 32767;

// The middle of the range of codes.
constexpr float middleOf(DType dtype) { return dtype == DType::Q8 ? 127.5F : 7.5F; }

// Rounds floats to whole steps.
template <class Isa>
struct Rounder {
  Vec<Isa> step;
  Vec<Isa> stepsPerUnit;

  // For floats up to `largest`. The floor keeps the division finite.
  METALKV_INLINE explicit Rounder(Vec<Isa> largest)
      : step(Isa::max(splat<Isa>(0x1p-105F), largest) * (1 / kLargestDigit)),
        stepsPerUnit(1 / step) {}

  // Gives the steps in the low 16 bits of each lane, and takes them off `value`. NaN stays there.
  METALKV_INLINE typename Isa::Bits take(Vec<Isa>& value) const {
    const Vec<Isa> rounded = Isa::mulAdd(value, stepsPerUnit, splat<Isa>(kRounder));
    value = Isa::mulAdd(kRounder - rounded, step, value);
    return reinterpret_cast<typename Isa::Bits>(rounded);
  }
};

// Lane i gets source[i / kRepeats]. A whole vector must be readable.
template <class Isa, size_t kRepeats, size_t... kLane>
METALKV_INLINE Vec<Isa> loadRepeated(const float* source, std::index_sequence<kLane...> lanes) {
  if constexpr (kRepeats == 4) {
    // Moving lanes within their pieces is cheaper than moving them between pieces.
    const auto pieces = reinterpret_cast<Vec<Isa>>(Isa::repeatPiece(source));
    return Vec<Isa>{pieces[kLane / 4 * 4 + kLane / 4]...};
  }
  return rearrange<Isa, kRepeats, 0>(load<Isa>(source), lanes);
}

template <class Isa, size_t kRepeats>
METALKV_INLINE Vec<Isa> loadRepeated(const float* source) {
  return loadRepeated<Isa, kRepeats>(source, std::make_index_sequence<Isa::kLanes>());
}

template <class Isa>
METALKV_INLINE Vec<Isa> toFloats(typename Isa::Ints integers) {
  return __builtin_convertvector(integers, Vec<Isa>);
}

// The scales of one group of a band's head, by token. Its biases are one `kAffineStride` further.
METALKV_INLINE const float* scalesOf(const PlaneView& view, const Band& band, size_t start) {
  return view.affines +
         groupsIn(band.head * view.dim + start, view.groupSize) * 2 * PlaneView::kAffineStride;
}

}  // namespace metalkv::cpu
