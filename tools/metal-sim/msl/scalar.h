// MSL's scalar types and type traits.
#pragma once

using uchar = unsigned char;
using ushort = unsigned short;
using uint = unsigned int;
using ulong = unsigned long;
using half = _Float16;
using int8_t = signed char;
using uint8_t = uchar;
using int16_t = short;
using uint16_t = ushort;
using int32_t = int;
using uint32_t = uint;
using int64_t = long;
using uint64_t = ulong;
using size_t = ulong;
using ptrdiff_t = long;

constexpr half operator""h(long double value) { return half(value); }

#define METALSIM_INLINE inline __attribute__((always_inline))

// METALSIM_SHARED(F) applies F to each address space that threads share and can write.
#ifdef METALSIM_CHECK
#define METALSIM_SHARED(F) F(__attribute__((opencl_global_device))) F(__attribute__((opencl_local)))
#else
#define METALSIM_SHARED(F) F()
#endif

namespace metal {

template <bool Condition, class T = void>
struct enable_if {};
template <class T>
struct enable_if<true, T> {
  using type = T;
};
template <bool Condition, class T = void>
using enable_if_t = typename enable_if<Condition, T>::type;

template <bool Condition, class Then, class Else>
struct conditional {
  using type = Then;
};
template <class Then, class Else>
struct conditional<false, Then, Else> {
  using type = Else;
};
template <bool Condition, class Then, class Else>
using conditional_t = typename conditional<Condition, Then, Else>::type;

template <class A, class B>
struct is_same {
  static constexpr bool value = __is_same(A, B);
};
template <class A, class B>
constexpr bool is_same_v = __is_same(A, B);

template <class T>
struct numeric_limits;

#define METALSIM_LIMITS(T, LOWEST, MIN, MAX)       \
  template <>                                      \
  struct numeric_limits<T> {                       \
    static constexpr T lowest() { return LOWEST; } \
    static constexpr T min() { return MIN; }       \
    static constexpr T max() { return MAX; }       \
  };
METALSIM_LIMITS(float, -__FLT_MAX__, __FLT_MIN__, __FLT_MAX__)
METALSIM_LIMITS(int, -__INT_MAX__ - 1, -__INT_MAX__ - 1, __INT_MAX__)
METALSIM_LIMITS(uint, 0, 0, ~0U)
#undef METALSIM_LIMITS

}  // namespace metal

namespace metalsim {

template <bool Condition>
using If = metal::enable_if_t<Condition, int>;

template <class T>
constexpr bool kIsFloat = __is_same(T, float) || __is_same(T, half);
template <class T>
constexpr bool kIsInteger = __is_integral(T) && !__is_same(T, bool);
template <class T>
constexpr bool kIsScalar = __is_arithmetic(T) || __is_enum(T);

}  // namespace metalsim

template <class To, class From>
METALSIM_INLINE To as_type(From from) {
  static_assert(sizeof(To) == sizeof(From), "as_type needs types of one size");
  static_assert(!__is_pointer(To) && !__is_pointer(From), "as_type does not take pointers");
  To to;
  __builtin_memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}
