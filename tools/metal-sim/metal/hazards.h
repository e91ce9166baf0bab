// Finds races between passes. A pass is the work of one encoder.
//
// Metal orders two passes that touch a buffer only if they are of one queue and the buffer is
// tracked. Otherwise the first must be known to have ended before the second begins: through an
// event, or because the host saw it end and only then committed the second.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "gpu/footprint.h"

namespace metalsim {

// For each queue, how many of its passes are known to have ended.
using Clock = std::map<uint64_t, uint64_t>;

void join(Clock& clock, const Clock& other);

// What the host knows. All of its threads count as one.
Clock hostClock();
void tellHost(const Clock& clock);

// The passes of one queue, numbered as they run.
class Timeline {
 public:
  Timeline();
  Timeline(const Timeline&) = delete;
  Timeline& operator=(const Timeline&) = delete;
  ~Timeline();

  void beginPass() { pass_++; }

  // Later passes begin after all that `clock` knows of.
  void follow(const Clock& clock) { join(ended_, clock); }

  // What is known once the passes so far have ended.
  Clock afterwards() const;

 private:
  friend class History;

  uint64_t queue_;
  uint64_t pass_ = 0;
  Clock ended_;
};

// The passes that have touched one buffer, and that a later one could still race with.
class History {
 public:
  void stopTracking() { tracked_ = false; }

  // Where the next command notes what it touches. Null if it cannot race.
  Footprint* watch();

  // Files what was noted under the queue's running pass, and returns the violation if it races.
  // `past` is what has ended before all work that is still to run.
  std::string settle(const Timeline& timeline, const Clock& past);

 private:
  struct Use {
    uint64_t queue;
    uint64_t pass;
    Footprint footprint;
  };

  bool tracked_ = true;
  Footprint noted_;
  std::vector<Use> uses_;
};

}  // namespace metalsim
