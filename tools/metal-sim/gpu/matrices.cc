#include "gpu/matrices.h"

#include <algorithm>

#include "gpu/memory.h"
#include "gpu/threads.h"

namespace metalsim {
namespace {

using HalfRow = _Float16 __attribute__((vector_size(16)));

}  // namespace

void Matrices::beginDispatch(const std::string& behaviour) {
  isWrong_ = behaviour == "wrong";
  const bool isReordered = behaviour == "reordered";
  for (unsigned lane = 0; lane < kLanes; lane++) {
    // On Apple's GPUs each eight lanes hold a 4 x 4 quarter, two lanes to a row of it.
    const unsigned row = lane / 16 * 4 + lane % 8 / 2;
    const unsigned column = lane / 8 % 2 * 4 + lane % 2 * 2;
    firstOf_[lane] = isReordered ? 2 * lane : 8 * row + column;
  }
  loadCount_ = 0;
  loadsPassed_.fill(0);
}

ElementPair Matrices::diagonal(unsigned lane, float value) const {
  const unsigned first = firstOf_[lane];
  return ElementPair{first % 9 == 0 ? value : 0, (first + 1) % 9 == 0 ? value : 0};
}

Matrices::Matrix Matrices::transpose(const Matrix& matrix) {
  Matrix result;
  for (int row = 0; row < 8; row++) {
    for (int column = 0; column < 8; column++) result[row][column] = matrix[column][row];
  }
  return result;
}

void Matrices::failUneven(Place place, const char* operation) {
  failThread(place, concat("divergent matrix ", operation,
                           ": all 32 lanes must reach it, with the same arguments"));
}

void Matrices::loadWhole(const MatrixMemory& memory, Place place) {
  checkMatrixAccess(memory, place, false);
  if (loadCount_ == loads_.size()) loads_.emplace_back();
  Load& load = loads_[loadCount_++];
  load.memory = memory;
  load.place = place;
  for (int row = 0; row < 8; row++) {
    const char* source = memory.start + row * memory.rowBytes;
    if (memory.ofHalves) {
      HalfRow halves;
      std::memcpy(&halves, source, sizeof halves);
      load.matrix[row] = __builtin_convertvector(halves, Row);
    } else {
      std::memcpy(&load.matrix[row], source, sizeof(Row));
    }
  }
  if (memory.transposed) load.matrix = transpose(load.matrix);
}

void Matrices::checkLoads() {
  const size_t fewest = std::ranges::min(loadsPassed_);
  if (fewest < loadCount_) failUneven(loads_[fewest].place, "load");
  loadCount_ = 0;
  loadsPassed_.fill(0);
}

void Matrices::multiply(bool inHalves) {
  product_ = c_;
  for (int k = isWrong_ ? 1 : 0; k < 8; k++) {
    for (int row = 0; row < 8; row++) {
#pragma clang fp contract(fast)
      product_[row] += a_[row][k] * b_[k];
    }
    if (!inHalves) continue;
    // Nothing promises that a sum of halves is kept any wider.
    for (Row& row : product_) {
      row = __builtin_convertvector(__builtin_convertvector(row, HalfRow), Row);
    }
  }
  metalsim_work.matrixMultiplyAdds += uint64_t{8} * 8 * 8;
}

void Matrices::store(Place place) {
  const MatrixMemory& memory = targets_[0];
  if (std::ranges::count(targets_, memory) != kLanes) failUneven(place, "store");
  checkMatrixAccess(memory, place, true);
  const Matrix matrix = memory.transposed ? transpose(a_) : a_;
  for (int row = 0; row < 8; row++) {
    char* target = memory.start + row * memory.rowBytes;
    if (memory.ofHalves) {
      const HalfRow halves = __builtin_convertvector(matrix[row], HalfRow);
      std::memcpy(target, &halves, sizeof halves);
    } else {
      std::memcpy(target, &matrix[row], sizeof(Row));
    }
  }
}

}  // namespace metalsim
