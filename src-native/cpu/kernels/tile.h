// Attention of many rows as two matrix products, with one row in each lane. Keys and values are
// only ever broadcast, so they need no transposing, and the softmax never crosses lanes.
#pragma once

#include "cpu/kernels/vector.h"

namespace metalkv::cpu {

template <class Isa>
constexpr size_t kTileRows = Isa::kTileWidth * Isa::kLanes;

enum class Product : uint8_t {
  Scores,  // result[token] = the sum over d of matrix[token][d] * tile[d]
  Values,  // result[d] = result[d] * decay + the sum over tokens of matrix[token][d] * tile[token]
  MaskedValues,  // the same, but a weight of 0 hides even a value that is not finite
};

// `kHeight` lines of the result from line `first`, held in registers from start to end.
template <class Isa, Product kProduct, size_t kHeight>
METALKV_INLINE void multiplyLines(const Matrix& matrix, size_t first, const float* tile,
                                  const float* decay, float* result) {
  constexpr bool kScores = kProduct == Product::Scores;
  constexpr size_t kWidth = Isa::kTileWidth;
  const size_t lineStride = kScores ? matrix.stride : 1;
  const size_t termStride = kScores ? 1 : matrix.stride;
  const float* factors = matrix.data + first * lineStride;
  const float* const end = tile + (kScores ? matrix.dim : matrix.tokens) * kTileRows<Isa>;
  result += first * kTileRows<Isa>;

  Vec<Isa> sums[kHeight * kWidth] = {};
  do {
    METALKV_UNROLL
    for (size_t i = 0; i < kHeight * kWidth; i++) {
      const Vec<Isa> rows = load<Isa>(tile + i % kWidth * Isa::kLanes);
      const Vec<Isa> sum = Isa::mulAdd(rows, splat<Isa>(factors[i / kWidth * lineStride]), sums[i]);
      if constexpr (kProduct == Product::MaskedValues) {
        sums[i] = rows == 0 ? sums[i] : sum;
      } else {
        sums[i] = sum;
      }
    }
    factors += termStride;
    tile += kTileRows<Isa>;
  } while (tile < end);

  METALKV_UNROLL
  for (size_t i = 0; i < kHeight * kWidth; i++) {
    Vec<Isa>& target = vectorAt<Isa>(result + i * Isa::kLanes);
    if constexpr (kScores) {
      target = sums[i];
    } else {
      target = Isa::mulAdd(target, load<Isa>(decay + i % kWidth * Isa::kLanes), sums[i]);
    }
  }
}

template <class Isa, Product kProduct, size_t kHeight = Isa::kTileHeight>
void multiply(const Matrix& matrix, const float* tile, const float* decay, float* result,
              size_t first = 0) {
  const size_t lines = kProduct == Product::Scores ? matrix.tokens : matrix.dim;
  for (; first + kHeight <= lines; first += kHeight) {
    multiplyLines<Isa, kProduct, kHeight>(matrix, first, tile, decay, result);
  }
  if constexpr (kHeight > 1) {
    if (first < lines)
      multiply<Isa, kProduct, (kHeight > 4 ? 4 : kHeight / 2)>(matrix, tile, decay, result, first);
  }
}

template <class Isa>
void scoreTile(const Matrix& keys, const float* queries, float* scores) {
  multiply<Isa, Product::Scores>(keys, queries, nullptr, scores);
}

template <class Isa>
void gatherTile(const Matrix& values, const float* weights, const float* decay, bool masked,
                float* sums) {
  if (masked) {
    multiply<Isa, Product::MaskedValues, 4>(values, weights, decay, sums);
  } else {
    multiply<Isa, Product::Values>(values, weights, decay, sums);
  }
}

template <class Isa>
void hideMasked(float* scores, uint32_t tokens, const TileMask& mask) {
  for (size_t row = 0; row < kTileRows<Isa>; row += Isa::kLanes) {
    const auto first = loadInts<Isa>(&mask.first[row]);
    const auto end = loadInts<Isa>(&mask.end[row]);
    for (int32_t t = 0; t < static_cast<int32_t>(tokens); t++) {
      Vec<Isa>& score = vectorAt<Isa>(scores + t * kTileRows<Isa> + row);
      score = t < first ? splat<Isa>(-kInfinity) : score;
      score = t < end ? score : splat<Isa>(-kInfinity);
    }
  }
}

template <class Isa>
void weighTile(float* scores, uint32_t tokens, const TileMask* mask, TileSoftmax& softmax) {
  if (mask) hideMasked<Isa>(scores, tokens, *mask);
  for (size_t row = 0; row < kTileRows<Isa>; row += Isa::kLanes) {
    Vec<Isa>& base = vectorAt<Isa>(&softmax.base[row]);
    Vec<Isa> peak = base;
    for (size_t t = 0; t < tokens; t++)
      peak = Isa::max(load<Isa>(scores + t * kTileRows<Isa> + row), peak);

    Vec<Isa> added = {};
    for (size_t t = 0; t < tokens; t++) {
      Vec<Isa>& score = vectorAt<Isa>(scores + t * kTileRows<Isa> + row);
      score = powerOfTwo<Isa>(score - peak);
      added += score;
    }
    const Vec<Isa> decay = powerOfTwo<Isa>(base - peak);
    Vec<Isa>& total = vectorAt<Isa>(&softmax.total[row]);
    total = Isa::mulAdd(total, decay, added);
    vectorAt<Isa>(&softmax.decay[row]) = decay;
    base = peak;
  }
}

template <class Isa>
void addRectified(const float* scores, uint32_t tokens, const float* weights, uint32_t rows,
                  float* totals) {
  constexpr size_t kTokens = 4;
  typename Isa::Ints lane = {};
  for (size_t i = 0; i < Isa::kLanes; i++) lane[i] = static_cast<int32_t>(i);

  for (size_t first = 0; first < tokens; first += kTokens) {
    Vec<Isa> sums[kTokens] = {};
    for (size_t row = 0; row < rows; row += Isa::kLanes) {
      const auto isReal = lane < static_cast<int32_t>(rows - row);
      METALKV_UNROLL
      for (size_t t = 0; t < kTokens; t++) {
        const Vec<Isa> score = load<Isa>(scores + (first + t) * kTileRows<Isa> + row);
        const Vec<Isa> sum =
            Isa::mulAdd(Isa::max(Vec<Isa>{}, score), load<Isa>(weights + row), sums[t]);
        sums[t] = isReal ? sum : sums[t];
      }
    }
    float added[kTokens];
    Isa::storeSums(added, sums);
    for (size_t t = 0; t < kTokens; t++) totals[first + t] += added[t];
  }
}

template <class Isa>
void transpose(const float* source, uint32_t sourceStride, uint32_t rows, uint32_t columns,
               float factor, float* target, uint32_t targetStride) {
  for (size_t row = 0; row < rows; row++) {
    for (size_t column = 0; column < columns; column++) {
      target[column * targetStride + row] = source[row * sourceStride + column] * factor;
    }
  }
}

}  // namespace metalkv::cpu
