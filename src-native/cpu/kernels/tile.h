// Attention of many members as two matrix products, with one member in each lane. Keys and values
// are only ever broadcast, so they need no transposing, and the softmax never crosses lanes.
#pragma once

#include "cpu/kernels/vector.h"

namespace metalkv::cpu {

template <class Isa>
constexpr size_t kTileMembers = Isa::kTileWidth * Isa::kLanes;

enum class Product : uint8_t {
  Scores,  // result[token] = the sum over d of matrix[token][d] * tile[d]
  Values,  // result[d] = result[d] * decay + the sum over tokens of matrix[token][d] * tile[token]
  GuardedValues,  // the same, but a weight of 0 hides even a value that is not finite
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
  const float* const end = tile + (kScores ? matrix.dim : matrix.tokens) * kTileMembers<Isa>;
  result += first * kTileMembers<Isa>;

  Vec<Isa> sums[kHeight * kWidth] = {};
  // A core that is shared with another thread runs out of issue slots before it runs out of units.
#pragma GCC unroll 4
  do {
    METALKV_UNROLL
    for (size_t i = 0; i < kHeight * kWidth; i++) {
      const Vec<Isa> members = load<Isa>(tile + i % kWidth * Isa::kLanes);
      const Vec<Isa> sum =
          Isa::mulAdd(members, splat<Isa>(factors[i / kWidth * lineStride]), sums[i]);
      if constexpr (kProduct == Product::GuardedValues) {
        sums[i] = members == 0 ? sums[i] : sum;
      } else {
        sums[i] = sum;
      }
    }
    factors += termStride;
    tile += kTileMembers<Isa>;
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

// The lines from `first` on, in ever smaller steps.
template <class Isa, Product kProduct, size_t kHeight>
METALKV_INLINE void multiplyRest(const Matrix& matrix, size_t first, size_t lines,
                                 const float* tile, const float* decay, float* result) {
  for (; first + kHeight <= lines; first += kHeight) {
    multiplyLines<Isa, kProduct, kHeight>(matrix, first, tile, decay, result);
  }
  if constexpr (kHeight > 1)
    multiplyRest<Isa, kProduct, kHeight / 2>(matrix, first, lines, tile, decay, result);
}

template <class Isa, Product kProduct, size_t kHeight>
void multiply(const Matrix& matrix, const float* tile, const float* decay, float* result,
              const Wanted& wanted) {
  const size_t lines = kProduct == Product::Scores ? matrix.tokens : matrix.dim;
  // Two lines alone cannot keep the units busy, but a step and two lines make two steps of four.
  const size_t steps = lines / kHeight - (kHeight == 6 && lines > 6 && lines % 6 == 2 ? 1 : 0);
  const size_t tokensPerStep = divideUp(wanted.tokens.size(), std::max<size_t>(steps, 1));
  for (size_t step = 0, token = 0; step < steps; step++) {
    for (; token < std::min((step + 1) * tokensPerStep, wanted.tokens.size()); token++) {
      const std::byte* piece = wanted.tokens[token] + wanted.offset;
      for (size_t at = 0; at < wanted.bytes; at += 64) __builtin_prefetch(piece + at, 0, 2);
    }
    multiplyLines<Isa, kProduct, kHeight>(matrix, step * kHeight, tile, decay, result);
  }
  multiplyRest<Isa, kProduct, (kHeight > 4 ? 4 : 1)>(matrix, steps * kHeight, lines, tile, decay,
                                                     result);
}

template <class Isa>
void scoreTile(const Matrix& keys, const float* queries, float* scores, const Wanted& wanted) {
  multiply<Isa, Product::Scores, Isa::kTileHeight>(keys, queries, nullptr, scores, wanted);
}

template <class Isa>
void gatherTile(const Matrix& values, const float* weights, const float* decay, bool guarded,
                float* sums, const Wanted& wanted) {
  if (guarded) {
    multiply<Isa, Product::GuardedValues, 2>(values, weights, decay, sums, wanted);
  } else {
    multiply<Isa, Product::Values, Isa::kTileHeight>(values, weights, decay, sums, wanted);
  }
}

template <class Isa>
bool isFinite(const Matrix& values) {
  // Only infinity and NaN times 0 are not 0.
  Vec<Isa> zeros = {};
  float zero = 0;
  for (size_t t = 0; t < values.tokens; t++) {
    const float* line = values.data + t * values.stride;
    Vec<Isa> products = {};
    size_t d = 0;
    for (; d + Isa::kLanes <= values.dim; d += Isa::kLanes) {
      products = Isa::mulAdd(load<Isa>(line + d), Vec<Isa>{}, products);
    }
    for (; d < values.dim; d++) zero += line[d] * 0;
    zeros += products;
  }
  for (size_t lane = 0; lane < Isa::kLanes; lane++) zero += zeros[lane];
  return zero == 0;
}

template <class Isa>
void hideScores(float* scores, const uint32_t* mask, uint32_t tokens) {
  for (size_t member = 0; member < kTileMembers<Isa>; member += Isa::kLanes) {
    typename Isa::Ints bits = {};
    for (size_t i = 0; i < Isa::kLanes; i++) bits[i] = static_cast<int32_t>(1U << (member + i));
    for (size_t t = 0; t < tokens; t++) {
      Vec<Isa>& score = vectorAt<Isa>(scores + t * kTileMembers<Isa> + member);
      score = (bits & static_cast<int32_t>(mask[t])) != 0 ? score : splat<Isa>(-kInfinity);
    }
  }
}

template <class Isa>
void weighTile(float* scores, uint32_t tokens, TileSoftmax& softmax) {
  constexpr size_t kWidth = Isa::kTileWidth;
  float* const end = scores + tokens * kTileMembers<Isa>;
  Vec<Isa> peaks[kWidth];
  Vec<Isa> added[kWidth] = {};
  METALKV_UNROLL
  for (size_t i = 0; i < kWidth; i++) peaks[i] = load<Isa>(&softmax.base[i * Isa::kLanes]);

  for (const float* line = scores; line < end; line += kTileMembers<Isa>) {
    METALKV_UNROLL
    for (size_t i = 0; i < kWidth; i++) {
      peaks[i] = Isa::max(load<Isa>(line + i * Isa::kLanes), peaks[i]);
    }
  }
  for (float* line = scores; line < end; line += kTileMembers<Isa>) {
    METALKV_UNROLL
    for (size_t i = 0; i < kWidth; i++) {
      Vec<Isa>& score = vectorAt<Isa>(line + i * Isa::kLanes);
      score = powerOfTwo<Isa>(score - peaks[i]);
      added[i] += score;
    }
  }

  METALKV_UNROLL
  for (size_t i = 0; i < kWidth; i++) {
    Vec<Isa>& base = vectorAt<Isa>(&softmax.base[i * Isa::kLanes]);
    const Vec<Isa> decay = powerOfTwo<Isa>(base - peaks[i]);
    Vec<Isa>& total = vectorAt<Isa>(&softmax.total[i * Isa::kLanes]);
    total = Isa::mulAdd(total, decay, added[i]);
    vectorAt<Isa>(&softmax.decay[i * Isa::kLanes]) = decay;
    base = peaks[i];
  }
}

template <class Isa>
void addRectified(const float* scores, uint32_t tokens, const float* weights, uint32_t members,
                  float* totals) {
  constexpr size_t kTokens = kRectifyTokens;
  typename Isa::Ints lane = {};
  for (size_t i = 0; i < Isa::kLanes; i++) lane[i] = static_cast<int32_t>(i);

  for (size_t first = 0; first < tokens; first += kTokens) {
    Vec<Isa> sums[kTokens] = {};
    for (size_t member = 0; member < members; member += Isa::kLanes) {
      const auto isReal = lane < static_cast<int32_t>(members - member);
      METALKV_UNROLL
      for (size_t t = 0; t < kTokens; t++) {
        const Vec<Isa> score = load<Isa>(scores + (first + t) * kTileMembers<Isa> + member);
        const Vec<Isa> sum =
            Isa::mulAdd(Isa::max(Vec<Isa>{}, score), load<Isa>(weights + member), sums[t]);
        sums[t] = isReal ? sum : sums[t];
      }
    }
    float added[kTokens];
    Isa::storeSums(added, sums);
    for (size_t t = 0; t < kTokens; t++) totals[first + t] += added[t];
  }
}

// Takes lanes from `a` and `b` in turn, from the low or the high half of each piece.
template <class Isa, size_t kHalf, size_t... kLane>
METALKV_INLINE Vec<Isa> zip(Vec<Isa> a, Vec<Isa> b, std::index_sequence<kLane...> /*lanes*/) {
  return Vec<Isa>{(kLane % 2 == 0 ? a : b)[kLane / 4 * 4 + kHalf * 2 + kLane % 4 / 2]...};
}

// Four columns of as many lines as a vector has lanes. Each piece transposes four of the lines.
template <class Isa>
METALKV_INLINE void transposeColumns(const std::byte* const* lines, size_t column, float factor,
                                     float* target, size_t targetStride) {
  constexpr auto kLanes = std::make_index_sequence<Isa::kLanes>();
  std::array<Vec<Isa>, 4> v;
  METALKV_UNROLL
  for (size_t i = 0; i < 4; i++) {
    v[i] = reinterpret_cast<Vec<Isa>>(Isa::loadPieces(lines + i, 4, column * sizeof(float)));
  }
  METALKV_UNROLL
  for (size_t round = 0; round < 2; round++) {
    v = {zip<Isa, 0>(v[0], v[2], kLanes), zip<Isa, 1>(v[0], v[2], kLanes),
         zip<Isa, 0>(v[1], v[3], kLanes), zip<Isa, 1>(v[1], v[3], kLanes)};
  }
  METALKV_UNROLL
  for (size_t i = 0; i < 4; i++) store<Isa>(target + (column + i) * targetStride, v[i] * factor);
}

template <class Isa>
void transpose(const float* source, size_t sourceStride, size_t lines, size_t columns, float factor,
               float* target, size_t targetStride) {
  const size_t wholeLines = lines / Isa::kLanes * Isa::kLanes;
  const size_t wholeColumns = columns / 4 * 4;
  for (size_t line = 0; line < wholeLines; line += Isa::kLanes) {
    const std::byte* starts[Isa::kLanes];
    METALKV_UNROLL
    for (size_t i = 0; i < Isa::kLanes; i++) {
      starts[i] = reinterpret_cast<const std::byte*>(source + (line + i) * sourceStride);
    }
    for (size_t column = 0; column < wholeColumns; column += 4) {
      transposeColumns<Isa>(starts, column, factor, target + line, targetStride);
    }
  }
  for (size_t line = wholeColumns == columns ? wholeLines : 0; line < lines; line++) {
    for (size_t column = line < wholeLines ? wholeColumns : 0; column < columns; column++) {
      target[column * targetStride + line] = source[line * sourceStride + column] * factor;
    }
  }
}

}  // namespace metalkv::cpu
