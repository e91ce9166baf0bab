// The weighted sums of a band over quantized values, from integer products (digits.h).
#pragma once

#include "cpu/kernels/digits.h"

namespace metalkv::cpu {

// One digit of a band's weights times the scales of one group. Token t is paired with token
// t + `pairs`, so that one instruction multiplies both.
struct alignas(64) PairedWeights {
  std::array<int32_t, size_t{kBlockTokens} / 2 * kMaxBandMembers> digits;  // [pair][slot]
  std::array<float, kMaxLanes> step;                                       // by slot
  std::array<float, kMaxLanes> offset;  // by slot: what each sum gains besides its products
  size_t pairs;
};

// Pairs are multiplied this many at a time. Weights of 0 make up the number.
constexpr size_t kPairStep = 4;

// Adds `kWidth` vectors of two tokens' codes, weighted, to a strip of sums.
template <class Isa, DType kType, size_t kMembers, size_t kWidth>
METALKV_INLINE void addPair(const std::byte* a, const std::byte* b, const int32_t* weights,
                            typename Isa::Ints* strip) {
  METALKV_UNROLL
  for (size_t w = 0; w < kWidth; w += 2) {
    const size_t at = w * Isa::kLanes * bitsOf(kType) / 8;
    typename Isa::Words codes[2];
    if constexpr (kType == DType::Q8) {
      Isa::pairQ8(a + at, b + at, codes);
    } else {
      Isa::pairQ4(a + at, b + at, codes);
    }
    METALKV_UNROLL
    for (size_t i = 0; i < 2 * kMembers; i++) {
      auto& sum = strip[(w + i % 2) * kMembers + i / 2];
      sum = Isa::addWeighted(sum, codes[i % 2], weights[i / 2]);
    }
  }
}

// Adds the products of one group, from value `start` on, to a band's sums. Inlined, it would
// compete with its caller for registers.
template <class Isa, DType kType, size_t kMembers>
__attribute__((noinline)) void gatherGroup(const PlaneView& view, Band& band, size_t start,
                                           const PairedWeights& weights, size_t aheadBytes) {
  constexpr size_t kSlots = slotsOf(kMembers);
  constexpr size_t kWidth = std::min(32 / Isa::kLanes, Isa::kRegisters / 2 / kSlots);
  constexpr size_t kValues = kWidth * Isa::kLanes;
  const size_t share = groupsIn(aheadBytes * kValues, view.groupSize) + 1;
  const std::byte* const* tokens = view.tokens;
  const size_t pairs = weights.pairs;

  for (size_t d = start; d < start + view.groupSize; d += kValues) {
    Lines ahead = view.ahead->take(share);
    const size_t offset = view.offset + (band.head * view.dim + d) * bitsOf(kType) / 8;
    typename Isa::Ints strip[kWidth * kMembers] = {};
    size_t first = 0;
    do {
      METALKV_UNROLL
      for (size_t i = 0; i < kPairStep; i++) {
        const size_t t = first + i;
        ahead.keepUp(i, 2 * kValues * bitsOf(kType) / 8);
        addPair<Isa, kType, kMembers, kWidth>(tokens[t] + offset, tokens[t + pairs] + offset,
                                              &weights.digits[t * kSlots], strip);
      }
      first += kPairStep;
    } while (first < pairs);

    METALKV_UNROLL
    for (size_t i = 0; i < kWidth / 2 * kMembers; i++) {
      auto* two = &strip[i / kMembers * 2 * kMembers + i % kMembers];
      if constexpr (kType == DType::Q8) Isa::sortQ8(two[0], two[kMembers]);
    }
    // `Isa::pairQ4` leaves every other code in the high nibble.
    Vec<Isa> worth = splat<Isa>(1);
    METALKV_UNROLL
    for (size_t lane = 1; lane < Isa::kLanes; lane += 2) {
      worth[lane] = kType == DType::Q4 ? 0.0625F : 1;
    }
    float* sums = band.sums + d * kMembers;
    METALKV_UNROLL
    for (size_t i = 0; i < kWidth * kMembers; i++) {
      const size_t r = i % kMembers;
      vectorAt<Isa>(sums + i * Isa::kLanes) += Isa::mulAdd(
          toFloats<Isa>(strip[i]), worth * weights.step[r], splat<Isa>(weights.offset[r]));
    }
    ahead.prefetchRest();
  }
}

// Rounds a band's weights for one group, and gathers that once for each digit.
template <class Isa, DType kType, size_t kMembers>
void gatherDigits(const PlaneView& view, Band& band, size_t start, size_t digits,
                  size_t aheadBytes) {
  constexpr size_t kSlots = slotsOf(kMembers);
  constexpr size_t kVectorTokens = Isa::kLanes / kSlots;
  const float* weights = &band.scores[0][view.first * kSlots];
  const float* scales = scalesOf(view, band, start);
  const size_t pairs = roundUp(divideUp(view.count, 2), std::max(kPairStep, kVectorTokens));
  const std::byte* const* tokens = view.tokens;
  const size_t at = view.offset + (band.head * view.dim + start) * bitsOf(kType) / 8;

  // Each of these has an element for either token of a pair, so that their additions overlap.
  alignas(64) float scaled[2][kBlockTokens / 2 * kSlots];
  Vec<Isa> biased[2] = {};
  Vec<Isa> largest = {};
  for (size_t pair = 0; pair < pairs; pair += kVectorTokens) {
    METALKV_UNROLL
    for (size_t side = 0; side < 2; side++) {
      const size_t t = pair + side * pairs;
      // The codes are in the second-level cache by now, and wanted in the first.
      for (size_t i = 0; i < kVectorTokens; i++) __builtin_prefetch(tokens[t + i] + at);
      const Vec<Isa> weight = load<Isa>(weights + t * kSlots);
      const Vec<Isa> product = weight * loadRepeated<Isa, kSlots>(scales + t);
      vectorAt<Isa>(&scaled[side][pair * kSlots]) = product;
      largest = Isa::max(largest, magnitudeOf<Isa>(product));
      biased[side] = Isa::mulAdd(
          weight, loadRepeated<Isa, kSlots>(scales + PlaneView::kAffineStride + t), biased[side]);
    }
  }
  largest = fold<Isa, Fold::Max, kSlots>(largest);
  Vec<Isa> offset = biased[0] + biased[1];

  PairedWeights paired;
  paired.pairs = pairs;
  for (size_t digit = 0; digit < digits; digit++) {
    const Rounder<Isa> rounder(largest);
    Vec<Isa> rests = {};
    for (size_t i = 0; i < pairs * kSlots; i += Isa::kLanes) {
      Vec<Isa>& low = vectorAt<Isa>(&scaled[0][i]);
      Vec<Isa>& high = vectorAt<Isa>(&scaled[1][i]);
      const auto both = (rounder.take(low) & 0xffff) | rounder.take(high) << 16;
      store<Isa>(&paired.digits[i], reinterpret_cast<Vec<Isa>>(both));
      rests += low + high;
    }
    store<Isa>(paired.step.data(), rounder.step);
    store<Isa>(paired.offset.data(),
               fold<Isa, Fold::Sum, kSlots>(offset + rests * middleOf(kType)));
    gatherGroup<Isa, kType, kMembers>(view, band, start, paired, aheadBytes / digits);
    offset = rests * -middleOf(kType);
    largest = rounder.step;
  }
}

template <class Isa, DType kType, size_t kMembers>
void gatherCodes(const PlaneView& view, std::span<Band> bands) {
  // Every weight's error follows the largest weight. While that is less than this share of the
  // total, a slice moves a result by about 1e-5 of the values' size at most.
  constexpr float kLargestShare = 0.125F;
  constexpr size_t kSlots = slotsOf(kMembers);
  const size_t aheadBytes = divideUp(view.aheadBytes * view.groupSize, bands.size() * view.dim);
  for (Band& band : bands) {
    const Vec<Isa> peaks = load<Isa>(band.peaks.data());
    const Vec<Isa> total = fold<Isa, Fold::Sum, kSlots>(load<Isa>(band.total.data()));
    const size_t digits =
        band.seesFew || anyAbove<Isa>(peaks - total * kLargestShare, 0) ? kDigits : 1;
    for (size_t start = 0; start < view.dim; start += view.groupSize) {
      gatherDigits<Isa, kType, kMembers>(view, band, start, digits, aheadBytes);
    }
  }
}

}  // namespace metalkv::cpu
