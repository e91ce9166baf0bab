// What the generated entry points use to turn an Invocation into a kernel's arguments.
#pragma once

#include "calls.h"
#include "shader.h"
#include "vector.h"

namespace metalsim {

template <int I, class Function>
struct ParameterAt;
template <int I, class... Parameters>
struct ParameterAt<I, void (*)(Parameters...)> {
  using Type = __type_pack_element<I, Parameters...>;
};
template <int I, class Function>
using Parameter = typename ParameterAt<I, Function>::Type;

template <class Parameter>
struct Bound;

template <class T>
struct Bound<T*> {
  static constexpr Element kElement = {sizeof(T), alignof(T), !__is_const(T)};
  static METALSIM_INLINE T* from(void* address) { return static_cast<T*>(address); }
};

template <class T>
struct Bound<T&> : Bound<T*> {
  static METALSIM_INLINE T& from(void* address) { return *static_cast<T*>(address); }
};

template <class T>
METALSIM_INLINE T builtin(unsigned value) {
  return T(value);
}

template <class T>
METALSIM_INLINE T builtin(const unsigned (&value)[3]) {
  if constexpr (Shape<T>::kCount == 1) return T(value[0]);
  if constexpr (Shape<T>::kCount == 2) return T(value[0], value[1]);
  if constexpr (Shape<T>::kCount == 3) return T(value[0], value[1], value[2]);
}

template <class T>
METALSIM_INLINE T functionConstantAs(unsigned index) {
  const long bits = functionConstant(index);
  if constexpr (__is_same(T, float)) {
    return as_type<float>(unsigned(bits));
  } else {
    return T(bits);
  }
}

}  // namespace metalsim
