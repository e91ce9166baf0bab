// MSL's barriers and SIMD-group functions.
#pragma once

#include "calls.h"
#include "vector.h"

namespace metalsim {

// SIMD-group functions take neither booleans nor 64-bit integers.
template <class T, class C = ComponentOf<T>>
using IfLaneData = If<(kIsFloat<C> || kIsInteger<C>) && sizeof(C) <= 4>;
template <class T, class C = ComponentOf<T>>
using IfLaneBits = If<kIsInteger<C> && sizeof(C) <= 4>;

template <class T>
METALSIM_INLINE T exchange(LaneOp op, T value, unsigned operand, Place place) {
  using C = ComponentOf<T>;
  using Wide = metal::conditional_t<kIsFloat<C>, float, uint>;
  constexpr LaneType kType = __is_same(C, float)  ? LaneType::Float
                             : __is_same(C, half) ? LaneType::Half
                             : __is_signed(C)     ? LaneType::Signed
                                                  : LaneType::Unsigned;
  Shaped<Wide, T> wide(value);
  LaneValue bits = {};
  __builtin_memcpy(&bits, &wide, sizeof(Wide) * Shape<T>::kCount);
  bits = acrossLanes(op, kType, bits, operand, place);
  __builtin_memcpy(static_cast<void*>(&wide), &bits, sizeof(Wide) * Shape<T>::kCount);
  return T(wide);
}

template <class T>
METALSIM_INLINE T* threadgroupVariable(unsigned ordinal) {
  return (T*)threadgroupVariable(ordinal, sizeof(T), alignof(T));
}

}  // namespace metalsim

#define METALSIM_REDUCTION(NAME, KIND, OP)                            \
  template <class T, metalsim::KIND<T> = 0>                           \
  METALSIM_INLINE T NAME(T value, METALSIM_HERE) {                    \
    return metalsim::exchange(metalsim::LaneOp::OP, value, 0, place); \
  }

#define METALSIM_SHUFFLE(NAME, KIND, OP)                                    \
  template <class T, metalsim::KIND<T> = 0>                                 \
  METALSIM_INLINE T NAME(T value, ushort operand, METALSIM_HERE) {          \
    return metalsim::exchange(metalsim::LaneOp::OP, value, operand, place); \
  }

namespace metal {

enum class mem_flags : unsigned {
  mem_none = 0,
  mem_device = metalsim::kFenceDevice,
  mem_threadgroup = metalsim::kFenceThreadgroup,
};

constexpr mem_flags operator|(mem_flags a, mem_flags b) {
  return mem_flags(unsigned(a) | unsigned(b));
}

METALSIM_INLINE void threadgroup_barrier(mem_flags flags, METALSIM_HERE) {
  metalsim::threadgroupBarrier(unsigned(flags), place);
}

METALSIM_INLINE void simdgroup_barrier(mem_flags flags, METALSIM_HERE) {
  metalsim::simdgroupBarrier(unsigned(flags), place);
}

METALSIM_REDUCTION(simd_sum, IfLaneData, Sum)
METALSIM_REDUCTION(simd_product, IfLaneData, Product)
METALSIM_REDUCTION(simd_max, IfLaneData, Max)
METALSIM_REDUCTION(simd_min, IfLaneData, Min)
METALSIM_REDUCTION(simd_and, IfLaneBits, And)
METALSIM_REDUCTION(simd_or, IfLaneBits, Or)
METALSIM_REDUCTION(simd_xor, IfLaneBits, Xor)
METALSIM_REDUCTION(simd_prefix_exclusive_sum, IfLaneData, SumBefore)
METALSIM_REDUCTION(simd_prefix_inclusive_sum, IfLaneData, SumThrough)

METALSIM_SHUFFLE(simd_broadcast, IfLaneData, Broadcast)
METALSIM_SHUFFLE(simd_shuffle, IfLaneData, Shuffle)
METALSIM_SHUFFLE(simd_shuffle_xor, IfLaneData, ShuffleXor)
METALSIM_SHUFFLE(simd_shuffle_up, IfLaneData, ShuffleUp)
METALSIM_SHUFFLE(simd_shuffle_down, IfLaneData, ShuffleDown)

METALSIM_INLINE bool simd_any(bool flag, METALSIM_HERE) { return simd_or(uint(flag), place); }
METALSIM_INLINE bool simd_all(bool flag, METALSIM_HERE) { return simd_and(uint(flag), place); }

}  // namespace metal

#undef METALSIM_REDUCTION
#undef METALSIM_SHUFFLE
