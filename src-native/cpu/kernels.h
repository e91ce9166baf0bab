// The inner loops, as a table for each instruction set. Everything above them is compiled once.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/format.h"
#include "cpu/scalar.h"

namespace metalkv::cpu {

constexpr uint32_t kMaxLanes = 16;     // floats in the widest vector
constexpr uint32_t kMaxTileRows = 32;  // the largest `Kernels::tileRows`
constexpr uint32_t kBandRows = 4;      // the most query heads that share one pass over a head

// One head's vectors in a run of tokens, where they are stored.
struct HeadView {
  // The start of each token. `kMaxLanes` entries past `count` are readable, and point to tokens.
  const std::byte* const* tokens = nullptr;
  uint64_t offset = 0;  // from there to the head's values or codes
  uint32_t count = 0;
  uint32_t dim = 0;  // a multiple of `Kernels::lanes`

  // If quantized: group g of token t is affines[t * affineStride + g].
  const Affine* affines = nullptr;
  uint32_t affineStride = 0;
  uint32_t groupSize = 0;

  // Memory that is wanted soon. A kernel prefetches as many bytes of it as it reads of the head.
  const std::byte* ahead = nullptr;
};

// The running softmax of a band of rows. Lane i belongs to row i % rows.
struct alignas(64) BandSoftmax {
  std::array<float, kMaxLanes> base;   // weights are 2^(score - base); equal in a row's lanes
  std::array<float, kMaxLanes> total;  // a row's lanes add up to the sum of its weights
};

// Attention of 1, 2 or 4 rows straight from the stored bytes. Scores and weights are [token][row].
// Queries and sums are [dim / lanes][row][lanes].
struct BandKernels {
  using Score = void (*)(const HeadView& keys, const float* queries, float* scores);
  using Gather = void (*)(const HeadView& values, const float* weights, float* sums);

  // By DType. `score` may write the scores of up to `kMaxLanes` tokens too many.
  std::array<Score, 6> score;
  std::array<Gather, 6> gather;

  // Turns scores into weights, and scales `sums` down if the softmax's base has to rise.
  void (*weigh)(float* scores, uint32_t tokens, BandSoftmax& softmax, float* sums, uint32_t dim);
};

// Unpacked vectors, one for each token.
struct Matrix {
  const float* data = nullptr;
  uint32_t stride = 0;
  uint32_t tokens = 0;
  uint32_t dim = 0;
};

// The running softmax of a tile of rows.
struct alignas(64) TileSoftmax {
  std::array<float, kMaxTileRows> base;
  std::array<float, kMaxTileRows> total;
  std::array<float, kMaxTileRows> decay;  // what the last rise of `base` does to earlier weights
};

// Row r of a tile sees the tokens from first[r] to before end[r].
struct alignas(64) TileMask {
  std::array<int32_t, kMaxTileRows> first;
  std::array<int32_t, kMaxTileRows> end;
};

// Attention of `tileRows` rows as matrix products. Each row has a lane to itself: scores and
// weights are [token][row], and queries and sums are [dim][row].
struct TileKernels {
  void (*score)(const Matrix& keys, const float* queries, float* scores);

  // Turns scores into weights. Without a mask, every row sees every token.
  void (*weigh)(float* scores, uint32_t tokens, const TileMask* mask, TileSoftmax& softmax);

  // sums = sums * decay + weights . values. If `masked`, values of weight 0 are left out.
  void (*gather)(const Matrix& values, const float* weights, const float* decay, bool masked,
                 float* sums);

  // Adds to each token's total the sum over the first `rows` rows of weight * max(0, score).
  void (*addRectified)(const float* scores, uint32_t tokens, const float* weights, uint32_t rows,
                       float* totals);

  // target[column][row] = source[row][column] * factor
  void (*transpose)(const float* source, uint32_t sourceStride, uint32_t rows, uint32_t columns,
                    float factor, float* target, uint32_t targetStride);
};

struct Kernels {
  using Convert = void (*)(const std::byte* source, std::byte* target, uint64_t count);

  const char* name;
  uint32_t lanes;
  uint32_t tileRows;

  std::array<std::array<Convert, 3>, 3> converters;  // by source, then target

  // `count` is a multiple of the format's group size.
  void (*quantize)(const Format& format, const float* values, uint32_t count, std::byte* codes,
                   Affine* affines);
  void (*dequantize)(const Format& format, const std::byte* codes, const Affine* affines,
                     uint32_t count, float* values);

  // score = cap * tanh(score / cap), for `count` rounded up to whole vectors.
  void (*softcap)(float* scores, uint32_t count, float cap);

  std::array<BandKernels, 3> bands;  // by rows / 2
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

// The fastest table, or the one that METAL_KV_CPU_ISA names. Throws if that one is not available.
const Kernels& chooseKernels();

}  // namespace metalkv::cpu
