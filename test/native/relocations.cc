// Relocations give exactly the bits of the documented steps, and those are close to float64.
#include <algorithm>
#include <cmath>

#include "moves.h"

namespace metalkv::test {
namespace {

// Tokens in pages of several buffers. Those that move are read before the operation runs.
class Scene {
 public:
  RelocateOp op;

  Scene(Fixture& f, bool awkward) {
    for (uint32_t count = f.between(1, kMaxPlanes); count > 0; count--) {
      op.planes.push_back(storedFormat(f, f.oneOf({1U, 3U, 9U})));
    }
    const uint32_t moved = f.oneOf({1U, 20U, 100U});
    const uint32_t shift = f.oneOf({0U, 1U, 9U, moved});
    f.addSegments(pages_, op.planes, 0, 0, 0, moved + shift);
    tokens_ = tokensOf(pages_, op.planes, 0);
    for (const Token& token : tokens_) {
      for (size_t plane = 0; plane < op.planes.size(); plane++) {
        const Format& format = op.planes[plane];
        std::vector<float> values(format.width());
        std::generate(values.begin(), values.end(), [&] { return f.unitValue(); });
        writeValues(token.planes[plane], format,
                    awkward ? awkwardValues(f, values.size()) : values);
        before_[plane].emplace_back(token.planes[plane], token.planes[plane] + format.tokenBytes());
      }
    }
    for (uint32_t done = 0; done < moved; done += op.to.back().count) {
      Segment& from = op.from.emplace_back(segmentFrom(done + shift));
      Segment& to = op.to.emplace_back(segmentFrom(done));
      from.count = to.count = std::min({from.count, to.count, moved - done});
    }
    if (shift > 0 && shift < moved) op.distance = shift;
    moved_ = moved;
    shift_ = shift;
  }

  void addTurning(Fixture& f) {
    const uint32_t plane = f.between(0, op.planes.size() - 1);
    const uint32_t dim = op.planes[plane].dim;
    if (dim < 2) return;
    Rope rope{std::vector<double>(f.oneIn(2) ? dim / 2 : f.between(1, dim / 2)), f.oneIn(2)};
    rope.offset = f.between(0, dim - 2 * rope.pairs());
    for (uint32_t i = 0; i < rope.pairs(); i++) {
      rope.frequencies[i] = f.oneIn(9) ? f.oneOf({0.0, 1e-41}) : std::pow(1e4, -1.0 * i / dim);
    }
    op.turning = Turning{plane, rope, f.oneOf({-1, 7, -4096, -2147483647})};
  }

  // Calls check(format, old bytes, token) for each turned token. All else must have its old bits.
  template <class Check>
  void verify(Check check) const {
    for (size_t plane = 0; plane < op.planes.size(); plane++) {
      for (uint32_t i = 0; i < tokens_.size(); i++) {
        const Bytes& old = before_[plane][i < moved_ ? i + shift_ : i];
        const std::byte* token = tokens_[i].planes[plane];
        if (i < moved_ && op.turning && op.turning->plane == plane) {
          check(op.planes[plane], old, token);
        } else {
          expect(std::equal(old.begin(), old.end(), token), "tokens that do not turn keep bits");
        }
      }
    }
  }

 private:
  // The rest of the page that holds `position`.
  Segment segmentFrom(uint32_t position) const {
    Segment segment = *std::find_if(pages_.begin(), pages_.end(), [&](const Segment& page) {
      return position < page.position + page.count;
    });
    for (size_t plane = 0; plane < op.planes.size(); plane++) {
      segment.offsets[plane] += (position - segment.position) * op.planes[plane].tokenBytes();
    }
    segment.count -= position - segment.position;
    return segment;
  }

  std::vector<Segment> pages_;
  std::vector<Token> tokens_;
  std::array<std::vector<Bytes>, kMaxPlanes> before_;
  uint32_t moved_ = 0;
  uint32_t shift_ = 0;
};

// Calls visit(first index, second index, angle) for each pair of each head.
template <class Visit>
void forEachPair(const Format& format, const Turning& turning, Visit visit) {
  const Rope& rope = turning.rope;
  for (size_t head = 0; head < format.width(); head += format.dim) {
    for (uint32_t i = 0; i < rope.pairs(); i++) {
      visit(head + rope.firstOf(i), head + rope.secondOf(i), turning.by * rope.frequencies[i]);
    }
  }
}

float sumOfProducts(float a, double x, float b, double y) {
  const auto kept = [](auto value) { return std::fabs(value) < 0x1p-100 ? 0 : value; };
  const float sum = kept(a * static_cast<float>(kept(x))) + kept(b * static_cast<float>(kept(y)));
  return std::isnan(sum) ? floatOf(0x7fc00000) : sum;
}

// Takes `count` values from `first` on, with their scales and biases, from another token.
void copyValues(const Format& format, const Bytes& from, Bytes& to, size_t first, size_t count) {
  const size_t bits = bitsOf(format.dtype);
  std::copy_n(&from[first * bits / 8], count * bits / 8, &to[first * bits / 8]);
  if (!isQuantized(format.dtype)) return;
  const size_t pairBytes = size_t{2} * bytesOf(format.scaleType);
  const size_t at = format.codeBytes() + first / format.groupSize * pairBytes;
  std::copy_n(&from[at], count / format.groupSize * pairBytes, &to[at]);
}

void documentedBits(Fixture& f) {
  Scene scene(f, true);
  if (!f.oneIn(5)) scene.addTurning(f);
  f.run(scene.op);
  scene.verify([&](const Format& format, const Bytes& old, const std::byte* token) {
    const Turning& turning = scene.op.turning.value();
    std::vector<float> values = readValues(old.data(), format);
    forEachPair(format, turning, [&](size_t first, size_t second, double angle) {
      const float a = values[first];
      const float b = values[second];
      values[first] = sumOfProducts(a, std::cos(angle), b, -std::sin(angle));
      values[second] = sumOfProducts(a, std::sin(angle), b, std::cos(angle));
    });
    Bytes rewritten(old.size());
    writeValues(rewritten.data(), format, values);

    const size_t group = isQuantized(format.dtype) ? format.groupSize : 1;
    const size_t unit = format.rotated ? format.rotationBlock() : group;
    Bytes expected = old;
    forEachPair(format, turning, [&](size_t first, size_t second, double) {
      for (const size_t at : {first, second}) {
        copyValues(format, rewritten, expected, at / unit * unit, unit);
      }
    });
    expect(std::equal(expected.begin(), expected.end(), token),
           "a turned token has the reference's bits, and its old ones away from the pairs");
  });
}

void closeToFloat64(Fixture& f) {
  Scene scene(f, false);
  scene.addTurning(f);
  f.run(scene.op);
  scene.verify([&](const Format& format, const Bytes& old, const std::byte* token) {
    const std::vector<float> values = readValues(old.data(), format);
    std::vector<double> exact(values.begin(), values.end());
    forEachPair(format, scene.op.turning.value(), [&](size_t first, size_t second, double angle) {
      exact[first] = values[first] * std::cos(angle) - values[second] * std::sin(angle);
      exact[second] = values[first] * std::sin(angle) + values[second] * std::cos(angle);
    });
    const std::vector<float> actual = readValues(token, format);
    double squares = 0;
    for (size_t i = 0; i < exact.size(); i++) squares += std::pow(actual[i] - exact[i], 2);
    // By DType: one rounding of a value below 5, or the mean error of codes that span about 6.
    constexpr std::array<double, 6> kErrors = {1e-6, 0x1p-9, 0x1p-6, 0, 0.01, 0.16};
    expect(std::sqrt(squares / static_cast<double>(exact.size())) <=
               kErrors[static_cast<size_t>(format.dtype)],
           "a turned token is within one rounding of float64");
  });
}

}  // namespace

std::vector<Test> relocationTests() {
  return {{"relocations copy, and turn by the documented steps", documentedBits, 40},
          {"relocations turn as float64 does", closeToFloat64, 20}};
}

}  // namespace metalkv::test
