#include "fixture.h"

#include <algorithm>
#include <utility>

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
