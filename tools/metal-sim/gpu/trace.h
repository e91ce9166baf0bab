// Sums up how a dispatch loads from device memory.
#pragma once

#include <cstddef>
#include <vector>

#include "gpu/memory.h"

namespace metalsim {

class Trace {
 public:
  void record(const Site& site, const std::byte* address, size_t bytes, const Order& order);

  // Adds an entry for each buffer to the simulator's trace, and forgets the loads.
  void publish(const Dispatch& dispatch);

  struct Load {
    Stamp threadgroup;
    unsigned simdgroup;
    const Site* site;
    unsigned thread;
    size_t repeat;  // how often the thread had passed the site before
    const std::byte* start;
    const std::byte* end;
  };

 private:
  std::vector<Load> loads_;
};

}  // namespace metalsim
