// The kernels for arm64, where every processor has NEON.
#include "cpu/kernels/prelude.h"

#ifdef __aarch64__
#include <arm_neon.h>

#include "cpu/kernels/table.h"

namespace metalkv::cpu {
namespace {

struct Neon {
  using Floats = float32x4_t;
  using Ints = int32x4_t;
  using Bits = uint32x4_t;
  using Words = uint16x8_t;

  static constexpr const char* kName = "neon";
  static constexpr size_t kLanes = 4;
  static constexpr size_t kRegisters = 32;
  static constexpr size_t kTileHeight = 4;
  static constexpr size_t kTileWidth = 4;

  static Floats mulAdd(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
  static Floats inRegister(Floats v) { return v; }
  static Floats max(Floats a, Floats b) { return vmaxq_f32(a, b); }
  static Floats min(Floats a, Floats b) { return vminq_f32(a, b); }
  static float largest(Floats v) { return vmaxnmvq_f32(v); }

  template <size_t kCount>
  METALKV_INLINE static void storeSums(float* target, const Floats (&v)[kCount]) {
    METALKV_UNROLL
    for (size_t i = 0; i < kCount; i += 4) {
      vst1q_f32(target + i, vpaddq_f32(vpaddq_f32(v[i], v[i + 1]), vpaddq_f32(v[i + 2], v[i + 3])));
    }
  }

  static Floats loadF16(const std::byte* source) {
    return vcvt_f32_f16(vreinterpret_f16_u16(loadAs<uint16x4_t>(source)));
  }

  static Floats loadBF16(const std::byte* source) {
    return vreinterpretq_f32_u32(vshll_n_u16(loadAs<uint16x4_t>(source), 16));
  }

  static void storeF16(std::byte* target, Floats v) {
    storeAs(target, vreinterpret_u16_f16(vcvt_f16_f32(v)));
  }

  static void storeLow16(std::byte* target, Bits v) { storeAs(target, vmovn_u32(v)); }

  static void storeLow8(std::byte* target, Bits v) {
    storeAs<uint32_t>(target, vaddvq_u32(vshlq_u32(v, Ints{0, 8, 16, 24})));
  }

  static void storeLow4(std::byte* target, Bits v) {
    storeAs<uint16_t>(target, vaddvq_u32(vshlq_u32(v, Ints{0, 4, 8, 12})));
  }

  static Floats decodeQ8(const std::byte* source, Floats scale, Floats bias) {
    const Bits packed = {loadAs<uint32_t>(source), 0, 0, 0};
    const Bits spread = {0xffffff00, 0xffffff01, 0xffffff02, 0xffffff03};  // 0xff selects a zero
    const uint8x16_t codes = vqtbl1q_u8(vreinterpretq_u8_u32(packed), vreinterpretq_u8_u32(spread));
    return mulAdd(vcvtq_f32_u32(vreinterpretq_u32_u8(codes)), scale, bias);
  }

  static Floats decodeQ4(const std::byte* source, Floats scale, Floats bias) {
    // Each code stays where it is, in a carrier in which its lowest bit is worth 1.
    const Bits packed = vreinterpretq_u32_u16(vdupq_n_u16(loadAs<uint16_t>(source)));
    const Floats carrier = {0x1p23F, 0x1p19F, 0x1p15F, 0x1p11F};
    const Floats carried =
        vbslq_f32(Bits{0xf, 0xf0, 0xf00, 0xf000}, vreinterpretq_f32_u32(packed), carrier);
    return mulAdd(carried - carrier, scale, bias);
  }

  static Words loadPieces(const std::byte* const* tokens, size_t /*stride*/, size_t offset) {
    return loadAs<Words>(tokens[0] + offset);
  }

  static Words repeatPiece(const void* source) { return loadAs<Words>(source); }

  static Ints addProducts(Ints sums, Words a, Words b) {
    const int16x8_t x = vreinterpretq_s16_u16(a);
    const int16x8_t y = vreinterpretq_s16_u16(b);
    return vmlal_high_s16(vmlal_s16(sums, vget_low_s16(x), vget_low_s16(y)), x, y);
  }

  static Ints sumPieces(const Ints* four) {
    return vpaddq_s32(vpaddq_s32(four[0], four[1]), vpaddq_s32(four[2], four[3]));
  }

  // A vector has four codes of `a` in its low half, and four of `b` in its high one.
  static void pairQ8(const std::byte* a, const std::byte* b, Words* pairs) {
    const uint32x2x2_t fours = vzip_u32(loadAs<uint32x2_t>(a), loadAs<uint32x2_t>(b));
    pairs[0] = vmovl_u8(vreinterpret_u8_u32(fours.val[0]));
    pairs[1] = vmovl_u8(vreinterpret_u8_u32(fours.val[1]));
  }

  static void sortQ8(Ints& /*first*/, Ints& /*second*/) {}

  static void pairQ4(const std::byte* a, const std::byte* b, Words* pairs) {
    const uint8x16_t both =
        vreinterpretq_u8_u32(Bits{loadAs<uint32_t>(a), loadAs<uint32_t>(b), 0, 0});
    const Words bytes = {0, 0, 1, 1, 4, 4, 5, 5};
    const Words nibbles = {15, 240, 15, 240, 15, 240, 15, 240};
    pairs[0] = vreinterpretq_u16_u8(vqtbl1q_u8(both, vreinterpretq_u8_u16(bytes))) & nibbles;
    pairs[1] = vreinterpretq_u16_u8(vqtbl1q_u8(both, vreinterpretq_u8_u16(bytes + 2))) & nibbles;
  }

  static Ints addWeighted(Ints sums, Words pairs, int32_t weights) {
    const int16x8_t codes = vreinterpretq_s16_u16(pairs);
    const int16x4_t words = vreinterpret_s16_s32(vdup_n_s32(weights));
    return vmlal_high_lane_s16(vmlal_lane_s16(sums, vget_low_s16(codes), words, 0), codes, words,
                               1);
  }
};

}  // namespace

const Kernels* neonKernels() { return &kKernels<Neon>; }

}  // namespace metalkv::cpu
#else
const metalkv::cpu::Kernels* metalkv::cpu::neonKernels() { return nullptr; }
#endif
