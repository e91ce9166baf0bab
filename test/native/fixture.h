// What a test works with: a backend, a seeded random source, and memory laid out as a cache's is.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <memory>
#include <optional>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "core/backend.h"
#include "reference.h"

namespace metalkv::test {

inline void expect(bool holds, const char* what) {
  if (!holds) throw std::runtime_error(std::string("expected that ") + what);
}

// One stored token of a row.
struct Token {
  uint32_t position;
  uint32_t column;
  std::array<std::byte*, kMaxPlanes> planes;
};

class Fixture {
 public:
  Fixture(Backend& backend, uint32_t seed) : backend(backend), random_(seed) {}

  Backend& backend;

  // Submits an operation and waits for it.
  void run(Op op);

  uint32_t between(uint32_t low, uint32_t high) {
    return low + static_cast<uint32_t>(random_() % (uint64_t{std::max(low, high) - low} + 1));
  }
  bool oneIn(uint32_t odds) { return random_() % odds == 0; }
  uint32_t anyBits() { return random_(); }
  float unitValue();  // of mean 0 and variance 1

  template <class T>
  T oneOf(std::initializer_list<T> choices) {
    return choices.begin()[random_() % choices.size()];
  }

  DType floatType() { return oneOf({DType::F32, DType::F16, DType::BF16}); }
  Layout layout() { return oneOf({Layout::BTHD, Layout::BHTD}); }
  Format format(uint32_t heads);

  // Exactly this many bytes, so that ASan sees any overrun. Every value in them is a NaN.
  Buffer* buffer(uint64_t bytes);

  // A tensor of NaNs that is aligned to its elements only.
  Dense dense(DType dtype, Layout layout, uint32_t rows, uint32_t columns, uint32_t heads,
              uint32_t dim);

  // Runs that cover most of a grid, with several in some rows. Some are trees, and some have spans.
  // Their positions are left at 0.
  std::vector<QueryRun> runs(uint32_t rows, uint32_t columns);

  // Adds segments of random sizes, each in its own buffer, for `count` tokens of a row.
  void addSegments(std::vector<Segment>& segments, const std::vector<Format>& planes, uint32_t row,
                   uint32_t position, uint32_t column, uint32_t count);

 private:
  std::mt19937 random_;
  std::vector<std::vector<std::byte>> memory_;
  std::vector<std::unique_ptr<Buffer>> buffers_;
};

std::vector<Token> tokensOf(const std::vector<Segment>& segments, const std::vector<Format>& planes,
                            uint32_t row);

// A cell of a grid of queries.
struct Cell {
  const QueryRun* run = nullptr;  // null for padding
  uint32_t runIndex = 0;
  uint32_t query = 0;
};

Cell cellAt(const std::vector<QueryRun>& runs, uint32_t row, uint32_t column);

// The logical position at which a cell's query sees a stored one, from the definition; or nothing.
std::optional<uint32_t> seenAt(const Cell& cell, uint32_t stored, uint32_t window = 0,
                               uint32_t sinks = 0);

inline std::byte* elementOf(const Dense& dense, uint64_t row, uint64_t column, uint64_t head,
                            uint64_t index) {
  const uint64_t vector = dense.layout == Layout::BTHD
                              ? (row * dense.columns + column) * dense.heads + head
                              : (row * dense.heads + head) * dense.columns + column;
  return dense.data() + (vector * dense.dim + index) * bytesOf(dense.dtype);
}

// One head's vector of a tensor, for readToken and writeToken.
inline Format headFormat(const Dense& dense) {
  return {.dtype = dense.dtype, .heads = 1, .dim = dense.dim};
}

struct Test {
  const char* name;
  void (*body)(Fixture&);
  uint32_t seeds;
};

std::vector<Test> moveTests();
std::vector<Test> relocationTests();
std::vector<Test> attentionTests();
std::vector<Test> topKTests();
std::vector<Test> queueTests();

}  // namespace metalkv::test
