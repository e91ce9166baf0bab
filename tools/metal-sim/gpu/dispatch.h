// The simulated GPU, as the simulated Metal sees it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "control/control.h"
#include "gpu/footprint.h"
#include "msl/shader.h"

namespace metalsim {

constexpr unsigned kMaxThreads = 1024;
constexpr size_t kMaxThreadgroupBytes = size_t{32} << 10;

// The memory behind one argument. For threadgroup memory only `bytes` is set.
struct Binding {
  const Argument* argument = nullptr;
  std::byte* data = nullptr;
  size_t bytes = 0;
  size_t offset = 0;               // of `data` in its buffer
  Footprint* footprint = nullptr;  // if set, it gets the accesses

  // The same for all arguments that share a buffer. Null for threadgroup memory.
  const std::byte* end() const { return data != nullptr ? data + bytes : nullptr; }
};

// A kernel with values for its function constants.
struct Specialization {
  const Kernel* kernel = nullptr;
  std::map<unsigned, uint32_t> constants;

  // Such as "attend kHeads=4 kShuffle=1".
  std::string label() const {
    std::string text = kernel->name;
    for (const FunctionConstant& constant : kernel->constants) {
      const auto found = constants.find(constant.index);
      if (found != constants.end()) text += concat(" ", constant.name, "=", found->second);
    }
    return text;
  }
};

struct Dispatch : Specialization {
  std::vector<Binding> bindings;
  std::array<unsigned, 3> threadgroups{};
  std::array<unsigned, 3> threads{};
  unsigned simdWidth = 0;

  uint64_t threadgroupCount() const {
    return uint64_t{threadgroups[0]} * threadgroups[1] * threadgroups[2];
  }
  unsigned threadCount() const { return threads[0] * threads[1] * threads[2]; }
  unsigned simdgroupCount() const { return (threadCount() + simdWidth - 1) / simdWidth; }
};

// Runs a dispatch to its end or to its first violation, which it returns. One runs at a time. It
// adds to `spent`, the work of its command buffer, and stops early if that is too much for the
// watchdog.
std::string execute(const Dispatch& dispatch, const Settings& settings, Work& spent);

}  // namespace metalsim
