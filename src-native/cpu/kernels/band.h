// Attention of a few rows straight from the stored bytes, with a head's values across the lanes.
// Each value is decoded in a register, used for every row of the band, and never stored.
#pragma once

#include "cpu/kernels/vector.h"

namespace metalkv::cpu {

// Prefetches into the second-level cache at the pace at which a loop reads `kBytes` at a time.
template <size_t kBytes>
METALKV_INLINE void prefetchStep(const std::byte*& ahead) {
  METALKV_UNROLL
  for (size_t line = 0; line < kBytes; line += 64) __builtin_prefetch(ahead + line, 0, 2);
  ahead += kBytes;
}

template <class Isa, DType kType, size_t kRows>
void scoreBand(const HeadView& view, const float* queries, float* scores) {
  constexpr size_t kTokens = std::min<size_t>(4, Isa::kRegisters / 2 / kRows);
  constexpr size_t kBytes = Decoder<Isa, kType>::kBytes;
  const HeadView keys = view;
  const size_t groupBytes =
      size_t{isQuantized(kType) ? keys.groupSize : keys.dim} * bitsOf(kType) / 8;
  const size_t end = keys.offset + size_t{keys.dim} * bitsOf(kType) / 8;
  const std::byte* ahead = keys.ahead;

  for (size_t first = 0; first < keys.count; first += kTokens) {
    Vec<Isa> dots[kTokens * kRows] = {};
    const float* query = queries;
    for (size_t at = keys.offset, group = 0; at < end; group++) {
      Decoder<Isa, kType> decode[kTokens];
      METALKV_UNROLL
      for (size_t t = 0; t < kTokens; t++)
        decode[t].enter(keys.affines, (first + t) * keys.affineStride + group);

      const size_t groupEnd = at + groupBytes;
      do {
        prefetchStep<kTokens * kBytes>(ahead);
        METALKV_UNROLL
        for (size_t t = 0; t < kTokens; t++) {
          const Vec<Isa> key = decode[t](keys.tokens[first + t] + at);
          METALKV_UNROLL
          for (size_t r = 0; r < kRows; r++) {
            Vec<Isa>& dot = dots[t * kRows + r];
            dot = Isa::mulAdd(key, load<Isa>(query + r * Isa::kLanes), dot);
          }
        }
        query += kRows * Isa::kLanes;
        at += kBytes;
      } while (at < groupEnd);
    }
    Isa::storeSums(scores + first * kRows, dots);
  }
}

// Adds to `kWidth` vectors of each row's sums, from value `start` on. They lie in one group.
template <class Isa, DType kType, size_t kRows, size_t kWidth>
METALKV_INLINE void gatherStrip(const HeadView& values, size_t start, const float* weights,
                                float* sums) {
  constexpr size_t kBytes = Decoder<Isa, kType>::kBytes;
  const size_t skipped = start * bitsOf(kType) / 8;
  const size_t group = isQuantized(kType) ? start >> __builtin_ctz(values.groupSize) : 0;
  const std::byte* ahead = values.ahead + skipped * values.count;
  sums += start * kRows;

  Vec<Isa> strip[kWidth * kRows];
  METALKV_UNROLL
  for (size_t i = 0; i < kWidth * kRows; i++) strip[i] = vectorAt<Isa>(sums + i * Isa::kLanes);

  size_t t = 0;
  do {
    prefetchStep<kWidth * kBytes>(ahead);
    const std::byte* source = values.tokens[t] + values.offset + skipped;
    Decoder<Isa, kType> decode;
    decode.enter(values.affines, t * values.affineStride + group);
    METALKV_UNROLL
    for (size_t w = 0; w < kWidth; w++) {
      const Vec<Isa> value = decode(source + w * kBytes);
      METALKV_UNROLL
      for (size_t r = 0; r < kRows; r++) {
        Vec<Isa>& sum = strip[w * kRows + r];
        sum = Isa::mulAdd(value, splat<Isa>(weights[t * kRows + r]), sum);
      }
    }
  } while (++t < values.count);

  METALKV_UNROLL
  for (size_t i = 0; i < kWidth * kRows; i++) vectorAt<Isa>(sums + i * Isa::kLanes) = strip[i];
}

// Covers the head from `start` with the widest strips that fit.
template <class Isa, DType kType, size_t kRows, size_t kWidth>
METALKV_INLINE void gatherStrips(const HeadView& values, size_t start, const float* weights,
                                 float* sums) {
  constexpr size_t kValues = kWidth * Isa::kLanes;
  if (!isQuantized(kType) || kValues <= values.groupSize) {
    for (; start + kValues <= values.dim; start += kValues) {
      gatherStrip<Isa, kType, kRows, kWidth>(values, start, weights, sums);
    }
  }
  constexpr size_t kDimStep = isQuantized(kType) ? 32 : Isa::kLanes;
  if constexpr (kValues > kDimStep) {
    gatherStrips<Isa, kType, kRows, kWidth / 2>(values, start, weights, sums);
  }
}

template <class Isa, DType kType, size_t kRows>
void gatherBand(const HeadView& values, const float* weights, float* sums) {
  constexpr size_t kWidth = std::min<size_t>(8, Isa::kRegisters / 2 / kRows);
  gatherStrips<Isa, kType, kRows, kWidth>(values, 0, weights, sums);
}

// Moves each row's base up to its highest score.
template <class Isa, size_t kRows>
void raiseBase(Vec<Isa> peaks, BandSoftmax& softmax, float* sums, size_t dim) {
  const Vec<Isa> base = load<Isa>(softmax.base.data());
  for (size_t row = 0; row < kRows; row++) {
    float peak = base[row];
    for (size_t lane = row; lane < Isa::kLanes; lane += kRows)
      peak = peaks[lane] > peak ? peaks[lane] : peak;
    for (size_t lane = row; lane < Isa::kLanes; lane += kRows) softmax.base[lane] = peak;
  }
  const Vec<Isa> decay = powerOfTwo<Isa>(base - load<Isa>(softmax.base.data()));
  vectorAt<Isa>(softmax.total.data()) *= decay;
  for (size_t i = 0; i < dim * kRows / Isa::kLanes; i++) {
    vectorAt<Isa>(sums + i * Isa::kLanes) *= decay[i % kRows];
  }
}

template <class Isa, size_t kRows>
void weighBand(float* scores, uint32_t tokens, BandSoftmax& softmax, float* sums, uint32_t dim) {
  // Scores may pass the base by this much, which makes raising it rare and costs no precision.
  constexpr float kHeadroom = 6;
  const size_t count = tokens * kRows;
  store<Isa>(scores + count, splat<Isa>(-kInfinity));

  Vec<Isa> peaks = splat<Isa>(-kInfinity);
  for (size_t i = 0; i < count; i += Isa::kLanes) peaks = Isa::max(load<Isa>(scores + i), peaks);
  if (Isa::largest(peaks - load<Isa>(softmax.base.data())) > kHeadroom) {
    raiseBase<Isa, kRows>(peaks, softmax, sums, dim);
  }

  const Vec<Isa> base = load<Isa>(softmax.base.data());
  Vec<Isa> total = {};
  for (size_t i = 0; i < count; i += Isa::kLanes) {
    const Vec<Isa> weights = powerOfTwo<Isa>(load<Isa>(scores + i) - base);
    store<Isa>(scores + i, weights);
    total += weights;
  }
  vectorAt<Isa>(softmax.total.data()) += total;
}

}  // namespace metalkv::cpu
