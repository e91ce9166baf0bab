// Vector helpers that are the same for every instruction set.
//
// Kernels are templates over a struct `Isa` (isa/portable.cc documents its members). Arithmetic,
// comparison and selection come from the vector extension that GCC and clang share.
#pragma once

#include "cpu/kernels/prelude.h"

namespace metalkv::cpu {

template <class Isa>
using Vec = typename Isa::Floats;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Adding this to a small float rounds it to an integer, which is left in the low bits of the sum.
constexpr float kRounder = 0x1.8p23F;

template <class Isa>
METALKV_INLINE Vec<Isa> splat(float value) {
  return value - Vec<Isa>{};  // unlike adding 0, this keeps -0 and so compiles to nothing
}

template <class Isa>
METALKV_INLINE Vec<Isa> load(const void* source) {
  Vec<Isa> vector;
  std::memcpy(&vector, source, sizeof vector);
  return vector;
}

// For aligned scratch memory. Unlike a copy of bytes, it cannot alias a loop's pointers and counts.
template <class Isa>
METALKV_INLINE Vec<Isa>& vectorAt(float* address) {
  return *reinterpret_cast<Vec<Isa>*>(address);
}

template <class Isa>
METALKV_INLINE void store(void* target, Vec<Isa> vector) {
  std::memcpy(target, &vector, sizeof vector);
}

template <class Isa, DType kType>
METALKV_INLINE Vec<Isa> loadFloats(const std::byte* source) {
  if constexpr (kType == DType::F16) {
    return Isa::loadF16(source);
  } else if constexpr (kType == DType::BF16) {
    return Isa::loadBF16(source);
  } else {
    return load<Isa>(source);
  }
}

template <class Isa, DType kType>
METALKV_INLINE void storeFloats(std::byte* target, Vec<Isa> vector) {
  if constexpr (kType == DType::F16) {
    Isa::storeF16(target, vector);
  } else if constexpr (kType == DType::BF16) {
    const auto bits = reinterpret_cast<typename Isa::Bits>(vector);
    const auto rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    const auto isNan = (bits & 0x7fffffff) > 0x7f800000;
    Isa::storeLow16(target, isNan ? (bits >> 16) | 0x40 : rounded);
  } else {
    store<Isa>(target, vector);
  }
}

template <class Isa>
METALKV_INLINE Vec<Isa> magnitudeOf(Vec<Isa> v) {
  return reinterpret_cast<Vec<Isa>>(reinterpret_cast<typename Isa::Bits>(v) & 0x7fffffff);
}

// A lane that is NaN hides no other.
template <class Isa>
METALKV_INLINE bool anyAbove(Vec<Isa> v, float bound) {
  return Isa::largest(v > bound ? splat<Isa>(1) : Vec<Isa>{}) > 0;
}

// Lane i of the result is lane (i / kRepeats) ^ kFlip of `v`.
template <class Isa, size_t kRepeats, size_t kFlip, size_t... kLane>
METALKV_INLINE Vec<Isa> rearrange(Vec<Isa> v, std::index_sequence<kLane...> /*lanes*/) {
  return Vec<Isa>{v[(kLane / kRepeats) ^ kFlip]...};
}

enum class Fold : uint8_t { Sum, Max };

// Gives each lane the sum or the maximum of all lanes that are a multiple of `kPeriod` from it.
template <class Isa, Fold kFold, size_t kPeriod>
METALKV_INLINE Vec<Isa> fold(Vec<Isa> v) {
  if constexpr (kPeriod < Isa::kLanes) {
    const Vec<Isa> other = rearrange<Isa, 1, kPeriod>(v, std::make_index_sequence<Isa::kLanes>());
    return fold<Isa, kFold, kPeriod * 2>(kFold == Fold::Sum ? v + other : Isa::max(v, other));
  }
  return v;
}

// 2^x = power * (1 + excess), where the power of two is the nearest one.
template <class Isa>
struct Exponential {
  Vec<Isa> power;
  Vec<Isa> excess;

  // For x up to 127. From -127 down the power is exactly 0, and NaN gives NaN.
  METALKV_INLINE explicit Exponential(Vec<Isa> x) {
    x = Isa::max(splat<Isa>(-127), x);
    const Vec<Isa> biased = x + (kRounder + 127);
    const Vec<Isa> fraction = x - (biased - (kRounder + 127));
    power = reinterpret_cast<Vec<Isa>>(reinterpret_cast<typename Isa::Bits>(biased) << 23);

    // Interpolates (2^f - 1) / f at the Chebyshev nodes of [-1/2, 1/2].
    Vec<Isa> slope = splat<Isa>(0.000154531629F);
    for (const float coefficient :
         {0.00133908634F, 0.00961808256F, 0.0555035711F, 0.240226508F, 0.693147188F}) {
      slope = Isa::mulAdd(slope, fraction, splat<Isa>(coefficient));
    }
    excess = slope * fraction;
  }
};

template <class Isa>
METALKV_INLINE Vec<Isa> powerOfTwo(Vec<Isa> x) {
  const Exponential<Isa> parts(x);
  return Isa::mulAdd(parts.power, parts.excess, parts.power);
}

template <class Isa>
void softcap(float* scores, uint32_t count, float cap) {
  constexpr float kTwiceLog2E = 2.885390082F;
  for (uint32_t i = 0; i < count; i += Isa::kLanes) {
    // tanh(x) = m / (m + 2) with m = e^2x - 1, which stays precise near 0.
    const Vec<Isa> exponent = load<Isa>(scores + i) / cap * kTwiceLog2E;
    const Exponential<Isa> parts(Isa::min(splat<Isa>(64), exponent));
    const Vec<Isa> m = Isa::mulAdd(parts.power, parts.excess, parts.power - 1);
    store<Isa>(scores + i, m / (m + 2) * cap);
  }
}

}  // namespace metalkv::cpu
