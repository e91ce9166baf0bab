// Attention agrees with a float64 reference over the stored values.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "fixture.h"

namespace metalkv::test {
namespace {

constexpr double kTolerance = 2e-5;

struct StoredToken {
  uint32_t position;
  std::array<std::vector<float>, 2> planes;
};

std::vector<const StoredToken*> seenBy(const AttendOp& op, const std::vector<StoredToken>& tokens,
                                       uint32_t row, uint32_t column) {
  const Cell cell = cellAt(op.runs, row, column);
  std::vector<const StoredToken*> seen;
  for (const StoredToken& token : tokens) {
    const std::optional<uint32_t> logical = seenAt(cell, token.position, op.window, op.sinks);
    if (!logical) continue;
    size_t times = 1;
    if (op.indices) {
      const auto* list =
          reinterpret_cast<const int32_t*>(elementOf(*op.indices, row, column, 0, 0));
      times = std::count(list, list + op.indices->dim, static_cast<int32_t>(*logical));
    }
    seen.insert(seen.end(), times, &token);
  }
  return seen;
}

std::vector<double> attendPlainly(const AttendOp& op, const std::vector<const StoredToken*>& seen,
                                  uint32_t row, uint32_t column, uint32_t head) {
  const size_t kvHead = head / (op.out.heads / op.planes[0].heads);
  std::vector<double> logits(seen.size());
  for (size_t plane = 0; plane < op.queries.size(); plane++) {
    const Dense& dense = op.queries[plane];
    const std::vector<float> query =
        readToken(elementOf(dense, row, column, head, 0), headFormat(dense));
    for (size_t t = 0; t < seen.size(); t++) {
      const float* key = &seen[t]->planes[plane][kvHead * dense.dim];
      for (size_t d = 0; d < dense.dim; d++) logits[t] += double{op.scale} * query[d] * key[d];
    }
  }
  for (double& logit : logits) {
    logit = op.softcap == 0 ? logit : op.softcap * std::tanh(logit / op.softcap);
  }
  if (op.sinkLogits) {
    logits.push_back(readFloat(elementOf(*op.sinkLogits, 0, 0, 0, head), DType::F32));
  }

  std::vector<double> result(op.out.dim);
  if (seen.empty()) return result;
  const double peak = *std::max_element(logits.begin(), logits.end());
  double total = 0;
  for (const double logit : logits) total += std::exp(logit - peak);
  for (size_t t = 0; t < seen.size(); t++) {
    const double weight = std::exp(logits[t] - peak) / total;
    const float* value = &seen[t]->planes[op.valuePlane][kvHead * result.size()];
    for (size_t d = 0; d < result.size(); d++) result[d] += weight * value[d];
  }
  return result;
}

void expectReference(Fixture& f, const AttendOp& op, double tolerance = kTolerance) {
  f.run(op);
  std::vector<std::vector<StoredToken>> tokens(op.runs.size());
  for (uint32_t run = 0; run < op.runs.size(); run++) {
    for (const Token& token : tokensOf(op.segments, op.planes, run)) {
      tokens[run].push_back(
          {token.position,
           {readToken(token.planes[0], op.planes[0]), readToken(token.planes[1], op.planes[1])}});
    }
  }
  // Half a unit in the last place.
  const double rounding = op.out.dtype == DType::F32   ? 0
                          : op.out.dtype == DType::F16 ? 0x1p-11
                                                       : 0x1p-8;
  for (uint32_t row = 0; row < op.out.rows; row++) {
    for (uint32_t column = 0; column < op.out.columns; column++) {
      const std::vector<const StoredToken*> seen =
          seenBy(op, tokens[cellAt(op.runs, row, column).runIndex], row, column);
      for (uint32_t head = 0; head < op.out.heads; head++) {
        const std::vector<double> expected = attendPlainly(op, seen, row, column, head);
        const std::vector<float> actual =
            readToken(elementOf(op.out, row, column, head, 0), headFormat(op.out));
        for (size_t d = 0; d < expected.size(); d++) {
          const bool close = std::isnan(expected[d])
                                 ? std::isnan(actual[d])
                                 : std::fabs(actual[d] - expected[d]) <=
                                       tolerance + rounding * std::fabs(expected[d]);
          if (close) continue;
          throw std::runtime_error("row " + std::to_string(row) + ", column " +
                                   std::to_string(column) + ", head " + std::to_string(head) +
                                   ": expected " + std::to_string(expected[d]) + ", received " +
                                   std::to_string(actual[d]));
        }
      }
    }
  }
}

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
  op.runs = f.runs(shape.rows, shape.columns);
  for (uint32_t index = 0; index < op.runs.size(); index++) fillRun(f, shape, op, index);
  return op;
}

std::vector<Format> keysAndValues(Fixture& f, uint32_t heads) {
  return {f.format(heads), f.format(heads)};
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
  expectReference(f, op, 100 * kTolerance);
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
          {"huge logits do not overflow", hugeLogits, 12}};
}

}  // namespace metalkv::test
