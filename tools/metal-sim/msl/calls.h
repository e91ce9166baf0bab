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
};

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

// The running threadgroup's copy of the variable that is declared `ordinal`th in the source.
void* threadgroupVariable(unsigned ordinal, unsigned long bytes, unsigned long alignment);

// The bits of the pipeline's value for a function constant, or -1 if it has none.
long functionConstant(unsigned index);

}  // namespace metalsim
