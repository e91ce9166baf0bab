#include "fixture.h"

#include <algorithm>
#include <utility>

#include "core/visibility.h"

namespace metalkv::test {

void Fixture::run(Op op) {
  const Ticket ticket = backend.submit(std::move(op));
  backend.flush();
  backend.wait(ticket);
}

float Fixture::unitValue() {
  // The sum of three uniform values, which needs no library whose sequence might differ.
  const uint32_t bits = random_();
  return (static_cast<float>((bits & 1023) + (bits >> 10 & 1023) + (bits >> 20 & 1023)) - 1534.5F) /
         511.3F;
}

Format Fixture::format(uint32_t heads) {
  if (oneIn(2)) {
    return {.dtype = floatType(),
            .heads = heads,
            .dim = oneOf({1U, 3U, 8U, 20U, 48U, 64U, 80U, 128U, 131U})};
  }
  const uint32_t groupSize = oneOf({32U, 64U, 128U});
  return {oneOf({DType::Q8, DType::Q4}), floatType(), groupSize, heads,
          groupSize * between(1, groupSize == 32 ? 3 : 2)};
}

Buffer* Fixture::buffer(uint64_t bytes) {
  std::byte* data = memory_.emplace_back(bytes, std::byte{0xff}).data();
  return buffers_.emplace_back(backend.adopt(data, bytes)).get();
}

Dense Fixture::dense(DType dtype, Layout layout, uint32_t rows, uint32_t columns, uint32_t heads,
                     uint32_t dim) {
  Dense dense{
      nullptr, uint64_t{between(0, 3)} * bytesOf(dtype), dtype, layout, rows, columns, heads, dim};
  dense.buffer = buffer(dense.offset + dense.bytes());
  return dense;
}

std::vector<QueryRun> Fixture::runs(uint32_t rows, uint32_t columns) {
  std::vector<QueryRun> runs;
  for (uint32_t row = 0; row < rows; row++) {
    uint32_t column = 0;
    do {
      QueryRun& run = runs.emplace_back(QueryRun{row, column, columns - column, 0});
      if (oneIn(3)) {
        run.count = between(0, run.count);
        run.column = oneIn(2) ? column : between(column, columns - run.count);
      }
      column = run.column + run.count;
      if (oneIn(3)) {
        std::vector<int32_t> parents(run.count);
        const uint32_t reach = oneOf({2U, 1000U});
        for (uint32_t i = 0; i < run.count; i++) {
          parents[i] = static_cast<int32_t>(i - between(1, std::min(i + 1, reach)));
        }
        run.tree = makeTree(parents);
      } else {
        for (uint32_t end = 0; end < run.count && oneIn(3); end = run.spans.back().end) {
          const uint32_t first = between(end, run.count - 1);
          run.spans.push_back({first, between(first + 1, run.count)});
        }
      }
    } while (column < columns && !oneIn(3));
  }
  return runs;
}

Cell cellAt(const std::vector<QueryRun>& runs, uint32_t row, uint32_t column) {
  for (uint32_t index = 0; index < runs.size(); index++) {
    const QueryRun& run = runs[index];
    if (run.row == row && column >= run.column && column < run.column + run.count) {
      return {&run, index, column - run.column};
    }
  }
  return {};
}

std::optional<uint32_t> seenAt(const Cell& cell, uint32_t stored, uint32_t window, uint32_t sinks) {
  if (cell.run == nullptr) return std::nullopt;
  const QueryRun& run = *cell.run;
  const int64_t token = int64_t{stored} - run.position;
  for (const QuerySpan& span : run.spans) {
    const auto holds = [&](int64_t index) { return index >= span.first && index < span.end; };
    if (holds(cell.query) && holds(token)) return stored;
  }

  // From the query up to the first of the run's tokens that it follows.
  std::vector<int64_t> path;
  for (int64_t at = cell.query; at >= 0;) {
    path.push_back(at);
    at = run.tree.empty() ? at - 1 : static_cast<int32_t>(run.tree[at].parent);
  }
  const int64_t own = run.position + static_cast<int64_t>(path.size()) - 1;
  const auto found = std::find(path.begin(), path.end(), token);
  if (token >= 0 && found == path.end()) return std::nullopt;
  const int64_t logical = token < 0 ? stored : own - (found - path.begin());
  if (window != 0 && logical <= own - window && logical >= sinks) return std::nullopt;
  return logical;
}

void Fixture::addSegments(std::vector<Segment>& segments, const std::vector<Format>& planes,
                          uint32_t row, uint32_t position, uint32_t column, uint32_t count) {
  const uint32_t pageTokens = oneOf({1U, 7U, 32U, 32U, 100000U});
  for (uint32_t done = 0; done < count;) {
    Segment segment{.row = row, .position = position + done, .column = column + done};
    segment.count = std::min(count - done, done == 0 ? between(1, pageTokens) : pageTokens);
    uint64_t bytes = uint64_t{4} * between(0, 3);
    for (size_t plane = 0; plane < planes.size(); plane++) {
      segment.offsets[plane] = (bytes + 3) / 4 * 4;
      bytes = segment.offsets[plane] + segment.count * planes[plane].tokenBytes();
    }
    segment.buffer = buffer(bytes);
    segments.push_back(segment);
    done += segment.count;
  }
}

std::vector<Token> tokensOf(const std::vector<Segment>& segments, const std::vector<Format>& planes,
                            uint32_t row) {
  std::vector<Token> tokens;
  for (const Segment& segment : segments) {
    for (uint32_t i = 0; segment.row == row && i < segment.count; i++) {
      Token& token = tokens.emplace_back(Token{segment.position + i, segment.column + i, {}});
      for (size_t plane = 0; plane < planes.size(); plane++) {
        token.planes[plane] =
            segment.buffer->data() + segment.offsets[plane] + i * planes[plane].tokenBytes();
      }
    }
  }
  return tokens;
}

}  // namespace metalkv::test
