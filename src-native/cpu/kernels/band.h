// Attention of a few members straight from stored floats, with a head's values across the lanes.
// Each value is widened in a register, used for every member of the band, and never stored.
#pragma once

#include "cpu/kernels/vector.h"

namespace metalkv::cpu {

// Adds the products of `kSteps` vectors of each key, from value `start` on.
template <class Isa, DType kType, size_t kMembers, size_t kTokens, size_t kSteps>
METALKV_INLINE void multiplyKeys(const std::byte* const* keys, const float* queries, size_t start,
                                 Vec<Isa>* dots, Lines& ahead) {
  METALKV_UNROLL
  for (size_t step = 0; step < kSteps; step++) {
    ahead.keepUp(step, kTokens * Isa::kLanes * bytesOf(kType));
    const size_t d = start + step * Isa::kLanes;
    Vec<Isa> key[kTokens];
    METALKV_UNROLL
    for (size_t t = 0; t < kTokens; t++) {
      key[t] = loadFloats<Isa, kType>(keys[t] + d * bytesOf(kType));
    }
    METALKV_UNROLL
    for (size_t r = 0; r < kMembers; r++) {
      const Vec<Isa> query = Isa::inRegister(load<Isa>(queries + d * kMembers + r * Isa::kLanes));
      METALKV_UNROLL
      for (size_t t = 0; t < kTokens; t++) {
        Vec<Isa>& dot = dots[t * slotsOf(kMembers) + r];
        dot = Isa::mulAdd(key[t], query, dot);
      }
    }
  }
}

template <class Isa, DType kType, size_t kMembers>
void scoreFloats(const PlaneView& view, std::span<Band> bands) {
  // One register for each token and member, and a quarter of them left for the operands.
  constexpr size_t kSlots = slotsOf(kMembers);
  constexpr size_t kTokens = std::min<size_t>(4, Isa::kRegisters * 3 / 4 / kSlots);
  constexpr size_t kSteps = 8;
  const size_t dim = view.dim;
  const size_t share = divideUp(view.aheadBytes, bands.size() * divideUp(view.count, kTokens));
  for (Band& band : bands) {
    const float* queries = band.queries[view.plane];
    const size_t offset = view.offset + band.head * dim * bytesOf(kType);
    float* scores = &band.scores[view.plane][view.first * kSlots];
    for (size_t first = 0; first < view.count; first += kTokens) {
      Lines ahead = view.ahead->take(share);
      const std::byte* keys[kTokens];
      METALKV_UNROLL
      for (size_t t = 0; t < kTokens; t++) keys[t] = view.tokens[first + t] + offset;

      Vec<Isa> dots[kTokens * kSlots] = {};
      size_t d = 0;
      for (; d + kSteps * Isa::kLanes <= dim; d += kSteps * Isa::kLanes) {
        multiplyKeys<Isa, kType, kMembers, kTokens, kSteps>(keys, queries, d, dots, ahead);
      }
      for (; d < dim; d += Isa::kLanes) {
        multiplyKeys<Isa, kType, kMembers, kTokens, 1>(keys, queries, d, dots, ahead);
      }
      ahead.prefetchRest();
      Isa::storeSums(scores + first * kSlots, dots);
    }
  }
}

// Adds `kWidth` vectors of each of `kTokens` tokens, weighted, to a strip of the sums.
template <class Isa, DType kType, size_t kMembers, size_t kWidth, size_t kTokens>
METALKV_INLINE void addValues(const std::byte* const* tokens, size_t offset, const float* weights,
                              Vec<Isa>* strip, Lines& ahead) {
  constexpr size_t kBytes = Isa::kLanes * bytesOf(kType);
  METALKV_UNROLL
  for (size_t t = 0; t < kTokens; t++) {
    ahead.keepUp(t, kWidth * kBytes);
    METALKV_UNROLL
    for (size_t w = 0; w < kWidth; w++) {
      const Vec<Isa> value = loadFloats<Isa, kType>(tokens[t] + offset + w * kBytes);
      METALKV_UNROLL
      for (size_t r = 0; r < kMembers; r++) {
        Vec<Isa>& sum = strip[w * kMembers + r];
        sum = Isa::mulAdd(value, splat<Isa>(weights[t * slotsOf(kMembers) + r]), sum);
      }
    }
  }
}

// Covers each head from value `start` with the widest strips that fit. A strip is `kWidth` vectors
// of each member's sums, which stay in registers while the tokens pass.
template <class Isa, DType kType, size_t kMembers, size_t kWidth>
METALKV_INLINE void gatherStrips(const PlaneView& view, size_t start, std::span<Band> bands,
                                 size_t sharePerVector) {
  constexpr size_t kSlots = slotsOf(kMembers);
  constexpr size_t kValues = kWidth * Isa::kLanes;
  constexpr size_t kTokens = 4;
  const size_t end = view.dim / kValues * kValues;
  const std::byte* const* tokens = view.tokens;
  const size_t count = view.count;
  for (Band& band : bands) {
    const float* weights = &band.scores[0][view.first * kSlots];
    for (size_t d = start; d < end; d += kValues) {
      Lines ahead = view.ahead->take(sharePerVector * kWidth);
      const size_t offset = view.offset + (band.head * view.dim + d) * bytesOf(kType);
      float* sums = band.sums + d * kMembers;
      // From zero, since one weak token may be too little to change the sums so far.
      Vec<Isa> strip[kWidth * kMembers] = {};
      size_t t = 0;
      for (; t + kTokens <= count; t += kTokens) {
        addValues<Isa, kType, kMembers, kWidth, kTokens>(tokens + t, offset, weights + t * kSlots,
                                                         strip, ahead);
      }
      for (; t < count; t++) {
        addValues<Isa, kType, kMembers, kWidth, 1>(tokens + t, offset, weights + t * kSlots, strip,
                                                   ahead);
      }
      METALKV_UNROLL
      for (size_t i = 0; i < kWidth * kMembers; i++) {
        vectorAt<Isa>(sums + i * Isa::kLanes) += strip[i];
      }
      ahead.prefetchRest();
    }
  }
  if constexpr (kWidth > 1) {
    if (end < view.dim) {
      gatherStrips<Isa, kType, kMembers, kWidth / 2>(view, end, bands, sharePerVector);
    }
  }
}

template <class Isa, DType kType, size_t kMembers>
void gatherFloats(const PlaneView& view, std::span<Band> bands) {
  constexpr size_t kWidth = std::min<size_t>(8, Isa::kRegisters / 2 / slotsOf(kMembers));
  gatherStrips<Isa, kType, kMembers, kWidth>(
      view, 0, bands, divideUp(view.aheadBytes * Isa::kLanes, bands.size() * view.dim));
}

// Moves each member's base up to its highest score.
template <class Isa, size_t kMembers>
void raiseBase(Band& band, Vec<Isa> peaks, size_t dim) {
  Vec<Isa>& base = vectorAt<Isa>(band.base.data());
  const Vec<Isa> raised = fold<Isa, Fold::Max, slotsOf(kMembers)>(peaks > base ? peaks : base);
  const Vec<Isa> decay = powerOfTwo<Isa>(base - raised);
  base = raised;
  vectorAt<Isa>(band.total.data()) *= decay;
  for (size_t member = 0; member < kMembers; member++) {
    for (size_t d = 0; d < dim; d += Isa::kLanes) {
      vectorAt<Isa>(band.sums + d * kMembers + member * Isa::kLanes) *= decay[member];
    }
  }
}

template <class Isa, size_t kMembers>
void weighBands(std::span<Band> bands, size_t tokens, size_t dim) {
  // Scores may pass the base by this much, which makes raising it rare and costs no precision.
  constexpr float kHeadroom = 6;
  const size_t count = tokens * slotsOf(kMembers);
  for (Band& band : bands) {
    float* scores = band.scores[0].data();
    store<Isa>(scores + count, splat<Isa>(-kInfinity));
    Vec<Isa> peaks = splat<Isa>(-kInfinity);
    for (size_t i = 0; i < count; i += Isa::kLanes) peaks = Isa::max(load<Isa>(scores + i), peaks);
    if (anyAbove<Isa>(peaks - load<Isa>(band.base.data()), kHeadroom)) {
      raiseBase<Isa, kMembers>(band, peaks, dim);
    }

    const Vec<Isa> base = load<Isa>(band.base.data());
    vectorAt<Isa>(band.peaks.data()) = powerOfTwo<Isa>(peaks - base);
    Vec<Isa> total = {};
    for (size_t i = 0; i < count; i += Isa::kLanes) {
      const Vec<Isa> weights = powerOfTwo<Isa>(load<Isa>(scores + i) - base);
      store<Isa>(scores + i, weights);
      total += weights;
    }
    vectorAt<Isa>(band.total.data()) += total;
    std::fill(scores + count, scores + roundUp(tokens, kSpareTokens) * slotsOf(kMembers), 0.0F);
  }
}

}  // namespace metalkv::cpu
