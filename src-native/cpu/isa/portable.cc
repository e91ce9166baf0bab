// The kernels for any processor. This struct also documents what an instruction set provides.
#include "cpu/kernels/table.h"

namespace metalkv::cpu {
namespace {

struct Portable {
  using Floats = float __attribute__((vector_size(16)));
  using Ints = int32_t __attribute__((vector_size(16)));
  using Bits = uint32_t __attribute__((vector_size(16)));

  static constexpr const char* kName = "portable";
  static constexpr size_t kLanes = 4;
  static constexpr size_t kRegisters = 16;
  // A matrix product keeps kTileHeight * kTileWidth vectors in registers.
  static constexpr size_t kTileHeight = 4;
  static constexpr size_t kTileWidth = 2;

  // Fused where that is faster.
  static Floats mulAdd(Floats a, Floats b, Floats c) { return a * b + c; }

  // Keeps the compiler from loading a value again for each use.
  static Floats inRegister(Floats v) { return v; }

  // Where `b` is NaN these give NaN. Where only `a` is, they give `b` or NaN.
  static Floats max(Floats a, Floats b) { return a > b ? a : b; }
  static Floats min(Floats a, Floats b) { return a < b ? a : b; }

  static float largest(Floats v) { return std::max({v[0], v[1], v[2], v[3]}); }

  // Takes lanes from `a` and `b` in turn.
  static void zip(Floats a, Floats b, Floats* pair) {
    pair[0] = Floats{a[0], b[0], a[1], b[1]};
    pair[1] = Floats{a[2], b[2], a[3], b[3]};
  }

  // target[i] = the sum of the lanes of vectors[i], for 4, 8 or 16 vectors.
  template <size_t kCount>
  static void storeSums(float* target, const Floats (&vectors)[kCount]) {
    for (const Floats& v : vectors) *target++ = (v[0] + v[2]) + (v[1] + v[3]);
  }

  // Loads and stores need no alignment, and touch only the bytes of their `kLanes` elements.
  static Floats loadF16(const std::byte* source) {
    const auto halves = loadAs<std::array<uint16_t, kLanes>>(source);
    return Floats{fromF16(halves[0]), fromF16(halves[1]), fromF16(halves[2]), fromF16(halves[3])};
  }

  static Floats loadBF16(const std::byte* source) {
    const auto halves = loadAs<std::array<uint16_t, kLanes>>(source);
    return reinterpret_cast<Floats>(Bits{halves[0], halves[1], halves[2], halves[3]} << 16);
  }

  static void storeF16(std::byte* target, Floats v) {
    storeLow16(target, Bits{toF16(v[0]), toF16(v[1]), toF16(v[2]), toF16(v[3])});
  }

  // These three pack lanes whose values fit in 16, 8 and 4 bits.
  static void storeLow16(std::byte* target, Bits v) {
    for (size_t i = 0; i < kLanes; i++) storeAs<uint16_t>(target + 2 * i, v[i]);
  }

  static void storeLow8(std::byte* target, Bits v) {
    for (size_t i = 0; i < kLanes; i++) storeAs<uint8_t>(target + i, v[i]);
  }

  static void storeLow4(std::byte* target, Bits v) {
    storeAs<uint16_t>(target, v[0] | v[1] << 4 | v[2] << 8 | v[3] << 12);
  }

  // code * scale + bias, rounded once. All lanes of `scale` are equal, as are those of `bias`.
  static Floats decodeQ8(const std::byte* source, Floats scale, Floats bias) {
    return decode(loadAs<uint32_t>(source), 8, scale[0], bias[0]);
  }

  static Floats decodeQ4(const std::byte* source, Floats scale, Floats bias) {
    return decode(loadAs<uint16_t>(source), 4, scale[0], bias[0]);
  }

 private:
  static Floats decode(uint32_t codes, uint32_t bits, float scale, float bias) {
    Floats values = {};
    for (size_t i = 0; i < kLanes; i++, codes >>= bits) {
      values[i] = std::fma(static_cast<float>(codes & ((1U << bits) - 1)), scale, bias);
    }
    return values;
  }
};

}  // namespace

const Kernels* portableKernels() { return &kKernels<Portable>; }

}  // namespace metalkv::cpu
