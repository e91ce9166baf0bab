// Attention of a few members over quantized tokens, whose codes are never turned into floats.
//
// Queries and weights are rounded to 16-bit integers and multiplied with the codes as they are,
// which takes half the multiplications that floats do. Scales and biases are applied to the sums.
// Codes count from the middle of their range, so that rounding errors meet the smallest factors.
// Where those errors could still show, a second pass multiplies what the rounding left out.
#pragma once

#include "cpu/kernels/vector.h"

namespace metalkv::cpu {

// A sum of 128 products of this with a code fits 31 bits.
constexpr float kLargestDigit = 32767;

// The middle of the range of codes.
constexpr float middleOf(DType dtype) { return dtype == DType::Q8 ? 127.5F : 7.5F; }

// Vectors are made of "pieces" of 16 bytes, which is the size of the smallest group.
constexpr size_t kPieceBytes = 16;
constexpr size_t kPieceWords = 8;

// Rounds floats to whole steps.
template <class Isa>
struct Rounder {
  Vec<Isa> step;
  Vec<Isa> stepsPerUnit;

  // For floats up to `largest`. The floor keeps the division finite.
  METALKV_INLINE explicit Rounder(Vec<Isa> largest)
      : step(Isa::max(splat<Isa>(0x1p-110F), largest) * (1 / kLargestDigit)),
        stepsPerUnit(1 / step) {}

  // Gives the steps in the low 16 bits of each lane, and takes them off `value`. NaN stays there.
  METALKV_INLINE typename Isa::Bits take(Vec<Isa>& value) const {
    const Vec<Isa> rounded = Isa::mulAdd(value, stepsPerUnit, splat<Isa>(kRounder));
    value = Isa::mulAdd(kRounder - rounded, step, value);
    return reinterpret_cast<typename Isa::Bits>(rounded);
  }
};

// A word of a key holds 2 or 4 codes, which `multiplyCodes` takes out one after another. So a
// piece's digits are ordered by the code's place in its word, and only then by the word.
template <size_t kMembers, size_t kCodesPerWord>
METALKV_INLINE void placeDigits(const int16_t* digits, size_t count, int16_t* target) {
  for (size_t piece = 0; piece < count; piece += kPieceWords * kCodesPerWord) {
    METALKV_UNROLL
    for (size_t i = 0; i < kPieceWords * kCodesPerWord; i++) {
      const size_t place = i / kPieceWords;
      const size_t word = i % kPieceWords;
      target[(piece + place * kPieceWords) * kMembers + word] =
          digits[piece + word * kCodesPerWord + place];
    }
  }
}

// One group of one member's query, from value `start` on.
template <class Isa, size_t kMembers>
void roundGroup(const Format& keys, Band& band, size_t member, size_t start) {
  const size_t count = keys.groupSize;
  float* query = band.queries[0] + start * kMembers + member * Isa::kLanes;
  Vec<Isa> largest = {};
  Vec<Isa> sums = {};
  for (size_t d = 0; d < count; d += Isa::kLanes) {
    largest = Isa::max(largest, magnitudeOf<Isa>(load<Isa>(query + d * kMembers)));
    sums += load<Isa>(query + d * kMembers);
  }
  largest = fold<Isa, Fold::Max, 1>(largest);
  float uncounted = fold<Isa, Fold::Sum, 1>(sums)[0];  // the first digit answers for the whole sum
  float before = 0;

  for (size_t digit = 0; digit < kDigits; digit++) {
    const Rounder<Isa> rounder(largest);
    int16_t digits[128];
    Vec<Isa> rests = {};
    for (size_t d = 0; d < count; d += Isa::kLanes) {
      Vec<Isa>& value = vectorAt<Isa>(query + d * kMembers);
      Isa::storeLow16(reinterpret_cast<std::byte*>(digits + d), rounder.take(value) & 0xffff);
      rests += value;
    }
    int16_t* target = band.digits + (digit * keys.dim + start) * kMembers + member * kPieceWords;
    if (keys.dtype == DType::Q8) {
      placeDigits<kMembers, 2>(digits, count, target);
    } else {
      placeDigits<kMembers, 4>(digits, count, target);
    }

    const float rest = fold<Isa, Fold::Sum, 1>(rests)[0];
    QueryFactors& factors = band.factors[groupsIn(digit * keys.dim + start, count)];
    for (size_t lane = member; lane < 4; lane += slotsOf(kMembers)) {
      factors.step[lane] = rounder.step[0];
      factors.perScale[lane] = middleOf(keys.dtype) * (rest - before);
      factors.perBias[lane] = uncounted;
    }
    before = rest;
    uncounted = 0;
    largest = rounder.step;
  }
}

template <class Isa, size_t kMembers>
void roundQueries(const Format& keys, Band& band) {
  std::fill_n(band.factors, kDigits * groupsIn(keys.dim, keys.groupSize), QueryFactors{});
  for (size_t start = 0; start < keys.dim; start += keys.groupSize) {
    for (size_t member = 0; member < kMembers; member++) {
      roundGroup<Isa, kMembers>(keys, band, member, start);
    }
  }
}

template <class Isa>
METALKV_INLINE Vec<Isa> repeatFactors(const std::array<float, 4>& factors) {
  return reinterpret_cast<Vec<Isa>>(Isa::repeatPiece(factors.data()));
}

// Lane i gets source[i / kRepeats]. A whole vector must be readable.
template <class Isa, size_t kRepeats, size_t... kLane>
METALKV_INLINE Vec<Isa> loadRepeated(const float* source, std::index_sequence<kLane...> lanes) {
  if constexpr (kRepeats == 4) {
    // Moving lanes within their pieces is cheaper than moving them between pieces.
    const auto pieces = reinterpret_cast<Vec<Isa>>(Isa::repeatPiece(source));
    return Vec<Isa>{pieces[kLane / 4 * 4 + kLane / 4]...};
  }
  return rearrange<Isa, kRepeats, 0>(load<Isa>(source), lanes);
}

template <class Isa, size_t kRepeats>
METALKV_INLINE Vec<Isa> loadRepeated(const float* source) {
  return loadRepeated<Isa, kRepeats>(source, std::make_index_sequence<Isa::kLanes>());
}

template <class Isa>
METALKV_INLINE Vec<Isa> toFloats(typename Isa::Ints integers) {
  return __builtin_convertvector(integers, Vec<Isa>);
}

// The scales of one group of a band's head, by token. Its biases are one `kAffineStride` further.
METALKV_INLINE const float* scalesOf(const PlaneView& view, const Band& band, size_t start) {
  return view.affines +
         groupsIn(band.head * view.dim + start, view.groupSize) * 2 * PlaneView::kAffineStride;
}

// Each piece of a register works on a token of its own. Four registers of sums then fold into one
// vector of scores, in the order [token][slot]. With fewer than 4 slots, they hold more tokens.
template <class Isa, size_t kMembers>
struct ScoreShape {
  static constexpr size_t kSlots = slotsOf(kMembers);
  static constexpr size_t kVectors = kSlots == 4 ? 2 : 1;  // of scores, that are made together
  static constexpr size_t kVectorTokens = Isa::kLanes / kSlots;
  static constexpr size_t kTokens = kVectors * kVectorTokens;
  static constexpr size_t kLoadsPerVector = 4 / kSlots;
  static constexpr size_t kLoads = kVectors * kLoadsPerVector;
};

// Adds the products of the piece at `offset` in each token.
template <class Isa, DType kType, size_t kMembers>
METALKV_INLINE void multiplyCodes(const std::byte* const* tokens, size_t offset,
                                  const int16_t* digits, typename Isa::Ints* dots) {
  using Shape = ScoreShape<Isa, kMembers>;
  constexpr size_t kCodesPerWord = 16 / bitsOf(kType);
  constexpr uint16_t kMask = (1 << bitsOf(kType)) - 1;
  typename Isa::Words words[Shape::kLoads];
  METALKV_UNROLL
  for (size_t i = 0; i < Shape::kLoads; i++) {
    const size_t token =
        i / Shape::kLoadsPerVector * Shape::kVectorTokens + i % Shape::kLoadsPerVector;
    words[i] = Isa::loadPieces(tokens + token, Shape::kLoadsPerVector, offset);
  }
  METALKV_UNROLL
  for (size_t place = 0; place < kCodesPerWord; place++) {
    typename Isa::Words codes[Shape::kLoads];
    METALKV_UNROLL
    for (size_t i = 0; i < Shape::kLoads; i++) {
      codes[i] = place + 1 < kCodesPerWord ? words[i] & kMask : words[i];
      words[i] >>= bitsOf(kType);
    }
    METALKV_UNROLL
    for (size_t r = 0; r < kMembers; r++) {
      const auto query = Isa::repeatPiece(digits + (place * kMembers + r) * kPieceWords);
      METALKV_UNROLL
      for (size_t i = 0; i < Shape::kLoads; i++) {
        auto& dot = dots[i * Shape::kSlots + r];
        dot = Isa::addProducts(dot, codes[i], query);
      }
    }
  }
}

// Writes the scores of a band's first digit, or adds those of its second.
template <class Isa, DType kType, size_t kMembers>
void scoreDigit(const PlaneView& view, Band& band, size_t digit, size_t aheadBytes) {
  using Shape = ScoreShape<Isa, kMembers>;
  constexpr size_t kPieceCodes = kPieceBytes * 8 / bitsOf(kType);
  constexpr size_t kLeastPieces = 32 / kPieceCodes;  // of a group
  const size_t groups = groupsIn(view.dim, view.groupSize);
  const size_t groupBytes = view.groupSize * bitsOf(kType) / 8;
  const size_t share = divideUp(aheadBytes, divideUp(view.count, Shape::kTokens));
  const float* const firstScales = scalesOf(view, band, 0);

  for (size_t first = 0; first < view.count; first += Shape::kTokens) {
    Lines ahead = view.ahead->take(share);
    float* scores = &band.scores[0][(view.first + first) * Shape::kSlots];
    const int16_t* digits = band.digits + digit * view.dim * kMembers;
    const QueryFactors* factors = band.factors + digit * groups;
    const float* scales = firstScales + first;
    size_t offset = view.offset + band.head * groups * groupBytes;
    const std::byte* tokens[Shape::kTokens];
    METALKV_UNROLL
    for (size_t t = 0; t < Shape::kTokens; t++) tokens[t] = view.tokens[first + t];

    Vec<Isa> sums[Shape::kVectors] = {};
    for (size_t group = 0; group < groups; group++, factors++) {
      // The next tokens are in the second-level cache by now, and wanted in the first.
      METALKV_UNROLL
      for (size_t t = Shape::kTokens; t < 2 * Shape::kTokens; t++) {
        __builtin_prefetch(view.tokens[first + t] + offset);
      }
      typename Isa::Ints dots[Shape::kVectors * 4] = {};
      const size_t end = offset + groupBytes;
      do {
        METALKV_UNROLL
        for (size_t piece = 0; piece < kLeastPieces; piece++) {
          ahead.keepUp(piece, Shape::kTokens * kPieceBytes);
          multiplyCodes<Isa, kType, kMembers>(tokens, offset, digits, dots);
          digits += kPieceCodes * kMembers;
          offset += kPieceBytes;
        }
      } while (offset < end);

      METALKV_UNROLL
      for (size_t v = 0; v < Shape::kVectors; v++) {
        const float* own = scales + v * Shape::kVectorTokens;
        const Vec<Isa> products =
            Isa::mulAdd(toFloats<Isa>(Isa::sumPieces(dots + v * 4)),
                        repeatFactors<Isa>(factors->step), repeatFactors<Isa>(factors->perScale));
        sums[v] = Isa::mulAdd(loadRepeated<Isa, Shape::kSlots>(own + PlaneView::kAffineStride),
                              repeatFactors<Isa>(factors->perBias), sums[v]);
        sums[v] = Isa::mulAdd(loadRepeated<Isa, Shape::kSlots>(own), products, sums[v]);
      }
      scales += 2 * PlaneView::kAffineStride;
    }
    METALKV_UNROLL
    for (size_t v = 0; v < Shape::kVectors; v++) {
      Vec<Isa>& score = vectorAt<Isa>(scores + v * Isa::kLanes);
      score = digit == 0 ? sums[v] : score + sums[v];
    }
    ahead.prefetchRest();
  }
}

// The largest magnitude in each lane, among `count` floats and whatever fills their last vector.
template <class Isa>
METALKV_INLINE Vec<Isa> largestOf(const float* values, size_t count) {
  Vec<Isa> largest = {};
  for (size_t i = 0; i < count; i += Isa::kLanes) {
    largest = Isa::max(largest, magnitudeOf<Isa>(load<Isa>(values + i)));
  }
  return largest;
}

// About the most that the first digit leaves out of any score: a query's step times a key's range.
template <class Isa, DType kType>
METALKV_INLINE float scoreErrorOf(const PlaneView& view, const Band& band) {
  Vec<Isa> errors = {};
  for (size_t start = 0; start < view.dim; start += view.groupSize) {
    const std::array<float, 4>& steps = band.factors[groupsIn(start, view.groupSize)].step;
    const float step = std::max(std::max(steps[0], steps[1]), std::max(steps[2], steps[3]));
    errors = Isa::max(errors, largestOf<Isa>(scalesOf(view, band, start), view.count) * step);
  }
  return Isa::largest(errors) * 2 * middleOf(kType);
}

template <class Isa, DType kType, size_t kMembers>
void scoreCodes(const PlaneView& view, std::span<Band> bands) {
  constexpr float kTolerance = 0x1p-12F;  // queries and keys of unit scale reach a third of this
  for (Band& band : bands) {
    const size_t digits =
        band.seesFew || scoreErrorOf<Isa, kType>(view, band) > kTolerance ? kDigits : 1;
    for (size_t digit = 0; digit < digits; digit++) {
      scoreDigit<Isa, kType, kMembers>(view, band, digit,
                                       divideUp(view.aheadBytes, bands.size() * digits));
    }
  }
}

// One digit of a band's weights times the scales of one group. Token t is paired with token
// t + `pairs`, so that one instruction multiplies both.
struct alignas(64) PairedWeights {
  std::array<int32_t, kBlockTokens / 2 * kMaxBandMembers> digits;  // [pair][slot]
  std::array<float, kMaxLanes> step;                               // by slot
  std::array<float, kMaxLanes> offset;  // by slot: what each sum gains besides its products
  size_t pairs;
};

// Pairs are multiplied this many at a time. Weights of 0 make up the number.
constexpr size_t kPairStep = 4;

// Adds `kWidth` vectors of two tokens' codes, weighted, to a strip of sums.
template <class Isa, DType kType, size_t kMembers, size_t kWidth>
METALKV_INLINE void addPair(const std::byte* a, const std::byte* b, const int32_t* weights,
                            typename Isa::Ints* strip) {
  METALKV_UNROLL
  for (size_t w = 0; w < kWidth; w += 2) {
    const size_t at = w * Isa::kLanes * bitsOf(kType) / 8;
    typename Isa::Words codes[2];
    if constexpr (kType == DType::Q8) {
      Isa::pairQ8(a + at, b + at, codes);
    } else {
      Isa::pairQ4(a + at, b + at, codes);
    }
    METALKV_UNROLL
    for (size_t i = 0; i < 2 * kMembers; i++) {
      auto& sum = strip[(w + i % 2) * kMembers + i / 2];
      sum = Isa::addWeighted(sum, codes[i % 2], weights[i / 2]);
    }
  }
}

// Adds the products of one group, from value `start` on, to a band's sums.
template <class Isa, DType kType, size_t kMembers>
__attribute__((noinline)) void gatherGroup(const PlaneView& view, Band& band, size_t start,
                                           const PairedWeights& weights, size_t aheadBytes) {
  constexpr size_t kSlots = slotsOf(kMembers);
  constexpr size_t kWidth = std::min(32 / Isa::kLanes, Isa::kRegisters / 2 / kSlots);
  constexpr size_t kValues = kWidth * Isa::kLanes;
  const size_t share = groupsIn(aheadBytes * kValues, view.groupSize) + 1;
  const std::byte* const* tokens = view.tokens;
  const size_t pairs = weights.pairs;

  for (size_t d = start; d < start + view.groupSize; d += kValues) {
    Lines ahead = view.ahead->take(share);
    const size_t offset = view.offset + (band.head * view.dim + d) * bitsOf(kType) / 8;
    typename Isa::Ints strip[kWidth * kMembers] = {};
    size_t first = 0;
    do {
      METALKV_UNROLL
      for (size_t i = 0; i < kPairStep; i++) {
        const size_t t = first + i;
        ahead.keepUp(i, 2 * kValues * bitsOf(kType) / 8);
        addPair<Isa, kType, kMembers, kWidth>(tokens[t] + offset, tokens[t + pairs] + offset,
                                              &weights.digits[t * kSlots], strip);
      }
      first += kPairStep;
    } while (first < pairs);

    METALKV_UNROLL
    for (size_t i = 0; i < kWidth / 2 * kMembers; i++) {
      auto* two = &strip[i / kMembers * 2 * kMembers + i % kMembers];
      if constexpr (kType == DType::Q8) Isa::sortQ8(two[0], two[kMembers]);
    }
    // `Isa::pairQ4` leaves every other code in the high nibble.
    Vec<Isa> worth = splat<Isa>(1);
    METALKV_UNROLL
    for (size_t lane = 1; lane < Isa::kLanes; lane += 2) {
      worth[lane] = kType == DType::Q4 ? 0.0625F : 1;
    }
    float* sums = band.sums + d * kMembers;
    METALKV_UNROLL
    for (size_t i = 0; i < kWidth * kMembers; i++) {
      const size_t r = i % kMembers;
      vectorAt<Isa>(sums + i * Isa::kLanes) += Isa::mulAdd(
          toFloats<Isa>(strip[i]), worth * weights.step[r], splat<Isa>(weights.offset[r]));
    }
    ahead.prefetchRest();
  }
}

template <class Isa, DType kType, size_t kMembers>
void gatherDigits(const PlaneView& view, Band& band, size_t start, size_t digits,
                  size_t aheadBytes) {
  constexpr size_t kSlots = slotsOf(kMembers);
  constexpr size_t kVectorTokens = Isa::kLanes / kSlots;
  const float* weights = &band.scores[0][view.first * kSlots];
  const float* scales = scalesOf(view, band, start);
  const size_t pairs = roundUp(divideUp(view.count, 2), std::max(kPairStep, kVectorTokens));
  const std::byte* const* tokens = view.tokens;
  const size_t at = view.offset + (band.head * view.dim + start) * bitsOf(kType) / 8;

  // Each of these has an element for either token of a pair, so that their additions overlap.
  alignas(64) float scaled[2][kBlockTokens / 2 * kSlots];
  Vec<Isa> biased[2] = {};
  Vec<Isa> largest = {};
  for (size_t pair = 0; pair < pairs; pair += kVectorTokens) {
    METALKV_UNROLL
    for (size_t side = 0; side < 2; side++) {
      const size_t t = pair + side * pairs;
      // The codes are in the second-level cache by now, and wanted in the first.
      for (size_t i = 0; i < kVectorTokens; i++) __builtin_prefetch(tokens[t + i] + at);
      const Vec<Isa> weight = load<Isa>(weights + t * kSlots);
      const Vec<Isa> product = weight * loadRepeated<Isa, kSlots>(scales + t);
      vectorAt<Isa>(&scaled[side][pair * kSlots]) = product;
      largest = Isa::max(largest, magnitudeOf<Isa>(product));
      biased[side] = Isa::mulAdd(
          weight, loadRepeated<Isa, kSlots>(scales + PlaneView::kAffineStride + t), biased[side]);
    }
  }
  largest = fold<Isa, Fold::Max, kSlots>(largest);
  Vec<Isa> offset = biased[0] + biased[1];

  PairedWeights paired;
  paired.pairs = pairs;
  for (size_t digit = 0; digit < digits; digit++) {
    const Rounder<Isa> rounder(largest);
    Vec<Isa> rests = {};
    for (size_t i = 0; i < pairs * kSlots; i += Isa::kLanes) {
      Vec<Isa>& low = vectorAt<Isa>(&scaled[0][i]);
      Vec<Isa>& high = vectorAt<Isa>(&scaled[1][i]);
      const auto both = (rounder.take(low) & 0xffff) | rounder.take(high) << 16;
      store<Isa>(&paired.digits[i], reinterpret_cast<Vec<Isa>>(both));
      rests += low + high;
    }
    store<Isa>(paired.step.data(), rounder.step);
    store<Isa>(paired.offset.data(),
               fold<Isa, Fold::Sum, kSlots>(offset + rests * middleOf(kType)));
    gatherGroup<Isa, kType, kMembers>(view, band, start, paired, aheadBytes / digits);
    offset = rests * -middleOf(kType);
    largest = rounder.step;
  }
}

template <class Isa, DType kType, size_t kMembers>
void gatherCodes(const PlaneView& view, std::span<Band> bands) {
  // Every weight's error follows the largest weight. While that is less than this share of the
  // total, a slice moves a result by about 1e-5 of the values' size at most.
  constexpr float kLargestShare = 0.125F;
  constexpr size_t kSlots = slotsOf(kMembers);
  const size_t aheadBytes = divideUp(view.aheadBytes * view.groupSize, bands.size() * view.dim);
  for (Band& band : bands) {
    const Vec<Isa> peaks = load<Isa>(band.peaks.data());
    const Vec<Isa> total = fold<Isa, Fold::Sum, kSlots>(load<Isa>(band.total.data()));
    const size_t digits =
        band.seesFew || Isa::largest(peaks - total * kLargestShare) > 0 ? kDigits : 1;
    for (size_t start = 0; start < view.dim; start += view.groupSize) {
      gatherDigits<Isa, kType, kMembers>(view, band, start, digits, aheadBytes);
    }
  }
}

}  // namespace metalkv::cpu
