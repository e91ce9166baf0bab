// Attention agrees with a float64 reference over the stored values.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "plain-attention.h"

namespace metalkv::test {
namespace {

void writeUnitValues(Fixture& f, std::byte* token, const Format& format) {
  std::vector<float> values(format.width());
  for (float& value : values) value = f.unitValue();
  writeToken(token, format, values);
}

struct Shape {
  std::vector<Format> planes;
  bool latent = false;
  uint32_t group = 1;
  uint32_t rows = 1;
  uint32_t columns = 1;
  uint32_t history = 0;  // the most tokens before a row's first query
};

// Runs have gaps, and tokens later than any query. All that no query may use stays NaN.
void fillRun(Fixture& f, const Shape& shape, AttendOp& op, uint32_t index) {
  QueryRun& run = op.runs[index];
  const uint32_t origin = f.oneIn(8) ? kMaxPosition - 10000 : 0;
  run.position = origin + f.between(shape.history / 4, shape.history);

  const uint32_t end = run.position + run.count + f.oneOf({0U, 0U, 3U});
  const uint32_t gap = f.between(origin, end);
  const uint32_t resume = f.oneIn(3) ? f.between(gap, end) : gap;
  f.addSegments(op.segments, op.planes, index, origin, 0, gap - origin);
  f.addSegments(op.segments, op.planes, index, resume, 0, end - resume);
  for (const Token& token : tokensOf(op.segments, op.planes, index)) {
    const bool expired =
        op.window != 0 && token.position + op.window <= run.position && token.position >= op.sinks;
    if (expired || token.position >= run.position + run.count) continue;
    for (size_t plane = 0; plane < 2; plane++) {
      writeUnitValues(f, token.planes[plane], op.planes[plane]);
    }
  }
  for (const Dense& queries : op.queries) {
    for (uint32_t column = run.column; column < run.column + run.count; column++) {
      for (uint32_t head = 0; head < queries.heads; head++) {
        writeUnitValues(f, elementOf(queries, run.row, column, head, 0), headFormat(queries));
      }
    }
  }
}

AttendOp makeOp(Fixture& f, const Shape& shape) {
  AttendOp op;
  const uint32_t heads = shape.planes[0].heads * shape.group;
  op.planes = shape.planes;
  op.valuePlane = shape.latent ? 0 : 1;
  uint32_t keyDim = 0;
  for (size_t plane = 0; plane < (shape.latent ? 2 : 1); plane++) {
    op.queries.push_back(
        f.dense(f.floatType(), f.layout(), shape.rows, shape.columns, heads, op.planes[plane].dim));
    keyDim += op.planes[plane].dim;
  }
  op.out = f.dense(f.oneIn(4) ? f.floatType() : DType::F32, Layout::BTHD, shape.rows, shape.columns,
                   heads, op.planes[op.valuePlane].dim);
  op.scale = 1 / std::sqrt(static_cast<float>(keyDim));
  op.softcap = f.oneOf({0.0F, 0.0F, 0.0F, 0.5F, 50.0F, 1e6F});
  op.window = f.oneIn(3) ? f.between(1, shape.history + shape.columns) : 0;
  op.sinks = f.oneOf({0U, 4U, 40U});
  if (f.oneIn(3)) {
    op.sinkLogits = f.dense(DType::F32, Layout::BTHD, 1, 1, 1, heads);
    for (uint32_t head = 0; head < heads; head++) {
      writeFloat(elementOf(*op.sinkLogits, 0, 0, 0, head), DType::F32,
                 f.oneOf({f.unitValue(), 4.0F, 200.0F, -INFINITY}));
    }
  }
  op.stride = f.oneIn(3) ? f.between(1, op.window) : 1;
  if (!shape.latent && f.oneIn(4)) {
    op.alibiSlopes = f.dense(DType::F32, Layout::BTHD, 1, 1, 1, heads);
    for (uint32_t head = 0; head < heads; head++) {
      writeFloat(elementOf(*op.alibiSlopes, 0, 0, 0, head), DType::F32,
                 f.oneOf({0.0F, 0.004F, 0.06F}));
    }
  }
  op.runs = f.runs(shape.rows, shape.columns);
  for (uint32_t index = 0; index < op.runs.size(); index++) fillRun(f, shape, op, index);
  return op;
}

std::vector<Format> keysAndValues(Fixture& f, uint32_t heads) {
  std::vector<Format> planes{f.format(heads), f.format(heads)};
  for (Format& plane : planes) plane.rotated = isQuantized(plane.dtype) && f.oneIn(4);
  return planes;
}

Shape latentShape(Fixture& f) {
  const DType dtype = f.floatType();
  return {.planes = {{.dtype = dtype, .heads = 1, .dim = f.oneOf({7U, 48U, 512U})},
                     {.dtype = dtype, .heads = 1, .dim = f.oneOf({2U, 64U})}},
          .latent = true,
          .group = f.oneOf({1U, 6U, 16U, 40U}),
          .rows = f.between(1, 2),
          .columns = f.oneOf({1U, 3U, 5U}),
          .history = 200};
}

void decode(Fixture& f) {
  expectReference(f, makeOp(f, {.planes = keysAndValues(f, f.between(1, 3)),
                                .group = f.between(1, 9),
                                .rows = f.between(1, 3),
                                .columns = f.oneOf({1U, 1U, 2U, 4U}),
                                .history = f.oneOf({0U, 5U, 120U})}));
}

void longDecode(Fixture& f) {
  expectReference(
      f, makeOp(f, {.planes = keysAndValues(f, 2), .group = f.oneOf({4U, 32U}), .history = 4000}));
}

void prefill(Fixture& f) {
  expectReference(f, makeOp(f, {.planes = keysAndValues(f, f.between(1, 2)),
                                .group = f.oneOf({1U, 3U, 4U}),
                                .rows = f.between(1, 2),
                                .columns = f.oneOf({9U, 33U, 110U}),
                                .history = f.oneOf({0U, 150U})}));
}

void largestHeads(Fixture& f) {
  const Format plane{.dtype = f.floatType(), .heads = 4, .dim = kMaxHeadDim - f.between(0, 1)};
  expectReference(f,
                  makeOp(f, {.planes = {plane, plane}, .group = f.oneOf({5U, 35U}), .history = 8}));
}

void latent(Fixture& f) { expectReference(f, makeOp(f, latentShape(f))); }

void sparse(Fixture& f) {
  AttendOp op = makeOp(f, latentShape(f));
  op.indices =
      f.dense(DType::I32, Layout::BTHD, op.out.rows, op.out.columns, 1, f.oneOf({1U, 30U, 400U}));
  for (const QueryRun& run : op.runs) {
    auto* list = reinterpret_cast<int32_t*>(elementOf(*op.indices, run.row, run.column, 0, 0));
    for (uint32_t i = 0; i < run.count * op.indices->dim; i++) {
      const uint32_t near = run.position + 5 - f.between(0, f.oneOf({6U, 200U}));
      list[i] = static_cast<int32_t>(f.oneIn(10) ? f.anyBits() : near);
    }
  }
  expectReference(f, op);
}

// Queries before the token, and those whose window has passed it, must not notice it.
void poisonedToken(Fixture& f) {
  const AttendOp op = makeOp(
      f, {.planes = keysAndValues(f, 1), .group = 2, .columns = f.oneOf({3U, 70U}), .history = 10});
  const std::vector<Token> tokens = tokensOf(op.segments, op.planes, 0);
  if (!tokens.empty()) {
    const size_t plane = f.between(0, 1);
    std::memset(tokens[f.between(0, tokens.size() - 1)].planes[plane], 0xff,
                op.planes[plane].tokenBytes());
  }
  expectReference(f, op);
}

void hugeLogits(Fixture& f) {
  AttendOp op = makeOp(
      f,
      {.planes = keysAndValues(f, 1), .group = 4, .columns = f.oneOf({1U, 20U}), .history = 300});
  op.scale *= f.oneOf({100.0F, -100.0F});
  expectReference(f, op, 100);
}

// Adds tokens of unit values to a run, at the positions from `first` to before `end`.
void addTokens(Fixture& f, std::vector<Segment>& segments, const std::vector<Format>& planes,
               uint32_t run, uint32_t first, uint32_t end) {
  std::vector<Segment> added;
  f.addSegments(added, planes, run, first, 0, end - first);
  for (const Token& token : tokensOf(added, planes, run)) {
    for (size_t plane = 0; plane < 2; plane++)
      writeUnitValues(f, token.planes[plane], planes[plane]);
  }
  segments.insert(segments.end(), added.begin(), added.end());
}

// The exact copies differ from the tokens, so that reading the wrong one shows.
void addExactPlanes(Fixture& f, AttendOp& op) {
  ExactPlanes& exact = op.exact.emplace();
  exact.tokens = f.between(1, op.window == 0 ? 40 : std::min(op.window, 40U));
  for (const Format& own : op.planes) {
    exact.planes.push_back({.dtype = f.floatType(), .heads = own.heads, .dim = own.dim});
  }
  for (uint32_t index = 0; index < op.runs.size(); index++) {
    QueryRun& run = op.runs[index];
    run.exactFrom = run.position - f.between(0, std::min(run.position, 50U));
    addTokens(f, exact.segments, exact.planes, index, run.exactFrom, run.position + run.count);
  }
}

void addSinkRope(Fixture& f, AttendOp& op) {
  const uint32_t dim = op.planes[0].dim;
  if (dim < 2 || op.window == 0) return;
  Rope& rope = op.sinkRope.emplace();
  rope.frequencies.resize(f.between(1, dim / 2));
  for (uint32_t i = 0; i < rope.pairs(); i++) rope.frequencies[i] = std::pow(0.7, i);
  rope.interleaved = f.oneIn(2);
  rope.offset = f.between(0, dim - 2 * rope.pairs());

  // Runs that begin near the last position have no sinks yet. Slopes would weigh them all as 0.
  std::vector<Segment> segments;
  for (uint32_t run = 0; run < op.runs.size(); run++) {
    if (op.runs[run].position > kMaxPosition / 2)
      addTokens(f, segments, op.planes, run, 0, op.sinks);
    const std::span<const Segment> own = segmentsOfRun(op.segments, run);
    segments.insert(segments.end(), own.begin(), own.end());
  }
  op.segments = segments;
  op.alibiSlopes.reset();
}

void parts(Fixture& f) {
  AttendOp op = makeOp(f, {.planes = keysAndValues(f, f.between(1, 2)),
                           .group = f.oneOf({1U, 4U, 6U}),
                           .rows = f.between(1, 2),
                           .columns = f.oneOf({1U, 3U, 45U}),
                           .history = f.oneOf({0U, 30U, 30U, 500U})});
  addSinkRope(f, op);
  if (!op.sinkRope || f.oneIn(2)) addExactPlanes(f, op);
  expectReference(f, op);
}

// Each run begins with some of the segments of an earlier one, so that prefixes nest.
void sharedPrefixes(Fixture& f) {
  AttendOp op = makeOp(f, {.planes = keysAndValues(f, f.between(1, 2)),
                           .group = f.oneOf({1U, 4U}),
                           .rows = f.oneOf({3U, 14U}),
                           .columns = f.oneOf({1U, 3U})});
  op.window = 0;
  op.stride = 1;
  op.segments.clear();
  for (uint32_t index = 0; index < op.runs.size(); index++) {
    QueryRun& run = op.runs[index];
    uint32_t end = 0;
    const std::span<const Segment> parent = segmentsOfRun(op.segments, f.between(0, index) / 2);
    const uint32_t limit = f.oneOf({400U, 900U, 2000U});
    for (Segment segment : std::vector(parent.begin(), parent.end())) {
      if (segment.position >= limit) break;
      segment.row = index;
      op.segments.push_back(segment);
      end = segment.position + segment.count;
    }
    run.position = std::max(end, index == 0 ? 900 : 0U) + f.oneOf({0U, 0U, 20U});
    addTokens(f, op.segments, op.planes, index, end, run.position);
    addTokens(f, op.segments, op.planes, index, run.position, run.position + run.count);
  }
  if (f.oneIn(3)) addExactPlanes(f, op);
  expectReference(f, op);
}

// Multiplies the same few channels of each head by 100, as in the keys and queries of real models.
void enlargeChannels(std::byte* token, const Format& format) {
  std::vector<float> values = readToken(token, format);
  for (size_t i = 0; i < values.size(); i++) values[i] *= i % format.dim % 45 == 7 ? 100 : 1;
  writeToken(token, format, values);
}

// Rounding to 16 bits would lose the small channels of a query, or the small weights beside a peak.
void largeChannels(Fixture& f) {
  const Format plane{f.oneOf({DType::Q8, DType::Q4}), f.floatType(), f.oneOf({32U, 64U, 128U}), 1,
                     128};
  const AttendOp op =
      makeOp(f, {.planes = {plane, plane}, .group = f.between(1, 4), .history = 900});
  if (f.oneIn(2)) {
    for (const Token& token : tokensOf(op.segments, op.planes, 0)) {
      enlargeChannels(token.planes[0], plane);
    }
  } else {
    for (uint32_t head = 0; head < op.out.heads; head++) {
      enlargeChannels(elementOf(op.queries[0], 0, 0, head, 0), headFormat(op.queries[0]));
    }
  }
  expectReference(f, op);
}

}  // namespace

std::vector<Test> attentionTests() {
  return {{"decoding attends in any format and grouping", decode, 150},
          {"a long row is attended in parts", longDecode, 8},
          {"prefill sees by causality, trees and spans", prefill, 40},
          {"the largest heads are attended", largestHeads, 3},
          {"latent attention adds both products", latent, 24},
          {"sparse attention sees only its indices", sparse, 24},
          {"a NaN reaches only the queries that see it", poisonedToken, 24},
          {"sinks, body and exact tokens join as one softmax", parts, 60},
          {"runs read their shared prefixes together", sharedPrefixes, 8},
          {"a few large channels cost quantized attention no precision", largeChannels, 40},
          {"huge logits do not overflow", hugeLogits, 12}};
}

}  // namespace metalkv::test
