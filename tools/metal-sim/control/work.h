// What the GPU does, counted as it runs. simulator.ts describes each field.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

namespace metalsim {

struct Work {
  // compiler/count.js adds to these two by their places.
  uint64_t multiplyAdds = 0;
  uint64_t wideOperations = 0;

  uint64_t matrixMultiplyAdds = 0;
  uint64_t deviceBytesRead = 0;
  uint64_t deviceBytesWritten = 0;
  uint64_t threadgroupBytesRead = 0;
  uint64_t threadgroupBytesWritten = 0;
  uint64_t barriers = 0;
  uint64_t simdBarriers = 0;
  uint64_t simdFunctions = 0;

  void add(const Work& other);
  // Keeps the larger of each count.
  void raiseTo(const Work& other);
};

constexpr std::pair<const char*, uint64_t Work::*> kWorkFields[] = {
    {"multiplyAdds", &Work::multiplyAdds},
    {"wideOperations", &Work::wideOperations},
    {"matrixMultiplyAdds", &Work::matrixMultiplyAdds},
    {"deviceBytesRead", &Work::deviceBytesRead},
    {"deviceBytesWritten", &Work::deviceBytesWritten},
    {"threadgroupBytesRead", &Work::threadgroupBytesRead},
    {"threadgroupBytesWritten", &Work::threadgroupBytesWritten},
    {"barriers", &Work::barriers},
    {"simdBarriers", &Work::simdBarriers},
    {"simdFunctions", &Work::simdFunctions},
};

inline void Work::add(const Work& other) {
  for (const auto& [name, field] : kWorkFields) this->*field += other.*field;
}

inline void Work::raiseTo(const Work& other) {
  for (const auto& [name, field] : kWorkFields) this->*field = std::max(this->*field, other.*field);
}

}  // namespace metalsim
