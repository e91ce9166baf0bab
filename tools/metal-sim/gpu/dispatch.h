// The simulated GPU, as the simulated Metal sees it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "control/control.h"
#include "msl/shader.h"

namespace metalsim {

constexpr unsigned kMaxThreads = 1024;
constexpr size_t kMaxThreadgroupBytes = size_t{32} << 10;

// The memory behind one argument. For threadgroup memory only `bytes` is set.
struct Binding {
  const Argument* argument = nullptr;
  std::byte* data = nullptr;
  size_t bytes = 0;

  // The same for all arguments that share a buffer. Null for threadgroup memory.
  const std::byte* end() const { return data != nullptr ? data + bytes : nullptr; }
};

struct Dispatch {
  const Kernel* kernel = nullptr;
  std::map<unsigned, uint32_t> constants;
  std::vector<Binding> bindings;
  std::array<unsigned, 3> threadgroups{};
  std::array<unsigned, 3> threads{};
  unsigned simdWidth = 0;

  uint64_t threadgroupCount() const {
    return uint64_t{threadgroups[0]} * threadgroups[1] * threadgroups[2];
  }
};

// Runs a dispatch to its end or to its first violation, which it returns. One runs at a time.
std::string execute(const Dispatch& dispatch, const Settings& settings);

}  // namespace metalsim
