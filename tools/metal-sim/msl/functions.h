// MSL's math, integer, relational and geometric functions.
//
// Metal overloads each for every type, so a call with mixed types, such as min(anInt, aUint), is
// ambiguous there. Here it matches nothing. Only a vector's later operands may be scalars.
#pragma once

#include "vector.h"

namespace metalsim {

// Whether `Operand` may follow a first operand of type `T`.
template <class T, class Operand>
constexpr bool kGoesWith =
    __is_same(T, Operand) || (Shape<T>::kIsVector && __is_same(ComponentOf<T>, Operand));

template <class T, class... Rest>
using IfFloats = If<kIsFloat<ComponentOf<T>> && (kGoesWith<T, Rest> && ...)>;
template <class T, class... Rest>
using IfIntegers = If<kIsInteger<ComponentOf<T>> && (kGoesWith<T, Rest> && ...)>;

template <class Result, class Function, class... Operands>
METALSIM_INLINE Result each(Function function, Operands... operands) {
  if constexpr (Shape<Result>::kIsVector) {
    return Result::map(function, operands...);
  } else {
    return Result(function(operands...));
  }
}

template <class T>
METALSIM_INLINE uint64_t bitsOf(T value) {
  return uint64_t(value) & (~0UL >> (64 - 8 * sizeof(T)));
}

}  // namespace metalsim

#define METALSIM_UNARY(NAME, KIND, RESULT, OPERAND, VALUE)                                        \
  template <class T, metalsim::KIND<T> = 0>                                                       \
  METALSIM_INLINE auto NAME(T operand) {                                                          \
    using Component = metalsim::ComponentOf<T>;                                                   \
    return metalsim::each<metalsim::Shaped<RESULT, T>>([](OPERAND a) { return VALUE; }, operand); \
  }
#define METALSIM_BINARY(NAME, KIND, OPERAND, VALUE)                 \
  template <class T, class U, metalsim::KIND<T, U> = 0>             \
  METALSIM_INLINE auto NAME(T first, U second) {                    \
    using Component = metalsim::ComponentOf<T>;                     \
    return metalsim::each<metalsim::Shaped<Component, T>>(          \
        [](OPERAND a, OPERAND b) { return VALUE; }, first, second); \
  }

#define METALSIM_MATH(NAME, VALUE) METALSIM_UNARY(NAME, IfFloats, Component, float, VALUE)
#define METALSIM_TEST(NAME, VALUE) METALSIM_UNARY(NAME, IfFloats, bool, float, bool(VALUE))
#define METALSIM_BITS(NAME, VALUE) METALSIM_UNARY(NAME, IfIntegers, Component, Component, VALUE)

namespace metal {

METALSIM_MATH(abs, __builtin_fabsf(a))
METALSIM_MATH(fabs, __builtin_fabsf(a))
METALSIM_MATH(ceil, __builtin_ceilf(a))
METALSIM_MATH(floor, __builtin_floorf(a))
METALSIM_MATH(rint, __builtin_rintf(a))
METALSIM_MATH(round, __builtin_roundf(a))
METALSIM_MATH(trunc, __builtin_truncf(a))
METALSIM_MATH(sqrt, __builtin_sqrtf(a))
METALSIM_MATH(rsqrt, 1 / __builtin_sqrtf(a))
METALSIM_MATH(exp, __builtin_expf(a))
METALSIM_MATH(exp2, __builtin_exp2f(a))
METALSIM_MATH(log, __builtin_logf(a))
METALSIM_MATH(log2, __builtin_log2f(a))
METALSIM_MATH(sin, __builtin_sinf(a))
METALSIM_MATH(cos, __builtin_cosf(a))
METALSIM_MATH(tanh, __builtin_tanhf(a))

METALSIM_TEST(isnan, __builtin_isnan(a))
METALSIM_TEST(isinf, __builtin_isinf(a))
METALSIM_TEST(isfinite, __builtin_isfinite(a))
METALSIM_TEST(signbit, __builtin_signbit(a))

METALSIM_BITS(abs, a < 0 ? -a : a)
METALSIM_BITS(popcount, __builtin_popcountl(metalsim::bitsOf(a)))
METALSIM_BITS(clz, a ? __builtin_clzl(metalsim::bitsOf(a)) - (64 - 8 * sizeof a) : 8 * sizeof a)
METALSIM_BITS(ctz, a ? __builtin_ctzl(metalsim::bitsOf(a)) : 8 * sizeof a)

METALSIM_BINARY(min, IfFloats, float, __builtin_fminf(a, b))
METALSIM_BINARY(max, IfFloats, float, __builtin_fmaxf(a, b))
METALSIM_BINARY(fmin, IfFloats, float, __builtin_fminf(a, b))
METALSIM_BINARY(fmax, IfFloats, float, __builtin_fmaxf(a, b))
METALSIM_BINARY(pow, IfFloats, float, __builtin_powf(a, b))
METALSIM_BINARY(divide, IfFloats, float, a / b)
METALSIM_BINARY(copysign, IfFloats, float, __builtin_copysignf(a, b))
METALSIM_BINARY(min, IfIntegers, Component, b < a ? b : a)
METALSIM_BINARY(max, IfIntegers, Component, a < b ? b : a)

template <class T, class U>
METALSIM_INLINE auto clamp(T value, U low, U high) -> decltype(min(value, high)) {
  return min(max(value, low), high);
}

template <class T, metalsim::IfFloats<T> = 0>
METALSIM_INLINE T fma(T first, T second, T third) {
  return metalsim::each<T>([](float a, float b, float c) { return __builtin_fmaf(a, b, c); }, first,
                           second, third);
}

template <class T, metalsim::If<(metalsim::Shape<T>::kCount > 0)> = 0>
METALSIM_INLINE T select(T ifFalse, T ifTrue, metalsim::Shaped<bool, T> condition) {
  return metalsim::each<T>([](auto a, auto b, bool c) { return c ? b : a; }, ifFalse, ifTrue,
                           condition);
}

template <class T, int N, metalsim::If<metalsim::kIsFloat<T>> = 0>
METALSIM_INLINE T dot(vec<T, N> a, vec<T, N> b) {
  const vec<T, N> products = a * b;
  T sum = products.x + products.y;
  if constexpr (N > 2) sum += products.z;
  if constexpr (N > 3) sum += products.w;
  return sum;
}

template <int N>
METALSIM_INLINE bool any(vec<bool, N> flags) {
  for (int i = 0; i < N; i++) {
    if (flags[i]) return true;
  }
  return false;
}

template <int N>
METALSIM_INLINE bool all(vec<bool, N> flags) {
  return !any(!flags);
}

// These have no overloads for half or for integers. There is no `fast` namespace here.
namespace precise {

#define METALSIM_PRECISE(NAME)                                                                    \
  template <class T, class... Rest, metalsim::If<__is_same(metalsim::ComponentOf<T>, float)> = 0> \
  METALSIM_INLINE auto NAME(T first, Rest... rest) {                                              \
    return metal::NAME(first, rest...);                                                           \
  }
METALSIM_PRECISE(clamp)
METALSIM_PRECISE(cos)
METALSIM_PRECISE(divide)
METALSIM_PRECISE(exp)
METALSIM_PRECISE(exp2)
METALSIM_PRECISE(fma)
METALSIM_PRECISE(fmax)
METALSIM_PRECISE(fmin)
METALSIM_PRECISE(log)
METALSIM_PRECISE(log2)
METALSIM_PRECISE(pow)
METALSIM_PRECISE(rint)
METALSIM_PRECISE(rsqrt)
METALSIM_PRECISE(sin)
METALSIM_PRECISE(sqrt)
METALSIM_PRECISE(tanh)

}  // namespace precise
}  // namespace metal

#undef METALSIM_UNARY
#undef METALSIM_BINARY
#undef METALSIM_MATH
#undef METALSIM_TEST
#undef METALSIM_BITS
#undef METALSIM_PRECISE
