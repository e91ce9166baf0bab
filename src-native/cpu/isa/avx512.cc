// The kernels for x86-64 with AVX-512, VBMI and VNNI: Ice Lake, Zen 4 and later.
#include "cpu/kernels/prelude.h"

#ifdef __x86_64__
#ifndef __clang__
// GCC 12 warns about the placeholder operands inside its own intrinsics (GCC bug 105593).
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(                                                                     \
    __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vbmi,avx512vnni,fma,f16c"))), \
    apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,avx512vbmi,avx512vnni,fma,f16c")
#endif

#include "cpu/kernels/table.h"

namespace metalkv::cpu {
namespace {

struct Avx512 {
  using Floats = float __attribute__((vector_size(64)));
  using Ints = int32_t __attribute__((vector_size(64)));
  using Bits = uint32_t __attribute__((vector_size(64)));
  using Words = uint16_t __attribute__((vector_size(64)));

  static constexpr const char* kName = "avx512";
  static constexpr size_t kLanes = 16;
  static constexpr size_t kRegisters = 32;
  static constexpr size_t kTileHeight = 8;
  static constexpr size_t kTileWidth = 2;

  static Floats mulAdd(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
  static Floats inRegister(Floats v) { return v; }
  static Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
  static Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }
  static float largest(Floats v) { return _mm512_reduce_max_ps(v); }

  template <size_t kCount>
  METALKV_INLINE static void storeSums(float* target, const Floats (&v)[kCount]) {
    Floats fours[4];
    METALKV_UNROLL
    for (size_t i = 0; i < 4; i++) fours[i] = sumPieces(&v[i * 4 % kCount]);
    const Floats sums =
        addQuarters(addQuarters(fours[0], fours[1]), addQuarters(fours[2], fours[3]));
    std::memcpy(target, &sums, kCount * sizeof(float));
  }

  static Floats loadF16(const std::byte* source) { return _mm512_cvtph_ps(loadHalf(source)); }

  static Floats loadBF16(const std::byte* source) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(loadHalf(source)), 16));
  }

  static void storeF16(std::byte* target, Floats v) {
    _mm256_storeu_epi16(target, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
  }

  static void storeLow16(std::byte* target, Bits v) {
    _mm256_storeu_epi16(target, _mm512_cvtepi32_epi16(reinterpret_cast<__m512i>(v)));
  }

  static void storeLow8(std::byte* target, Bits v) {
    storeAs(target, _mm512_cvtepi32_epi8(reinterpret_cast<__m512i>(v)));
  }

  static void storeLow4(std::byte* target, Bits v) {
    const auto pairs = reinterpret_cast<__m512i>(v);
    _mm_storeu_si64(target, _mm512_cvtepi64_epi8(pairs | _mm512_srli_epi64(pairs, 28)));
  }

  static Floats decodeQ8(const std::byte* source, Floats scale, Floats bias) {
    return mulAdd(_mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(loadAs<__m128i>(source))), scale, bias);
  }

  static Floats decodeQ4(const std::byte* source, Floats scale, Floats bias) {
    // A group has only 16 values, so they fit a register, and codes look them up.
    const Floats values =
        mulAdd(Floats{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}, scale, bias);
    const Bits shifts = laneNumbers() * 4;
    const __m512i packed = _mm512_set1_epi64(loadAs<int64_t>(source));
    return _mm512_permutexvar_ps(
        _mm512_multishift_epi64_epi8(reinterpret_cast<__m512i>(shifts), packed), values);
  }

  static Words loadPieces(const std::byte* const* tokens, size_t stride, size_t offset) {
    // Merging a load needs no shuffle unit, which inserting it would.
    __m512i pieces = _mm512_broadcast_i32x4(loadAs<__m128i>(tokens[0] + offset));
    METALKV_UNROLL
    for (size_t i = 1; i < 4; i++) {
      pieces = _mm512_mask_broadcast_i32x4(pieces, 0xf << (4 * i),
                                           loadAs<__m128i>(tokens[i * stride] + offset));
    }
    return reinterpret_cast<Words>(pieces);
  }

  static Words repeatPiece(const void* source) {
    return reinterpret_cast<Words>(_mm512_broadcast_i32x4(loadAs<__m128i>(source)));
  }

  static Ints addProducts(Ints sums, Words a, Words b) {
    return reinterpret_cast<Ints>(_mm512_dpwssd_epi32(reinterpret_cast<__m512i>(sums),
                                                      reinterpret_cast<__m512i>(a),
                                                      reinterpret_cast<__m512i>(b)));
  }

  template <class Vector>
  static Vector sumPieces(const Vector* four) {
    const auto low = reinterpret_cast<Floats>(addPairs(four[0], four[1]));
    const auto high = reinterpret_cast<Floats>(addPairs(four[2], four[3]));
    return reinterpret_cast<Vector>(_mm512_shuffle_ps(low, high, 0x88)) +
           reinterpret_cast<Vector>(_mm512_shuffle_ps(low, high, 0xdd));
  }

  static void pairQ8(const std::byte* a, const std::byte* b, Words* pairs) {
    const __m512i both = _mm512_inserti64x4(_mm512_castsi256_si512(loadHalf(a)), loadHalf(b), 1);
    pairs[0] = pickBytes(both, laneNumbers());
    pairs[1] = pickBytes(both, laneNumbers() + 16);
  }

  static void sortQ8(Ints& /*first*/, Ints& /*second*/) {}

  static void pairQ4(const std::byte* a, const std::byte* b, Words* pairs) {
    const __m512i both = _mm512_mask_broadcast_i32x4(_mm512_broadcast_i32x4(loadAs<__m128i>(a)),
                                                     0xff00, loadAs<__m128i>(b));
    const auto nibbles = reinterpret_cast<Words>(_mm512_set1_epi64(0x00f000f0000f000f));
    pairs[0] = pickBytes(both, laneNumbers() / 2) & nibbles;
    pairs[1] = pickBytes(both, laneNumbers() / 2 + 8) & nibbles;
  }

  static Ints addWeighted(Ints sums, Words pairs, int32_t weights) {
    return addProducts(sums, pairs, reinterpret_cast<Words>(_mm512_set1_epi32(weights)));
  }

 private:
  static Bits laneNumbers() { return Bits{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}; }

  // Lane i gets byte `from[i]` of each half of `both`, as two words.
  static Words pickBytes(__m512i both, Bits from) {
    const auto order = reinterpret_cast<__m512i>(from * 0x10001 + (32 << 16));
    return reinterpret_cast<Words>(_mm512_maskz_permutexvar_epi8(0x5555555555555555, order, both));
  }

  static __m256i loadHalf(const std::byte* source) {
    return _mm256_loadu_si256(reinterpret_cast<const __m256i_u*>(source));
  }

  // In each quarter: {a0 + a2, a1 + a3, b0 + b2, b1 + b3}.
  template <class Vector>
  static Vector addPairs(Vector a, Vector b) {
    const auto x = reinterpret_cast<Floats>(a);
    const auto y = reinterpret_cast<Floats>(b);
    return reinterpret_cast<Vector>(_mm512_shuffle_ps(x, y, 0x4e)) +
           reinterpret_cast<Vector>(_mm512_mask_blend_ps(0xcccc, x, y));
  }

  // By quarters: {a0 + a1, a2 + a3, b0 + b1, b2 + b3}.
  static Floats addQuarters(Floats a, Floats b) {
    return _mm512_shuffle_f32x4(a, b, 0x88) + _mm512_shuffle_f32x4(a, b, 0xdd);
  }
};

constexpr const Kernels* kAvx512 = &kKernels<Avx512>;

}  // namespace
}  // namespace metalkv::cpu

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

const metalkv::cpu::Kernels* metalkv::cpu::avx512Kernels() {
  const bool supported = __builtin_cpu_supports("avx512vbmi") &&
                         __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                         __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
  return supported ? kAvx512 : nullptr;
}
#else
const metalkv::cpu::Kernels* metalkv::cpu::avx512Kernels() { return nullptr; }
#endif
