// The scores of a band against quantized keys, from integer products (digits.h).
#pragma once

#include "cpu/kernels/digits.h"

namespace metalkv::cpu {

// Vectors are made of "pieces" of 16 bytes, which is the size of the smallest group.
constexpr size_t kPieceBytes = 16;
constexpr size_t kPieceWords = 8;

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
  float before = 0;                                    // what the last digit left out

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

}  // namespace metalkv::cpu
