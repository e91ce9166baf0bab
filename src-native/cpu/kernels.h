// The inner loops, as a table for each instruction set. Everything above them is compiled once.
// A "member" of a band or a tile is one query head of one query.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "core/format.h"
#include "cpu/lookahead.h"
#include "cpu/scalar.h"

namespace metalkv::cpu {

constexpr uint32_t kMaxLanes = 16;        // floats in the widest vector
constexpr uint32_t kMaxTileMembers = 32;  // the largest `Kernels::tileMembers`
constexpr uint32_t kMaxBandMembers = 4;   // the most query heads that share one pass over a head
constexpr uint32_t kBlockTokens = 96;     // the most tokens that are weighed together
constexpr uint32_t kSpareTokens = 32;  // kernels work in whole steps, of at most this many tokens

// A band's scores and softmax leave room for this many members, which divides every vector.
constexpr uint32_t slotsOf(uint32_t members) { return members == 3 ? 4 : members; }

// Quantized codes are multiplied with 16-bit integers. A float becomes two of those, its "digits":
// the first is the float rounded, and the second is what that left out, which is seldom needed.
constexpr size_t kDigits = 2;

// What turns the integer products of one group into scores:
//   scale * (products * step + perScale) + bias * perBias
// Lane i of each belongs to member i % slots.
struct QueryFactors {
  std::array<float, 4> step;
  std::array<float, 4> perScale;
  std::array<float, 4> perBias;
};

// Heads of one query that read the same KV head.
struct alignas(64) Band {
  // The running softmax, in which lane i belongs to member i % slots.
  std::array<float, kMaxLanes> base;   // weights are 2^(score - base); equal in a member's lanes
  std::array<float, kMaxLanes> total;  // a member's lanes add up to the sum of its weights
  std::array<float, kMaxLanes> peaks;  // the largest weights of the latest block

  // By plane, [token][slot]. Those of plane 0 become the weights, with zeros for spare tokens.
  std::array<std::array<float, size_t{kBlockTokens + kSpareTokens} * kMaxBandMembers>, 2> scores;

  // [dim / lanes][member][lanes]
  std::array<float*, 2> queries;  // by plane
  float* sums;

  // For quantized keys, what `BandKernels::round` makes of the queries.
  int16_t* digits;        // [digit][dim / 8][member][8], in the order that the kernel reads codes
  QueryFactors* factors;  // [digit][group]

  bool seesFew;  // too few tokens for rounding errors to average out, so both digits always count
  size_t head;   // counted from the first head of a `PlaneView`
};

// Some heads of some tokens of one plane, where they are stored.
struct PlaneView {
  static constexpr size_t kAffineStride = kBlockTokens + kSpareTokens;

  // The start of each token, with `kSpareTokens` more that are readable.
  const std::byte* const* tokens = nullptr;
  size_t offset = 0;  // from there to the values or codes of the first head
  size_t dim = 0;     // a multiple of `Kernels::lanes`
  size_t plane = 0;
  size_t count = 0;
  size_t first = 0;  // the place of the first token among a band's scores

  // If quantized: [head][group][scales, then biases][kAffineStride], with zeros after the last
  // token up to a multiple of `kSpareTokens`.
  const float* affines = nullptr;
  size_t groupSize = 0;

  // The kernel prefetches this many bytes as it goes.
  Lookahead* ahead = nullptr;
  size_t aheadBytes = 0;
};

// Attention of bands of equal height, straight from the stored bytes.
struct BandKernels {
  using Pass = void (*)(const PlaneView& view, std::span<Band> bands);

  // By DType.
  std::array<Pass, 6> score;   // from queries to scores
  std::array<Pass, 6> gather;  // from weights to sums

  // Turns a band's queries into digits and factors for quantized keys, and uses the queries up.
  void (*round)(const Format& keys, Band& band);

  // Turns scores into weights, and scales the sums down if the softmax's base has to rise.
  void (*weigh)(std::span<Band> bands, size_t tokens, size_t dim);
};

// Equal pieces of some tokens, which are wanted soon. A matrix product prefetches a few of them
// whenever it begins some lines of its result.
struct Wanted {
  std::span<const std::byte* const> tokens;
  size_t offset = 0;
  size_t bytes = 0;
};

// Unpacked vectors, one for each token.
struct Matrix {
  const float* data = nullptr;
  size_t stride = 0;
  size_t tokens = 0;
  size_t dim = 0;
};

constexpr uint32_t kRectifyTokens = 4;

// The running softmax of a tile of members.
struct alignas(64) TileSoftmax {
  std::array<float, kMaxTileMembers> base;
  std::array<float, kMaxTileMembers> total;
  std::array<float, kMaxTileMembers> decay;  // what the last rise of `base` does to earlier weights
};

// Attention of `tileMembers` members as matrix products. Each member has a lane to itself: scores
// and weights are [token][member], and queries and sums are [dim][member].
struct TileKernels {
  void (*score)(const Matrix& keys, const float* queries, float* scores, const Wanted& wanted);

  // Member m sees token t if bit m of mask[t] is set. Its other scores become -infinity.
  void (*hide)(float* scores, const uint32_t* mask, uint32_t tokens);

  // Turns scores into weights.
  void (*weigh)(float* scores, uint32_t tokens, TileSoftmax& softmax);

  // sums = sums * decay + weights . values. If `guarded`, values of weight 0 are left out.
  void (*gather)(const Matrix& values, const float* weights, const float* decay, bool guarded,
                 float* sums, const Wanted& wanted);

  // Adds to each token's total the sum over the first `members` members of weight * max(0, score).
  // It works in whole steps of `kRectifyTokens`.
  void (*addRectified)(const float* scores, uint32_t tokens, const float* weights, uint32_t members,
                       float* totals);

  // Whether no value is infinite or NaN.
  bool (*isFinite)(const Matrix& values);

  // target[column][line] = source[line][column] * factor
  void (*transpose)(const float* source, size_t sourceStride, size_t lines, size_t columns,
                    float factor, float* target, size_t targetStride);
};

// How RoPE turns the first `count` values of a run: each becomes itself * cosine + partner * sine.
// If they are interleaved, partners are neighbours. If not, the partners are the next `count`
// values, which turn too, with the opposite sines.
struct TurnFactors {
  const float* cosines;  // both are readable up to a whole vector
  const float* sines;
  size_t count;
  bool interleaved;
};

// All work in place.
struct RotationKernels {
  // The Hadamard rotation of whole blocks of 32, 64, 128 or 256 values.
  void (*rotate)(float* values, size_t count, uint32_t block);

  // NaN and tiny values become +0, and the rest are clamped to the limit. Whole vectors only.
  void (*clean)(float* values, size_t count, float limit);

  // By float type. Turns a run of values in each of `heads` heads, which are `stride` bytes apart.
  using Turn = void (*)(const TurnFactors& factors, std::byte* values, size_t heads, size_t stride);
  std::array<Turn, 3> turn;
};

struct Kernels {
  using Convert = void (*)(const std::byte* source, std::byte* target, uint64_t count);

  const char* name;
  uint32_t lanes;
  uint32_t tileMembers;

  std::array<std::array<Convert, 3>, 3> converters;  // by source, then target

  // By float type. Converts `count` values at `offset` in each token to a line of f32.
  using Widen = void (*)(std::span<const std::byte* const> tokens, size_t offset, size_t count,
                         float* target, size_t stride);
  std::array<Widen, 3> widen;

  RotationKernels rotation;

  // `count` is a multiple of the format's group size.
  void (*quantize)(const Format& format, const float* values, uint32_t count, std::byte* codes,
                   Affine* affines);
  void (*dequantize)(const Format& format, const std::byte* codes, const Affine* affines,
                     uint32_t count, float* values);

  // score = cap * tanh(score / cap), for `count` rounded up to whole vectors.
  void (*softcap)(float* scores, uint32_t count, float cap);

  std::array<BandKernels, kMaxBandMembers> bands;  // by members - 1
  TileKernels tile;

  // Between float types, or between equal types.
  void convert(const void* source, DType from, void* target, DType to, uint64_t count) const {
    if (from == to) {
      std::memcpy(target, source, count * bytesOf(from));
    } else {
      converters[static_cast<size_t>(from)][static_cast<size_t>(to)](
          static_cast<const std::byte*>(source), static_cast<std::byte*>(target), count);
    }
  }
};

// Each is null unless this processor runs it.
const Kernels* avx512Kernels();
const Kernels* avx2Kernels();
const Kernels* neonKernels();
const Kernels* portableKernels();

// The tables that this processor runs, fastest first.
std::vector<const Kernels*> availableKernels();

inline const Kernels& fastestKernels() {
  static const Kernels& kernels = *availableKernels().front();
  return kernels;
}

// The fastest table, or the one that METAL_KV_CPU_ISA names. Throws if that one is not available.
const Kernels& chooseKernels();

}  // namespace metalkv::cpu
