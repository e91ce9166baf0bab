// The kernels for x86-64 with AVX2, FMA and F16C: Haswell, Zen and later.
#include "cpu/kernels/prelude.h"

#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2,fma,f16c")
#endif

#include "cpu/kernels/table.h"

namespace metalkv::cpu {
namespace {

struct Avx2 {
  using Floats = float __attribute__((vector_size(32)));
  using Ints = int32_t __attribute__((vector_size(32)));
  using Bits = uint32_t __attribute__((vector_size(32)));
  using Words = uint16_t __attribute__((vector_size(32)));

  static constexpr const char* kName = "avx2";
  static constexpr size_t kLanes = 8;
  static constexpr size_t kRegisters = 16;
  static constexpr size_t kTileHeight = 6;
  static constexpr size_t kTileWidth = 2;

  static Floats mulAdd(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
  static Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
  static Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }

  template <class Vector>
  static Vector inRegister(Vector v) {
    asm("" : "+x"(v));
    return v;
  }

  static float largest(Floats v) {
    v = max(v, _mm256_permute2f128_ps(v, v, 1));
    v = max(v, _mm256_permute_ps(v, 0x4e));
    return max(v, _mm256_permute_ps(v, 0xb1))[0];
  }

  template <size_t kCount>
  METALKV_INLINE static void storeSums(float* target, const Floats (&v)[kCount]) {
    METALKV_UNROLL
    for (size_t i = 0; i < kCount; i += 4) {
      const Floats halves = sumPieces(&v[i]);
      _mm_storeu_ps(target + i, _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1));
    }
  }

  static Floats loadF16(const std::byte* source) {
    return _mm256_cvtph_ps(loadAs<__m128i>(source));
  }

  static Floats loadBF16(const std::byte* source) {
    return _mm256_castsi256_ps(
        _mm256_slli_epi32(_mm256_cvtepu16_epi32(loadAs<__m128i>(source)), 16));
  }

  static void storeF16(std::byte* target, Floats v) {
    storeAs(target, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
  }

  static void storeLow16(std::byte* target, Bits v) { storeAs(target, toWords(v)); }

  static void storeLow8(std::byte* target, Bits v) { _mm_storeu_si64(target, toBytes(toWords(v))); }

  static void storeLow4(std::byte* target, Bits v) {
    const __m128i pairs = _mm_maddubs_epi16(toBytes(toWords(v)), _mm_set1_epi16(0x1001));
    storeAs(target, _mm_cvtsi128_si32(toBytes(pairs)));
  }

  static Floats decodeQ8(const std::byte* source, Floats scale, Floats bias) {
    return mulAdd(_mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadu_si64(source))), scale, bias);
  }

  static Floats decodeQ4(const std::byte* source, Floats scale, Floats bias) {
    const auto packed = reinterpret_cast<Bits>(_mm256_set1_epi32(loadAs<int32_t>(source)));
    const Bits codes = (packed >> Bits{0, 4, 8, 12, 16, 20, 24, 28}) & 0xf;
    return mulAdd(_mm256_cvtepi32_ps(reinterpret_cast<__m256i>(codes)), scale, bias);
  }

  static Words loadPieces(const std::byte* const* tokens, size_t stride, size_t offset) {
    return reinterpret_cast<Words>(_mm256_set_m128i(loadAs<__m128i>(tokens[stride] + offset),
                                                    loadAs<__m128i>(tokens[0] + offset)));
  }

  static Words repeatPiece(const void* source) {
    return reinterpret_cast<Words>(_mm256_broadcastsi128_si256(loadAs<__m128i>(source)));
  }

  static Ints addProducts(Ints sums, Words a, Words b) {
    const __m256i products =
        _mm256_madd_epi16(reinterpret_cast<__m256i>(a), reinterpret_cast<__m256i>(b));
    // GCC would otherwise regroup a loop's additions, and run out of registers.
    asm("vpaddd %1, %0, %0" : "+x"(sums) : "x"(products));
    return sums;
  }

  template <class Vector>
  static Vector sumPieces(const Vector* four) {
    const auto low = reinterpret_cast<Floats>(addPairs(four[0], four[1]));
    const auto high = reinterpret_cast<Floats>(addPairs(four[2], four[3]));
    return reinterpret_cast<Vector>(_mm256_shuffle_ps(low, high, 0x88)) +
           reinterpret_cast<Vector>(_mm256_shuffle_ps(low, high, 0xdd));
  }

  static void pairQ8(const std::byte* a, const std::byte* b, Words* pairs) {
    const __m256i x = _mm256_cvtepu8_epi16(loadAs<__m128i>(a));
    const __m256i y = _mm256_cvtepu8_epi16(loadAs<__m128i>(b));
    pairs[0] = reinterpret_cast<Words>(_mm256_unpacklo_epi16(x, y));
    pairs[1] = reinterpret_cast<Words>(_mm256_unpackhi_epi16(x, y));
  }

  static void sortQ8(Ints& first, Ints& second) {
    const auto x = reinterpret_cast<__m256i>(inRegister(first));
    const auto y = reinterpret_cast<__m256i>(inRegister(second));
    first = reinterpret_cast<Ints>(_mm256_permute2x128_si256(x, y, 0x20));
    second = reinterpret_cast<Ints>(_mm256_permute2x128_si256(x, y, 0x31));
  }

  static void pairQ4(const std::byte* a, const std::byte* b, Words* pairs) {
    // In each half: 8 bytes of `a`, then 8 of `b`.
    const __m256i both = _mm256_blend_epi32(_mm256_set1_epi64x(loadAs<int64_t>(a)),
                                            _mm256_set1_epi64x(loadAs<int64_t>(b)), 0xcc);
    const Bits bytes = {0, 0, 1, 1, 2, 2, 3, 3};
    const auto nibbles = reinterpret_cast<Words>(_mm256_set1_epi64x(0x00f000f0000f000f));
    pairs[0] = pickBytes(both, bytes) & nibbles;
    pairs[1] = pickBytes(both, bytes + 4) & nibbles;
  }

  static Ints addWeighted(Ints sums, Words pairs, int32_t weights) {
    return addProducts(sums, pairs, reinterpret_cast<Words>(_mm256_set1_epi32(weights)));
  }

 private:
  // Lane i gets bytes `from[i]` and `from[i]` + 8, as two words. An index of 0x80 gives a zero.
  static Words pickBytes(__m256i both, Bits from) {
    const Bits order = from * 0x10001 + 0x80088000;
    return reinterpret_cast<Words>(_mm256_shuffle_epi8(both, reinterpret_cast<__m256i>(order)));
  }

  // In each half: {a0 + a2, a1 + a3, b0 + b2, b1 + b3}.
  template <class Vector>
  static Vector addPairs(Vector a, Vector b) {
    // A bare cast would make GCC keep a second copy of each sum throughout the loop before.
    const auto x = reinterpret_cast<Floats>(inRegister(a));
    const auto y = reinterpret_cast<Floats>(inRegister(b));
    return reinterpret_cast<Vector>(_mm256_shuffle_ps(x, y, 0x4e)) +
           reinterpret_cast<Vector>(_mm256_blend_ps(x, y, 0xcc));
  }

  static __m128i toWords(Bits v) {
    const auto lanes = reinterpret_cast<__m256i>(v);
    return _mm_packus_epi32(_mm256_castsi256_si128(lanes), _mm256_extracti128_si256(lanes, 1));
  }

  static __m128i toBytes(__m128i words) { return _mm_packus_epi16(words, words); }
};

constexpr const Kernels* kAvx2 = &kKernels<Avx2>;

}  // namespace
}  // namespace metalkv::cpu

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

const metalkv::cpu::Kernels* metalkv::cpu::avx2Kernels() {
  // Older compilers cannot ask about F16C, which came before the other two.
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? kAvx2 : nullptr;
}
#else
const metalkv::cpu::Kernels* metalkv::cpu::avx2Kernels() { return nullptr; }
#endif
