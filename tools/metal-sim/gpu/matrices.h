// The matrix operations of the running SIMD group, whose lanes run one after another.
//
// For a product or a store, each lane hands in its elements and waits, and the work is done once
// for all. A load needs no wait: the first lane to reach it loads the whole matrix, and the others
// take their elements from that.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <string>
#include <vector>

#include "msl/calls.h"

namespace metalsim {

class Matrices {
 public:
  static constexpr unsigned kLanes = 32;

  // `behaviour` is the `matrices` setting.
  void beginDispatch(const std::string& behaviour);

  ElementPair diagonal(unsigned lane, float value) const;

  ElementPair load(unsigned lane, const MatrixMemory& memory, Place place) {
    const size_t index = loadsPassed_[lane]++;
    if (index == loadCount_) loadWhole(memory, place);
    const Load& load = loads_[index];
    if (load.place != place || load.memory != memory) [[unlikely]]
      failUneven(place, "load");
    return pairOf(load.matrix, lane);
  }

  // Every lane has had its turn. Checks that they all passed the same loads.
  void endTurns() {
    if (loadCount_ > 0) checkLoads();
  }

  void offerProduct(unsigned lane, ElementPair a, ElementPair b, ElementPair c) {
    setPair(a_, lane, a);
    setPair(b_, lane, b);
    setPair(c_, lane, c);
  }
  void multiply(bool inHalves);
  ElementPair product(unsigned lane) const { return pairOf(product_, lane); }

  void offerStore(unsigned lane, ElementPair elements, const MatrixMemory& memory) {
    setPair(a_, lane, elements);
    targets_[lane] = memory;
  }
  void store(Place place);

 private:
  using Row = float __attribute__((vector_size(32)));
  using Matrix = std::array<Row, 8>;

  struct Load {
    Matrix matrix;
    MatrixMemory memory;
    Place place;
  };

  ElementPair pairOf(const Matrix& matrix, unsigned lane) const {
    ElementPair pair;
    std::memcpy(&pair, reinterpret_cast<const float*>(&matrix) + firstOf_[lane], sizeof pair);
    return pair;
  }

  void setPair(Matrix& matrix, unsigned lane, ElementPair pair) const {
    std::memcpy(reinterpret_cast<float*>(&matrix) + firstOf_[lane], &pair, sizeof pair);
  }

  static Matrix transpose(const Matrix& matrix);
  [[noreturn]] static void failUneven(Place place, const char* operation);
  void loadWhole(const MatrixMemory& memory, Place place);
  void checkLoads();

  Matrix a_{}, b_{}, c_{}, product_{};
  std::array<uint8_t, kLanes> firstOf_{};  // each lane's first element, counted row by row
  bool isWrong_ = false;
  std::array<MatrixMemory, kLanes> targets_{};

  // Those since the lanes last waited for each other.
  std::vector<Load> loads_;
  size_t loadCount_ = 0;
  std::array<size_t, kLanes> loadsPassed_{};
};

}  // namespace metalsim
