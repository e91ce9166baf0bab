// Attention of a few members straight from the stored bytes, with a head's values across the lanes.
// Each value is decoded in a register, used for every member of the band, and never stored.
#pragma once

#include "cpu/kernels/vector.h"

namespace metalkv::cpu {

// Memory delivers most when it is asked for line after line without a pause. So the kernels' inner
// loops each prefetch a little of one stream, at the pace that keeps it a fixed distance ahead.
template <class Isa, DType kType, size_t kVectorsPerStep>
class Prefetcher {
 public:
  METALKV_INLINE Prefetcher(const PlaneView& view, size_t bands, size_t valuesDone)
      : at_(view.ahead + view.aheadBytesPerToken * view.count * valuesDone / view.dim),
        pace_(divideUp(view.aheadBytesPerToken * kVectorsPerStep * Isa::kLanes, bands * view.dim)) {
  }

  METALKV_INLINE void step() {
    METALKV_UNROLL
    for (size_t line = 0; line < kMostBytes; line += 64) prefetch(at_ + line);
    at_ += pace_;
  }

 private:
  // Quantized tokens have scales and biases besides their codes.
  static constexpr size_t kMostBytes =
      kVectorsPerStep * Decoder<Isa, kType>::kBytes + (isQuantized(kType) ? 1 : 0);

  uintptr_t at_;
  size_t pace_;
};

// The scores of `kTokens` tokens from `first`, with one register for each token and member.
template <class Isa, DType kType, size_t kMembers, size_t kTokens>
METALKV_INLINE void scoreTokens(const PlaneView& keys, size_t first, Band& band,
                                Prefetcher<Isa, kType, kTokens>& prefetcher) {
  constexpr size_t kSlots = slotsOf(kMembers);
  const size_t groupSize = isQuantized(kType) ? keys.groupSize : keys.dim;
  const size_t groups = isQuantized(kType) ? groupsIn(keys.dim, groupSize) : 1;
  const float* query = band.queries[keys.plane];
  size_t at = keys.offset + band.head * keys.dim * bitsOf(kType) / 8;

  Vec<Isa> dots[kTokens * kSlots] = {};
  size_t group = band.head * groups;
  do {
    Decoder<Isa, kType> decode[kTokens];
    METALKV_UNROLL
    for (size_t t = 0; t < kTokens; t++) {
      decode[t].enter(keys.affines, (first + t) * keys.affineStride + group);
    }

    const float* const groupEnd = query + groupSize * kMembers;
    do {
      prefetcher.step();
      Vec<Isa> members[kMembers];
      METALKV_UNROLL
      for (size_t r = 0; r < kMembers; r++) {
        members[r] = Isa::inRegister(load<Isa>(query + r * Isa::kLanes));
      }
      METALKV_UNROLL
      for (size_t t = 0; t < kTokens; t++) {
        const Vec<Isa> key = decode[t](keys.tokens[first + t] + at);
        METALKV_UNROLL
        for (size_t r = 0; r < kMembers; r++) {
          Vec<Isa>& dot = dots[t * kSlots + r];
          dot = Isa::mulAdd(key, members[r], dot);
        }
      }
      query += kMembers * Isa::kLanes;
      at += Decoder<Isa, kType>::kBytes;
    } while (query < groupEnd);
  } while (++group < (band.head + 1) * groups);
  Isa::storeSums(&band.scores[keys.plane][(keys.first + first) * kSlots], dots);
}

template <class Isa, DType kType, size_t kMembers>
void scoreBands(const PlaneView& view, std::span<Band> bands) {
  constexpr size_t kTokens =
      std::min<size_t>(kScoreTokens, Isa::kRegisters / 2 / slotsOf(kMembers));
  const PlaneView keys = view;  // a copy, which no store can alias
  Prefetcher<Isa, kType, kTokens> prefetcher(keys, bands.size(), 0);
  for (Band& band : bands) {
    for (size_t first = 0; first < keys.count; first += kTokens) {
      scoreTokens<Isa, kType, kMembers>(keys, first, band, prefetcher);
    }
  }
}

// Adds to `kWidth` vectors of each member's sums, from value `start` on. They lie in one group.
template <class Isa, DType kType, size_t kMembers, size_t kWidth>
METALKV_INLINE void gatherStrip(const PlaneView& values, size_t start, Band& band,
                                Prefetcher<Isa, kType, kWidth>& prefetcher) {
  const size_t index = band.head * values.dim + start;
  const size_t offset = values.offset + index * bitsOf(kType) / 8;
  const size_t group = isQuantized(kType) ? groupsIn(index, values.groupSize) : 0;
  const float* weights = &band.scores[0][values.first * slotsOf(kMembers)];
  float* sums = band.sums + start * kMembers;

  Vec<Isa> strip[kWidth * kMembers];
  METALKV_UNROLL
  for (size_t i = 0; i < kWidth * kMembers; i++) strip[i] = vectorAt<Isa>(sums + i * Isa::kLanes);

  size_t t = 0;
  do {
    prefetcher.step();
    const std::byte* source = values.tokens[t] + offset;
    Decoder<Isa, kType> decode;
    decode.enter(values.affines, t * values.affineStride + group);
    METALKV_UNROLL
    for (size_t w = 0; w < kWidth; w++) {
      const Vec<Isa> value = decode(source + w * decode.kBytes);
      METALKV_UNROLL
      for (size_t r = 0; r < kMembers; r++) {
        Vec<Isa>& sum = strip[w * kMembers + r];
        sum = Isa::mulAdd(value, splat<Isa>(weights[t * slotsOf(kMembers) + r]), sum);
      }
    }
  } while (++t < values.count);

  METALKV_UNROLL
  for (size_t i = 0; i < kWidth * kMembers; i++) vectorAt<Isa>(sums + i * Isa::kLanes) = strip[i];
}

// Covers each head from value `start` with the widest strips that fit.
template <class Isa, DType kType, size_t kMembers, size_t kWidth>
METALKV_INLINE void gatherStrips(const PlaneView& values, size_t start, std::span<Band> bands) {
  constexpr size_t kValues = kWidth * Isa::kLanes;
  const bool fitsGroup = !isQuantized(kType) || kValues <= values.groupSize;
  const size_t end = fitsGroup ? values.dim / kValues * kValues : 0;
  if (start < end) {
    Prefetcher<Isa, kType, kWidth> prefetcher(values, bands.size(), start);
    for (Band& band : bands) {
      for (size_t at = start; at < end; at += kValues) {
        gatherStrip<Isa, kType, kMembers>(values, at, band, prefetcher);
      }
    }
  }
  if constexpr (kValues > (isQuantized(kType) ? 32 : Isa::kLanes)) {
    gatherStrips<Isa, kType, kMembers, kWidth / 2>(values, end, bands);
  }
}

template <class Isa, DType kType, size_t kMembers>
void gatherBands(const PlaneView& view, std::span<Band> bands) {
  constexpr size_t kWidth = std::min<size_t>(8, Isa::kRegisters / 2 / slotsOf(kMembers));
  const PlaneView values = view;  // a copy, which no store can alias
  gatherStrips<Isa, kType, kMembers, kWidth>(values, 0, bands);
}

// Moves each member's base up to its highest score.
template <class Isa>
void raiseBase(Band& band, size_t members, Vec<Isa> peaks, size_t dim) {
  const size_t slots = slotsOf(members);
  const Vec<Isa> base = load<Isa>(band.base.data());
  for (size_t slot = 0; slot < slots; slot++) {
    float peak = base[slot];
    for (size_t lane = slot; lane < Isa::kLanes; lane += slots) {
      peak = peaks[lane] > peak ? peaks[lane] : peak;
    }
    for (size_t lane = slot; lane < Isa::kLanes; lane += slots) band.base[lane] = peak;
  }
  const Vec<Isa> decay = powerOfTwo<Isa>(base - load<Isa>(band.base.data()));
  vectorAt<Isa>(band.total.data()) *= decay;
  for (size_t member = 0; member < members; member++) {
    for (size_t d = 0; d < dim; d += Isa::kLanes) {
      vectorAt<Isa>(band.sums + d * members + member * Isa::kLanes) *= decay[member];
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
    if (Isa::largest(peaks - load<Isa>(band.base.data())) > kHeadroom) {
      raiseBase<Isa>(band, kMembers, peaks, dim);
    }

    const Vec<Isa> base = load<Isa>(band.base.data());
    Vec<Isa> total = {};
    for (size_t i = 0; i < count; i += Isa::kLanes) {
      const Vec<Isa> weights = powerOfTwo<Isa>(load<Isa>(scores + i) - base);
      store<Isa>(scores + i, weights);
      total += weights;
    }
    vectorAt<Isa>(band.total.data()) += total;
  }
}

}  // namespace metalkv::cpu
