// Top-k selection equals a full sort. Inputs are small integers, so scores are exact and tie.
#include <algorithm>
#include <cmath>

#include "fixture.h"

namespace metalkv::test {
namespace {

void fillWithIntegers(Fixture& f, std::byte* target, DType dtype, uint64_t count) {
  for (uint64_t i = 0; i < count; i++) {
    writeFloat(target + i * bytesOf(dtype), dtype, static_cast<float>(f.between(0, 4)) - 2);
  }
}

std::vector<int32_t> selectPlainly(const TopKOp& op, uint32_t row, uint32_t column) {
  struct Candidate {
    double score;
    uint32_t position;
  };
  std::vector<Candidate> candidates;
  const Cell cell = cellAt(op.runs, row, column);
  for (const Token& token : tokensOf(op.segments, {op.keys}, cell.runIndex)) {
    const std::optional<uint32_t> logical = seenAt(cell, token.position);
    if (!logical) continue;
    const std::vector<float> key = readToken(token.planes[0], op.keys);
    double score = 0;
    for (uint32_t head = 0; head < op.queries.heads; head++) {
      double dot = 0;
      for (size_t d = 0; d < key.size(); d++) {
        dot += key[d] * readFloat(elementOf(op.queries, row, column, head, d), op.queries.dtype);
      }
      score += readFloat(elementOf(op.weights, row, column, 0, head), op.weights.dtype) *
               (dot < 0 ? 0 : dot);
    }
    candidates.push_back({score, *logical});
  }
  std::sort(candidates.begin(), candidates.end(), [](const Candidate& a, const Candidate& b) {
    if (std::isnan(a.score) != std::isnan(b.score)) return std::isnan(b.score);
    return std::isnan(a.score) || a.score == b.score ? a.position < b.position : a.score > b.score;
  });
  std::vector<int32_t> best(op.out.dim, -1);
  for (size_t i = 0; i < std::min(best.size(), candidates.size()); i++) {
    best[i] = static_cast<int32_t>(candidates[i].position);
  }
  return best;
}

void selects(Fixture& f) {
  const uint32_t rows = f.between(1, 2);
  const uint32_t columns = f.oneOf({1U, 4U});
  const uint32_t heads = f.oneOf({1U, 5U, 36U});
  TopKOp op;
  op.keys = {.dtype = f.floatType(), .heads = 1, .dim = f.oneOf({1U, 19U, 32U})};
  op.queries = f.dense(f.floatType(), f.layout(), rows, columns, heads, op.keys.dim);
  op.weights = f.dense(f.floatType(), Layout::BTHD, rows, columns, 1, heads);
  op.out = f.dense(DType::I32, Layout::BTHD, rows, columns, 1, f.oneOf({1U, 16U, 300U}));
  std::fill_n(op.out.data(), op.out.bytes(), std::byte{7});
  for (const Dense& dense : {op.queries, op.weights}) {
    fillWithIntegers(f, dense.data(), dense.dtype,
                     uint64_t{rows} * columns * dense.heads * dense.dim);
  }
  op.runs = f.runs(rows, columns);
  for (uint32_t index = 0; index < op.runs.size(); index++) {
    QueryRun& run = op.runs[index];
    run.position = f.between(0, f.oneOf({3U, 700U, columns == 1 ? 4000U : 100U}));
    f.addSegments(op.segments, {op.keys}, index, f.between(0, 2), 0, run.position + run.count);
    for (const Token& token : tokensOf(op.segments, {op.keys}, index)) {
      fillWithIntegers(f, token.planes[0], op.keys.dtype, op.keys.dim);
      if (f.oneIn(20)) writeFloat(token.planes[0], op.keys.dtype, f.oneOf({NAN, INFINITY}));
    }
  }
  f.run(op);

  for (uint32_t row = 0; row < rows; row++) {
    for (uint32_t column = 0; column < columns; column++) {
      const std::vector<int32_t> expected = selectPlainly(op, row, column);
      const auto* actual = reinterpret_cast<const int32_t*>(elementOf(op.out, row, column, 0, 0));
      expect(std::equal(expected.begin(), expected.end(), actual),
             "the positions are the reference's");
    }
  }
}

}  // namespace

std::vector<Test> topKTests() { return {{"top-k ranks by score, then by position", selects, 40}}; }

}  // namespace metalkv::test
