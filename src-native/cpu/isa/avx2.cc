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

  static constexpr const char* kName = "avx2";
  static constexpr size_t kLanes = 8;
  static constexpr size_t kRegisters = 16;
  static constexpr size_t kTileHeight = 6;
  static constexpr size_t kTileWidth = 2;

  static Floats mulAdd(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
  static Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
  static Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }

  static Floats inRegister(Floats v) {
    asm("" : "+x"(v));
    return v;
  }

  static float largest(Floats v) {
    v = max(v, _mm256_permute2f128_ps(v, v, 1));
    v = max(v, _mm256_permute_ps(v, 0x4e));
    return max(v, _mm256_permute_ps(v, 0xb1))[0];
  }

  static void zip(Floats a, Floats b, Floats* pair) {
    const Floats low = _mm256_unpacklo_ps(a, b);
    const Floats high = _mm256_unpackhi_ps(a, b);
    pair[0] = _mm256_permute2f128_ps(low, high, 0x20);
    pair[1] = _mm256_permute2f128_ps(low, high, 0x31);
  }

  template <size_t kCount>
  METALKV_INLINE static void storeSums(float* target, const Floats (&v)[kCount]) {
    METALKV_UNROLL
    for (size_t i = 0; i < kCount; i += 4) {
      const Floats low = addPairs(v[i], v[i + 1]);
      const Floats high = addPairs(v[i + 2], v[i + 3]);
      const Floats halves = _mm256_shuffle_ps(low, high, 0x88) + _mm256_shuffle_ps(low, high, 0xdd);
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

 private:
  // In each half: {a0 + a2, a1 + a3, b0 + b2, b1 + b3}.
  static Floats addPairs(Floats a, Floats b) {
    return _mm256_shuffle_ps(a, b, 0x4e) + _mm256_blend_ps(a, b, 0xcc);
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
