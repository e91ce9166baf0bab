#include "plain-attention.h"

#include <algorithm>
#include <cmath>

namespace metalkv::test {
namespace {

struct StoredToken {
  uint32_t position;
  bool exact;  // a copy in the exact planes
  std::array<std::vector<double>, 2> planes;
};

struct SeenToken {
  const StoredToken* token;
  int64_t logical;
};

// The values that a token stands for. Sylvester's matrix of twice the size is [H H; H -H] / sqrt 2.
std::vector<double> valuesOf(const std::byte* token, const Format& format) {
  const std::vector<float> stored = readToken(token, format);
  std::vector<double> values(stored.begin(), stored.end());
  for (size_t half = 1; format.rotated && half < format.rotationBlock(); half *= 2) {
    for (size_t i = 0; i < values.size(); i++) {
      if ((i & half) != 0) continue;
      const double top = values[i];
      values[i] = (top + values[i + half]) * std::sqrt(0.5);
      values[i + half] = (top - values[i + half]) * std::sqrt(0.5);
    }
  }
  return values;
}

std::vector<StoredToken> storedTokensOf(const AttendOp& op, uint32_t run) {
  std::vector<StoredToken> tokens;
  const auto add = [&](const std::vector<Segment>& segments, const std::vector<Format>& planes,
                       bool exact) {
    for (const Token& token : tokensOf(segments, planes, run)) {
      tokens.push_back(
          {token.position,
           exact,
           {valuesOf(token.planes[0], planes[0]), valuesOf(token.planes[1], planes[1])}});
    }
  };
  add(op.segments, op.planes, false);
  if (op.exact) add(op.exact->segments, op.exact->planes, true);
  return tokens;
}

// The logical position of a cell's own token.
int64_t positionOf(const Cell& cell) {
  return seenAt(cell, cell.run->position + cell.query).value_or(0);
}

// A window holds as many tokens as it may, but begins at a multiple of its stride.
int64_t windowStartOf(const AttendOp& op, const Cell& cell) {
  if (op.window == 0) return 0;
  const int64_t earliest = std::max<int64_t>(0, positionOf(cell) - op.window + 1);
  return (earliest + op.stride - 1) / op.stride * op.stride;
}

std::vector<SeenToken> seenBy(const AttendOp& op, const std::vector<StoredToken>& tokens,
                              uint32_t row, uint32_t column) {
  const Cell cell = cellAt(op.runs, row, column);
  if (cell.run == nullptr) return {};
  const int64_t own = positionOf(cell);
  const auto window = static_cast<uint32_t>(own + 1 - windowStartOf(op, cell));
  std::vector<SeenToken> seen;
  for (const StoredToken& token : tokens) {
    const std::optional<uint32_t> logical = seenAt(cell, token.position, window, op.sinks);
    if (!logical) continue;
    const bool exact =
        op.exact && *logical > own - op.exact->tokens && *logical >= cell.run->exactFrom;
    if (exact != token.exact) continue;
    size_t times = 1;
    if (op.indices) {
      const auto* list =
          reinterpret_cast<const int32_t*>(elementOf(*op.indices, row, column, 0, 0));
      times = std::count(list, list + op.indices->dim, static_cast<int32_t>(*logical));
    }
    seen.insert(seen.end(), times, {&token, *logical});
  }
  return seen;
}

// The query as the sinks see it: where it would be if the window began right after them.
std::vector<double> queryForSinks(const AttendOp& op, const Cell& cell, std::vector<double> query) {
  if (!op.sinkRope) return query;
  int64_t start = windowStartOf(op, cell);
  for (const QuerySpan& span : cell.run->spans) {
    if (span.first <= cell.query && cell.query < span.end) {
      start = std::min<int64_t>(start, cell.run->position + span.first);
    }
  }
  const auto gap = static_cast<double>(std::max<int64_t>(0, start - op.sinks));
  const Rope& rope = *op.sinkRope;
  for (uint32_t i = 0; i < rope.pairs(); i++) {
    const double angle = -gap * rope.frequencies[i];
    const double a = query[rope.firstOf(i)];
    const double b = query[rope.secondOf(i)];
    query[rope.firstOf(i)] = a * std::cos(angle) - b * std::sin(angle);
    query[rope.secondOf(i)] = a * std::sin(angle) + b * std::cos(angle);
  }
  return query;
}

std::vector<double> attendPlainly(const AttendOp& op, const std::vector<SeenToken>& seen,
                                  uint32_t row, uint32_t column, uint32_t head) {
  std::vector<double> result(op.out.dim);
  if (seen.empty()) return result;
  const Cell cell = cellAt(op.runs, row, column);
  const size_t kvHead = head / (op.out.heads / op.planes[0].heads);
  std::vector<double> logits(seen.size());
  for (size_t plane = 0; plane < op.queries.size(); plane++) {
    const Dense& dense = op.queries[plane];
    const std::vector<double> plain =
        valuesOf(elementOf(dense, row, column, head, 0), headFormat(dense));
    const std::vector<double> turned = queryForSinks(op, cell, plain);
    for (size_t t = 0; t < seen.size(); t++) {
      const StoredToken& token = *seen[t].token;
      const double* query = (seen[t].logical < op.sinks && !token.exact ? turned : plain).data();
      const double* key = &token.planes[plane][kvHead * dense.dim];
      for (size_t d = 0; d < dense.dim; d++) logits[t] += op.scale * query[d] * key[d];
    }
  }
  const auto ofHead = [&](const Dense& values) -> double {
    return readFloat(elementOf(values, 0, 0, 0, head), DType::F32);
  };
  const double slope = op.alibiSlopes ? ofHead(*op.alibiSlopes) : 0;
  const int64_t own = positionOf(cell);
  for (size_t t = 0; t < seen.size(); t++) {
    if (op.softcap != 0) logits[t] = op.softcap * std::tanh(logits[t] / op.softcap);
    logits[t] += slope * static_cast<double>(seen[t].logical - own);
  }
  if (op.sinkLogits) logits.push_back(ofHead(*op.sinkLogits));

  const double peak = *std::max_element(logits.begin(), logits.end());
  double total = 0;
  for (const double logit : logits) total += std::exp(logit - peak);
  for (size_t t = 0; t < seen.size(); t++) {
    const double weight = std::exp(logits[t] - peak) / total;
    const double* value = &seen[t].token->planes[op.valuePlane][kvHead * result.size()];
    for (size_t d = 0; d < result.size(); d++) result[d] += weight * value[d];
  }
  return result;
}

}  // namespace

void expectReference(Fixture& f, const AttendOp& op, double slack) {
  const bool quantized = isQuantized(op.planes[0].dtype) || isQuantized(op.planes[1].dtype);
  const double tolerance = slack * (quantized ? 1e-4 : 2e-5);
  f.run(op);
  std::vector<std::vector<StoredToken>> tokens(op.runs.size());
  for (uint32_t run = 0; run < op.runs.size(); run++) tokens[run] = storedTokensOf(op, run);
  // Half a unit in the last place.
  const double rounding = op.out.dtype == DType::F32   ? 0
                          : op.out.dtype == DType::F16 ? 0x1p-11
                                                       : 0x1p-8;
  for (uint32_t row = 0; row < op.out.rows; row++) {
    for (uint32_t column = 0; column < op.out.columns; column++) {
      const std::vector<SeenToken> seen =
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

}  // namespace metalkv::test
