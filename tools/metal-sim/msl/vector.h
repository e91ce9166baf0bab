// MSL's vectors. They are classes because clang's own vectors have no constructors, turn a
// conversion into a cast of bits, and compare to integers where MSL gives booleans.
#pragma once

#include "scalar.h"

namespace metalsim {

template <class T, int N>
struct Vector;
template <class T, int N>
struct Packed;

// The component type and count of a scalar or vector. Other types have no components.
template <class T>
struct Shape {
  using Component = T;
  static constexpr int kCount = kIsScalar<T> ? 1 : 0;
  static constexpr bool kIsVector = false;
};
template <class T, int N>
struct Shape<Vector<T, N>> {
  using Component = T;
  static constexpr int kCount = N;
  static constexpr bool kIsVector = true;
};
template <class T, int N>
struct Shape<Packed<T, N>> : Shape<Vector<T, N>> {};

template <class T>
using ComponentOf = typename Shape<T>::Component;

// A scalar or vector of `T` with as many components as `Like`.
template <class T, class Like>
using Shaped = metal::conditional_t<Shape<Like>::kIsVector, Vector<T, Shape<Like>::kCount>, T>;

template <int I, class T>
METALSIM_INLINE constexpr ComponentOf<T> componentOf(const T& value) {
  if constexpr (Shape<T>::kIsVector) {
    return value.template get<I>();
  } else {
    return value;
  }
}

// Component I of the arguments laid end to end.
template <int I, class First, class... Rest>
METALSIM_INLINE constexpr auto joinedComponent(const First& first, const Rest&... rest) {
  if constexpr (I < Shape<First>::kCount) {
    return componentOf<I>(first);
  } else {
    return joinedComponent<I - Shape<First>::kCount>(rest...);
  }
}

template <class, int... I>
struct Indices {};
template <int N>
using IndicesTo = __make_integer_seq<Indices, int, N>;

// A property has no address, just as a component in MSL has none.
#define METALSIM_SWIZZLE(NAME, ...)                                                \
  METALSIM_INLINE constexpr auto get_##NAME() const { return get<__VA_ARGS__>(); } \
  template <class Value>                                                           \
  METALSIM_INLINE void set_##NAME(Value value) {                                   \
    set<__VA_ARGS__>(value);                                                       \
  }                                                                                \
  __declspec(property(get = get_##NAME, put = set_##NAME)) T NAME;

#define METALSIM_COMPONENTS \
  METALSIM_SWIZZLE(x, 0) METALSIM_SWIZZLE(y, 1) METALSIM_SWIZZLE(z, 2) METALSIM_SWIZZLE(w, 3)

#define METALSIM_PAIRS(NAME, I)   \
  METALSIM_SWIZZLE(NAME##x, I, 0) \
  METALSIM_SWIZZLE(NAME##y, I, 1) METALSIM_SWIZZLE(NAME##z, I, 2) METALSIM_SWIZZLE(NAME##w, I, 3)

// As friends, these take a scalar for either operand, but never a vector of another type.
#define METALSIM_ARITHMETIC(OP)                                             \
  friend METALSIM_INLINE constexpr Vector operator OP(Vector a, Vector b) { \
    return Vector(Raw{}, a.lanes_ OP b.lanes_);                             \
  }                                                                         \
  METALSIM_INLINE Vector& operator OP##=(Vector b) { return *this = *this OP b; }

// Component by component: the result is boolean, or an operand can make it undefined.
#define METALSIM_EACH(RESULT, OP)                                                       \
  friend METALSIM_INLINE Vector<RESULT, N> operator OP(Vector a, Vector b) {            \
    return Vector<RESULT, N>::map([](T left, T right) { return left OP right; }, a, b); \
  }
#define METALSIM_EACH_ARITHMETIC(OP)                                      \
  METALSIM_EACH(T, OP) METALSIM_INLINE Vector& operator OP##=(Vector b) { \
    return *this = *this OP b;                                            \
  }

template <class T, int N>
struct Vector {
  static_assert(N >= 2 && N <= 4, "a vector has 2, 3 or 4 components");
  static_assert(__is_arithmetic(T), "a vector holds scalars");

  Vector() = default;

  // Written out so that a copy is one load of the whole vector, as on a GPU.
  METALSIM_INLINE constexpr Vector(const Vector& other) : lanes_(other.lanes_) {}
  METALSIM_INLINE Vector& operator=(const Vector& other) {
    lanes_ = other.lanes_;
    return *this;
  }

  template <class S, If<kIsScalar<S> && (kIsFloat<T> || !kIsFloat<S>)> = 0>
  METALSIM_INLINE constexpr Vector(S scalar) : lanes_(Stored(T(scalar))) {}

  template <class S, If<kIsFloat<S> && !kIsFloat<T>> = 0>
  METALSIM_INLINE constexpr explicit Vector(S scalar) : lanes_(Stored(T(scalar))) {}

  template <class U>
  METALSIM_INLINE constexpr explicit Vector(Vector<U, N> other) : Vector(IndicesTo<N>{}, other) {}

  METALSIM_INLINE Vector(const Packed<T, N>& packed) : lanes_() {
    __builtin_memcpy(&lanes_, &packed, sizeof packed);
  }

  template <class... Parts, If<(sizeof...(Parts) > 1 && (Shape<Parts>::kCount && ...))> = 0>
  METALSIM_INLINE constexpr Vector(Parts... parts) : Vector(IndicesTo<N>{}, parts...) {
    static_assert((Shape<Parts>::kCount + ...) == N, "wrong number of components");
    static_assert(((!Shape<Parts>::kIsVector || __is_same(ComponentOf<Parts>, T)) && ...),
                  "a vector among the parts must have the same component type");
  }

  METALSIM_INLINE T operator[](uint index) const {
    return reinterpret_cast<const T(&)[N]>(lanes_)[index];
  }
  METALSIM_INLINE T& operator[](uint index) { return reinterpret_cast<T(&)[N]>(lanes_)[index]; }

  METALSIM_COMPONENTS
  METALSIM_PAIRS(x, 0)
  METALSIM_PAIRS(y, 1)
  METALSIM_PAIRS(z, 2)
  METALSIM_PAIRS(w, 3)
  METALSIM_SWIZZLE(xyz, 0, 1, 2)
  METALSIM_SWIZZLE(yzw, 1, 2, 3)
  METALSIM_SWIZZLE(xyzw, 0, 1, 2, 3)
  METALSIM_SWIZZLE(wzyx, 3, 2, 1, 0)
  METALSIM_SWIZZLE(xzyw, 0, 2, 1, 3)
  METALSIM_SWIZZLE(xxyy, 0, 0, 1, 1)
  METALSIM_SWIZZLE(xyxy, 0, 1, 0, 1)

  METALSIM_ARITHMETIC(+)
  METALSIM_ARITHMETIC(-)
  METALSIM_ARITHMETIC(*)
  METALSIM_ARITHMETIC(&)
  METALSIM_ARITHMETIC(|)
  METALSIM_ARITHMETIC(^)
  METALSIM_EACH_ARITHMETIC(/)
  METALSIM_EACH_ARITHMETIC(%)
  METALSIM_EACH_ARITHMETIC(<<)
  METALSIM_EACH_ARITHMETIC(>>)
  METALSIM_EACH(bool, ==)
  METALSIM_EACH(bool, !=)
  METALSIM_EACH(bool, <)
  METALSIM_EACH(bool, <=)
  METALSIM_EACH(bool, >)
  METALSIM_EACH(bool, >=)
  METALSIM_EACH(bool, &&)
  METALSIM_EACH(bool, ||)

  METALSIM_INLINE Vector operator-() const { return Vector(Raw{}, -lanes_); }
  METALSIM_INLINE Vector operator~() const { return Vector(Raw{}, ~lanes_); }
  METALSIM_INLINE Vector<bool, N> operator!() const { return *this == Vector(0); }

  template <class Function, class... Operands>
  static METALSIM_INLINE Vector map(Function function, Operands... operands) {
    return mapIndices(IndicesTo<N>{}, function, operands...);
  }

  template <int... I>
  METALSIM_INLINE constexpr auto get() const {
    static_assert(((I < N) && ...), "the vector has no such component");
    if constexpr (sizeof...(I) == 1) {
      return (T(lanes_[I]), ...);
    } else {
      return Vector<T, sizeof...(I)>(T(lanes_[I])...);
    }
  }

 private:
  using Stored = metal::conditional_t<__is_same(T, bool), uchar, T>;
  typedef Stored Lanes __attribute__((ext_vector_type(N)));
  struct Raw {};

  METALSIM_INLINE constexpr Vector(Raw, Lanes lanes) : lanes_(lanes) {}

  template <int... I, class... Parts>
  METALSIM_INLINE constexpr Vector(Indices<int, I...>, Parts... parts)
      : lanes_{Stored(T(joinedComponent<I>(parts...)))...} {}

  template <int I, class Function, class... Operands>
  static METALSIM_INLINE T mapOne(Function function, Operands... operands) {
    return T(function(componentOf<I>(operands)...));
  }

  template <int... I, class Function, class... Operands>
  static METALSIM_INLINE Vector mapIndices(Indices<int, I...>, Function function,
                                           Operands... operands) {
    return Vector(mapOne<I>(function, operands...)...);
  }

  template <int... I>
  METALSIM_INLINE void set(
      metal::conditional_t<sizeof...(I) == 1, T, Vector<T, sizeof...(I)>> value) {
    static_assert(((I < N) && ...), "the vector has no such component");
    static_assert(((1 << I) + ...) == ((1 << I) | ...), "a component is assigned twice");
    int from = 0;
    ((lanes_[I] = reinterpret_cast<const T*>(&value)[from++]), ...);
  }

  Lanes lanes_;
};

// Aligned like its components. To compute with one, convert it to a vector first.
template <class T, int N>
struct Packed {
  Packed() = default;
  METALSIM_INLINE Packed(Vector<T, N> vector) { __builtin_memcpy(lanes_, &vector, sizeof lanes_); }

  template <class... Parts, If<(kIsScalar<Parts> && ...)> = 0>
  METALSIM_INLINE explicit Packed(Parts... parts) : Packed(Vector<T, N>(parts...)) {}

  METALSIM_INLINE T operator[](uint index) const { return lanes_[index]; }
  METALSIM_INLINE T& operator[](uint index) { return lanes_[index]; }

  METALSIM_COMPONENTS

  template <int I>
  METALSIM_INLINE constexpr T get() const {
    static_assert(I < N, "the vector has no such component");
    return lanes_[I];
  }

 private:
  template <int I>
  METALSIM_INLINE void set(T value) {
    static_assert(I < N, "the vector has no such component");
    lanes_[I] = value;
  }

  T lanes_[N];
};

#undef METALSIM_SWIZZLE
#undef METALSIM_COMPONENTS
#undef METALSIM_PAIRS
#undef METALSIM_ARITHMETIC
#undef METALSIM_EACH
#undef METALSIM_EACH_ARITHMETIC

}  // namespace metalsim

namespace metal {
template <class T, int N>
using vec = metalsim::Vector<T, N>;
template <class T, int N>
using packed_vec = metalsim::Packed<T, N>;
}  // namespace metal

#define METALSIM_VECTORS(PREFIX, TEMPLATE, T) \
  using PREFIX##T##2 = TEMPLATE<T, 2>;        \
  using PREFIX##T##3 = TEMPLATE<T, 3>;        \
  using PREFIX##T##4 = TEMPLATE<T, 4>;
#define METALSIM_BOTH_VECTORS(T) \
  METALSIM_VECTORS(, metal::vec, T) METALSIM_VECTORS(packed_, metal::packed_vec, T)

METALSIM_VECTORS(, metal::vec, bool)
METALSIM_VECTORS(, metal::vec, long)
METALSIM_VECTORS(, metal::vec, ulong)
METALSIM_BOTH_VECTORS(char)
METALSIM_BOTH_VECTORS(uchar)
METALSIM_BOTH_VECTORS(short)
METALSIM_BOTH_VECTORS(ushort)
METALSIM_BOTH_VECTORS(int)
METALSIM_BOTH_VECTORS(uint)
METALSIM_BOTH_VECTORS(half)
METALSIM_BOTH_VECTORS(float)

#undef METALSIM_VECTORS
#undef METALSIM_BOTH_VECTORS
