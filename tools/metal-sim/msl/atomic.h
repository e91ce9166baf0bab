// MSL's atomics on 32-bit integers, whose only memory order is relaxed.
#pragma once

#include "scalar.h"

namespace metal {

enum memory_order { memory_order_relaxed };

template <class T>
struct atomic {
  static_assert(__is_same(T, int) || __is_same(T, uint), "only atomic_int and atomic_uint");
  using Value = T;

  atomic() = default;
  atomic(const atomic&) = delete;
  atomic& operator=(const atomic&) = delete;

  T metalsimValue;
};

using atomic_int = atomic<int>;
using atomic_uint = atomic<uint>;

#define METALSIM_UPDATE(SPACE, NAME, BUILTIN)                                                 \
  template <class T>                                                                          \
  METALSIM_INLINE T NAME(volatile SPACE atomic<T>* object, typename atomic<T>::Value operand, \
                         memory_order) {                                                      \
    return BUILTIN(&object->metalsimValue, operand, __ATOMIC_RELAXED);                        \
  }

#define METALSIM_ATOMICS(SPACE)                                                                  \
  template <class T>                                                                             \
  METALSIM_INLINE T atomic_load_explicit(const volatile SPACE atomic<T>* object, memory_order) { \
    return __atomic_load_n(&object->metalsimValue, __ATOMIC_RELAXED);                            \
  }                                                                                              \
  template <class T>                                                                             \
  METALSIM_INLINE void atomic_store_explicit(volatile SPACE atomic<T>* object,                   \
                                             typename atomic<T>::Value value, memory_order) {    \
    __atomic_store_n(&object->metalsimValue, value, __ATOMIC_RELAXED);                           \
  }                                                                                              \
  METALSIM_UPDATE(SPACE, atomic_exchange_explicit, __atomic_exchange_n)                          \
  METALSIM_UPDATE(SPACE, atomic_fetch_add_explicit, __atomic_fetch_add)                          \
  METALSIM_UPDATE(SPACE, atomic_fetch_sub_explicit, __atomic_fetch_sub)                          \
  METALSIM_UPDATE(SPACE, atomic_fetch_and_explicit, __atomic_fetch_and)                          \
  METALSIM_UPDATE(SPACE, atomic_fetch_or_explicit, __atomic_fetch_or)                            \
  METALSIM_UPDATE(SPACE, atomic_fetch_xor_explicit, __atomic_fetch_xor)                          \
  METALSIM_UPDATE(SPACE, atomic_fetch_min_explicit, __atomic_fetch_min)                          \
  METALSIM_UPDATE(SPACE, atomic_fetch_max_explicit, __atomic_fetch_max)

METALSIM_SHARED(METALSIM_ATOMICS)

#undef METALSIM_UPDATE
#undef METALSIM_ATOMICS

}  // namespace metal
