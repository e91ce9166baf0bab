// Sums up how a dispatch loads from device memory.
#pragma once

#include <cstddef>
#include <map>
#include <span>
#include <unordered_map>
#include <vector>

#include "gpu/memory.h"

namespace metalsim {

class Trace {
 public:
  void begin(const Dispatch& dispatch);
  void record(const Site& site, unsigned thread, const std::byte* address, size_t bytes);
  void endThreadgroup();

  // Adds an entry for each buffer to the simulator's trace.
  void publish();

  struct Load {
    const Site* site;
    unsigned thread;
    unsigned repeat;  // how often the thread had passed the site before
    const std::byte* start;
    const std::byte* end;
  };

 private:
  struct Buffer {
    const std::byte* start = nullptr;
    Loads summary;
    std::unordered_map<uint64_t, Loads::Spot> spots;  // by offset and width
  };

  Buffer& bufferOf(const Load& load) { return buffers_.upper_bound(load.start)->second; }
  void addSimdLoad(std::span<const Load> lanes);

  unsigned simdWidth_ = 0;
  std::map<const std::byte*, Buffer> buffers_;  // by their ends
  std::vector<Load> loads_;                     // of the running threadgroup
};

}  // namespace metalsim
