// The Hadamard rotation, and turning by RoPE. docs/architecture.md fixes each step of both, so that
// every instruction set and the GPU give the same bits.
#pragma once

#include "cpu/kernels/convert.h"

namespace metalkv::cpu {

// The butterflies of lanes that are kApart apart, and then of all that are further apart.
template <class Isa, size_t kApart, size_t... kLane>
METALKV_INLINE Vec<Isa> butterfliesWithin(Vec<Isa> v, std::index_sequence<kLane...> lanes) {
  if constexpr (kApart == Isa::kLanes) {
    return v;
  } else {
    const Vec<Isa> signs = {((kLane & kApart) == 0 ? 1.0F : -1.0F)...};
    const Vec<Isa> mixed = Isa::mulAdd(v, signs, rearrange<Isa, 1, kApart>(v, lanes));
    return butterfliesWithin<Isa, 2 * kApart>(mixed, lanes);
  }
}

// Every butterfly among kValues values, in registers, and then a multiplication by `factor`.
template <class Isa, size_t kValues>
void rotateInRegisters(float* values, size_t count, float factor) {
  constexpr size_t kVectors = kValues / Isa::kLanes;
  for (const float* end = values + count; values < end; values += kValues) {
    Vec<Isa> v[kVectors];
    METALKV_UNROLL
    for (size_t i = 0; i < kVectors; i++) {
      v[i] = butterfliesWithin<Isa, 1>(load<Isa>(values + i * Isa::kLanes),
                                       std::make_index_sequence<Isa::kLanes>());
    }
    METALKV_UNROLL
    for (size_t stage = 0; stage < __builtin_ctzll(kVectors); stage++) {
      const size_t apart = size_t{1} << stage;
      METALKV_UNROLL
      for (size_t i = 0; i < kVectors; i++) {
        if ((i & apart) != 0) continue;
        const Vec<Isa> first = v[i];
        v[i] = first + v[i ^ apart];
        v[i ^ apart] = first - v[i ^ apart];
      }
    }
    METALKV_UNROLL
    for (size_t i = 0; i < kVectors; i++) store<Isa>(values + i * Isa::kLanes, v[i] * factor);
  }
}

template <class Isa>
void rotateBlocks(float* values, size_t count, uint32_t block) {
  const float factor = std::sqrt(1.0F / static_cast<float>(block));
  if (block == 32) return rotateInRegisters<Isa, 32>(values, count, factor);
  rotateInRegisters<Isa, 64>(values, count, block == 64 ? factor : 1);
  for (size_t apart = 64; apart < block; apart *= 2) {
    const float last = 2 * apart == block ? factor : 1;
    for (float* low = values; low < values + count; low += 2 * apart) {
      for (size_t i = 0; i < apart; i += Isa::kLanes) {
        const Vec<Isa> first = load<Isa>(low + i);
        const Vec<Isa> second = load<Isa>(low + apart + i);
        store<Isa>(low + i, (first + second) * last);
        store<Isa>(low + apart + i, (first - second) * last);
      }
    }
  }
}

template <class Isa>
void cleanValues(float* values, size_t count, float limit) {
  for (size_t i = 0; i < count; i += Isa::kLanes) {
    store<Isa>(values + i, loadCleaned<Isa>(values + i, limit));
  }
}

// own * cosine + partner * sine. A tiny product counts as +0, so no sum is subnormal. Processors
// disagree on the bits of a NaN, so it is replaced by the one that all have.
template <class Isa>
METALKV_INLINE Vec<Isa> turned(Vec<Isa> own, Vec<Isa> cosine, Vec<Isa> partner, Vec<Isa> sine) {
  const Vec<Isa> along = own * cosine;
  const Vec<Isa> across = partner * sine;
  const Vec<Isa> sum = (magnitudeOf<Isa>(along) < kQuantizeFloor ? Vec<Isa>{} : along) +
                       (magnitudeOf<Isa>(across) < kQuantizeFloor ? Vec<Isa>{} : across);
  const auto nan = reinterpret_cast<Vec<Isa>>(typename Isa::Bits{} + 0x7fc00000);
  return magnitudeOf<Isa>(sum) <= kInfinity ? sum : nan;
}

// Turns one vector of values and, unless their partners are among them, the vector at `seconds`.
template <class Isa, DType kType, bool kInterleaved>
METALKV_INLINE void turnVector(std::byte* firsts, std::byte* seconds, Vec<Isa> cosine,
                               Vec<Isa> sine) {
  const Vec<Isa> own = loadFloats<Isa, kType>(firsts);
  const Vec<Isa> partner = kInterleaved
                               ? rearrange<Isa, 1, 1>(own, std::make_index_sequence<Isa::kLanes>())
                               : loadFloats<Isa, kType>(seconds);
  storeFloats<Isa, kType>(firsts, turned<Isa>(own, cosine, partner, sine));
  if (!kInterleaved) storeFloats<Isa, kType>(seconds, turned<Isa>(partner, cosine, own, -sine));
}

template <class Isa, DType kType, bool kInterleaved>
void turnLayout(const TurnFactors& factors, std::byte* values, size_t heads, size_t stride) {
  constexpr size_t kBytes = bytesOf(kType);
  const size_t count = factors.count;
  const size_t apart = kInterleaved ? 0 : count * kBytes;
  // One vector of all heads at a time, which keeps its factors in registers.
  for (size_t i = 0; i < count; i += Isa::kLanes) {
    const Vec<Isa> cosine = load<Isa>(factors.cosines + i);
    const Vec<Isa> sine = load<Isa>(factors.sines + i);
    const size_t bytes = std::min(Isa::kLanes, count - i) * kBytes;
    for (size_t head = 0; head < heads; head++) {
      std::byte* firsts = values + head * stride + i * kBytes;
      if (bytes == Isa::kLanes * kBytes) {
        turnVector<Isa, kType, kInterleaved>(firsts, firsts + apart, cosine, sine);
        continue;
      }
      std::byte padded[2][Isa::kLanes * kBytes] = {};
      std::memcpy(padded[0], firsts, bytes);
      if (!kInterleaved) std::memcpy(padded[1], firsts + apart, bytes);
      turnVector<Isa, kType, kInterleaved>(padded[0], padded[1], cosine, sine);
      std::memcpy(firsts, padded[0], bytes);
      if (!kInterleaved) std::memcpy(firsts + apart, padded[1], bytes);
    }
  }
}

template <class Isa, DType kType>
void turnHeads(const TurnFactors& factors, std::byte* values, size_t heads, size_t stride) {
  const auto turn =
      factors.interleaved ? turnLayout<Isa, kType, true> : turnLayout<Isa, kType, false>;
  turn(factors, values, heads, stride);
}

template <class Isa>
constexpr RotationKernels kRotationKernels = {
    .rotate = rotateBlocks<Isa>,
    .clean = cleanValues<Isa>,
    .turn = {turnHeads<Isa, DType::F32>, turnHeads<Isa, DType::F16>, turnHeads<Isa, DType::BF16>},
};

}  // namespace metalkv::cpu
