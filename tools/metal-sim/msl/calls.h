// What a running shader asks of the simulated GPU.
#pragma once

namespace metalsim {

// Where a call stands in the shader source.
struct Place {
  const char* file;
  unsigned line;

  static constexpr Place here(const char* file = __builtin_FILE(),
                              unsigned line = __builtin_LINE()) {
    return {file, line};
  }

  bool operator==(const Place& other) const { return line == other.line && file == other.file; }
};

// A last parameter that tells a function of the library where the shader calls it.
#define METALSIM_HERE metalsim::Place place = metalsim::Place::here()

// The bits of mem_flags.
enum Fence : unsigned { kFenceDevice = 1, kFenceThreadgroup = 2 };

enum class LaneOp : unsigned {
  Shuffle,
  Broadcast,
  ShuffleXor,
  ShuffleUp,
  ShuffleDown,
  Sum,
  Product,
  Max,
  Min,
  And,
  Or,
  Xor,
  SumBefore,
  SumThrough
};
constexpr bool isShuffle(LaneOp op) { return op < LaneOp::Sum; }

enum class LaneType : unsigned { Float, Half, Signed, Unsigned };

// Up to four components, each widened to 32 bits: halves travel as floats.
using LaneValue = unsigned __attribute__((vector_size(16)));

// `convergent` keeps the optimizer from giving the threads of a group different copies of a call.
[[clang::convergent]] void threadgroupBarrier(unsigned fences, Place place);
[[clang::convergent]] void simdgroupBarrier(unsigned fences, Place place);

// Combines `value` across the SIMD group, or for a shuffle returns another lane's.
[[clang::convergent]] LaneValue acrossLanes(LaneOp op, LaneType type, LaneValue value,
                                            unsigned operand, Place place);

// One lane's two elements of an 8 x 8 matrix. Halves travel as floats.
using ElementPair = float __attribute__((vector_size(8)));

// Eight rows of eight elements in memory.
struct MatrixMemory {
  char* start;
  unsigned long rowBytes;  // from one row to the next
  bool ofHalves;
  bool transposed;

  bool operator==(const MatrixMemory& other) const {
    return start == other.start && rowBytes == other.rowBytes && transposed == other.transposed;
  }
};

ElementPair diagonalMatrix(float value);
[[clang::convergent]] ElementPair loadMatrix(const MatrixMemory& memory, Place place);
[[clang::convergent]] void storeMatrix(ElementPair elements, const MatrixMemory& memory,
                                       Place place);
// a * b + c
[[clang::convergent]] ElementPair multiplyMatrices(ElementPair a, ElementPair b, ElementPair c,
                                                   bool inHalves, Place place);

// The running threadgroup's copy of the variable that is declared `ordinal`th in the source.
void* threadgroupVariable(unsigned ordinal, unsigned long bytes, unsigned long alignment);

// The bits of the pipeline's value for a function constant, or -1 if it has none.
long functionConstant(unsigned index);

}  // namespace metalsim
