// The kernels for any processor. This struct also documents what an instruction set provides.
#include "cpu/kernels/table.h"

namespace metalkv::cpu {
namespace {

struct Portable {
  using Floats = float __attribute__((vector_size(16)));
  using Ints = int32_t __attribute__((vector_size(16)));
  using Bits = uint32_t __attribute__((vector_size(16)));
  using Words = uint16_t __attribute__((vector_size(16)));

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

  // target[i] = the sum of the lanes of vectors[i], for a multiple of 4 vectors, up to 16.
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

  // A "piece" is 16 bytes of a vector. Most of what follows serves kernels/digits.h.

  // Piece i comes from `offset` in tokens[i * stride].
  static Words loadPieces(const std::byte* const* tokens, size_t /*stride*/, size_t offset) {
    return loadAs<Words>(tokens[0] + offset);
  }

  static Words repeatPiece(const void* source) { return loadAs<Words>(source); }

  // Multiplies signed words. Each lane gains two of the products in its piece, and any two will do.
  static Ints addProducts(Ints sums, Words a, Words b) {
    for (size_t i = 0; i < kLanes; i++) {
      sums[i] += static_cast<int16_t>(a[2 * i]) * static_cast<int16_t>(b[2 * i]) +
                 static_cast<int16_t>(a[2 * i + 1]) * static_cast<int16_t>(b[2 * i + 1]);
    }
    return sums;
  }

  // Lane i of each piece is the sum of that piece of four[i].
  static Ints sumPieces(const Ints* four) {
    Ints sums = {};
    for (size_t i = 0; i < 4; i++) sums[i] = four[i][0] + four[i][1] + four[i][2] + four[i][3];
    return sums;
  }

  // Fills two vectors with the first 2 * kLanes codes of `a` and of `b`, as `addWeighted` wants.
  static void pairQ8(const std::byte* a, const std::byte* b, Words* pairs) {
    for (size_t i = 0; i < 2 * kLanes; i++) {
      pairs[i / kLanes][i % kLanes * 2] = std::to_integer<uint16_t>(a[i]);
      pairs[i / kLanes][i % kLanes * 2 + 1] = std::to_integer<uint16_t>(b[i]);
    }
  }

  // `pairQ8` may leave codes out of order, if this puts the two vectors of their sums in order.
  static void sortQ8(Ints& /*first*/, Ints& /*second*/) {}

  // Like `pairQ8`, but in order. A code in a high nibble stays there, 16 times too large.
  static void pairQ4(const std::byte* a, const std::byte* b, Words* pairs) {
    for (size_t i = 0; i < 2 * kLanes; i++) {
      const std::byte nibble{static_cast<uint8_t>(i % 2 == 0 ? 0x0f : 0xf0)};
      pairs[i / kLanes][i % kLanes * 2] = std::to_integer<uint16_t>(a[i / 2] & nibble);
      pairs[i / kLanes][i % kLanes * 2 + 1] = std::to_integer<uint16_t>(b[i / 2] & nibble);
    }
  }

  // Lane i gains code i of `a` times the low word of `weights`, and that of `b` times the high one.
  static Ints addWeighted(Ints sums, Words pairs, int32_t weights) {
    return addProducts(sums, pairs, reinterpret_cast<Words>(Ints{} + weights));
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
