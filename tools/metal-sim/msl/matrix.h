// MSL's SIMD-group matrices. Each of 32 lanes holds two of the 8 x 8 elements.
#pragma once

#include "calls.h"
#include "vector.h"

namespace metalsim {

// What thread_elements() gives. Metal's is a vector of 64, so this is no vector of two either:
// index it, or cast the reference.
template <class T>
struct alignas(2 * sizeof(T)) Elements {
  METALSIM_INLINE T operator[](uint index) const { return values[index]; }
  METALSIM_INLINE T& operator[](uint index) {
    static_cast<void>(+values[index]);  // only a read is checked for the index just past the end
    return values[index];
  }

  METALSIM_INLINE ElementPair get() const { return {float(values[0]), float(values[1])}; }
  METALSIM_INLINE void set(ElementPair pair) {
    values[0] = T(pair[0]);
    values[1] = T(pair[1]);
  }

  T values[2];
};

template <class T>
METALSIM_INLINE MatrixMemory matrixAt(const T* start, ulong stride, ulong2 origin,
                                      bool transposed) {
  return {(char*)(start + origin.y * stride + origin.x), stride * sizeof(T), sizeof(T) == 2,
          transposed};
}

}  // namespace metalsim

namespace metal {

template <class T, int Columns, int Rows = Columns>
struct simdgroup_matrix {
  static_assert(metalsim::kIsFloat<T>, "a SIMD-group matrix holds half or float");
  static_assert(Columns == 8 && Rows == 8, "a SIMD-group matrix is 8 x 8");

  simdgroup_matrix() = default;

  METALSIM_INLINE explicit simdgroup_matrix(T diagonal) {
    elements_.set(metalsim::diagonalMatrix(float(diagonal)));
  }

  METALSIM_INLINE metalsim::Elements<T>& thread_elements() { return elements_; }
  METALSIM_INLINE const metalsim::Elements<T>& thread_elements() const { return elements_; }

 private:
  metalsim::Elements<T> elements_;
};

using simdgroup_half8x8 = simdgroup_matrix<half, 8, 8>;
using simdgroup_float8x8 = simdgroup_matrix<float, 8, 8>;

template <class T, int Columns, int Rows = Columns, class Value>
METALSIM_INLINE simdgroup_matrix<T, Columns, Rows> make_filled_simdgroup_matrix(Value value) {
  simdgroup_matrix<T, Columns, Rows> filled;
  filled.thread_elements()[0] = filled.thread_elements()[1] = T(value);
  return filled;
}

#define METALSIM_MATRIX_MOVES(SPACE)                                                         \
  template <class T>                                                                         \
  METALSIM_INLINE void simdgroup_load(simdgroup_matrix<T, 8>& matrix, const SPACE T* source, \
                                      ulong stride = 8, ulong2 origin = 0,                   \
                                      bool transposed = false, METALSIM_HERE) {              \
    matrix.thread_elements().set(metalsim::loadMatrix(                                       \
        metalsim::matrixAt((const T*)source, stride, origin, transposed), place));           \
  }                                                                                          \
  template <class T>                                                                         \
  METALSIM_INLINE void simdgroup_store(simdgroup_matrix<T, 8> matrix, SPACE T* target,       \
                                       ulong stride = 8, ulong2 origin = 0,                  \
                                       bool transposed = false, METALSIM_HERE) {             \
    metalsim::storeMatrix(matrix.thread_elements().get(),                                    \
                          metalsim::matrixAt((const T*)target, stride, origin, transposed),  \
                          place);                                                            \
  }
METALSIM_SHARED(METALSIM_MATRIX_MOVES)
#undef METALSIM_MATRIX_MOVES

// The specification has one type for all operands. Apple's compiler takes any mix of them.
template <class D, class A, class B, class C>
METALSIM_INLINE void simdgroup_multiply_accumulate(simdgroup_matrix<D, 8>& d,
                                                   simdgroup_matrix<A, 8> a,
                                                   simdgroup_matrix<B, 8> b,
                                                   simdgroup_matrix<C, 8> c, METALSIM_HERE) {
  d.thread_elements().set(
      metalsim::multiplyMatrices(a.thread_elements().get(), b.thread_elements().get(),
                                 c.thread_elements().get(), __is_same(D, half), place));
}

template <class D, class A, class B>
METALSIM_INLINE void simdgroup_multiply(simdgroup_matrix<D, 8>& d, simdgroup_matrix<A, 8> a,
                                        simdgroup_matrix<B, 8> b, METALSIM_HERE) {
  simdgroup_multiply_accumulate(d, a, b, make_filled_simdgroup_matrix<D, 8>(0), place);
}

}  // namespace metal
