// Finds races between passes. A pass is the work of one encoder.
//
// Metal orders two passes that touch a buffer only if they are of one queue and the buffer is
// tracked. Otherwise the first must be known to have ended before the second begins: through an
// event, or because the host saw it end and only then committed the second. As Apple
// documents them, a signal follows only the passes of its own command buffer, and a wait holds back
// only those.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "gpu/footprint.h"

namespace metalsim {

// The number of a queue in the high half, and in the low half a count of its passes.
using Pass = uint64_t;

// The passes that are known to have ended.
class Ended {
 public:
  void add(Pass first, Pass end);
  void add(const Ended& other);
  bool has(Pass pass) const;

  // Forgets the passes of other queues than these.
  void keep(const std::set<uint64_t>& queues);

 private:
  std::map<Pass, Pass> ranges_;  // from first to end, and never adjacent
};

// What the host knows. All of its threads count as one.
Ended knownToHost();
void tellHost(const Ended& ended);

// The passes of one queue, numbered as they run.
class Timeline {
 public:
  Timeline();
  Timeline(const Timeline&) = delete;
  Timeline& operator=(const Timeline&) = delete;
  ~Timeline();

  void beginCommandBuffer(const Ended& knownAtCommit);
  void beginPass() { next_++; }

  // The command buffer's later passes begin after these.
  void follow(const Ended& ended) { ended_.add(ended); }

  // What a signal from here tells its waiters, and what the command buffer's end tells the host.
  Ended atSignal() const { return endedSince(firstOfCommandBuffer_); }
  Ended atCompletion() const { return endedSince(queue_ << 32); }

 private:
  friend class History;

  Ended endedSince(Pass first) const;

  uint64_t queue_;
  Pass next_;
  Pass firstOfCommandBuffer_ = 0;
  Ended ended_;  // before the running pass
};

// The passes that have touched one buffer, and that a later one could still race with.
class History {
 public:
  void stopTracking() { tracked_ = false; }

  // Where the next command notes what it touches. Null if it cannot race.
  Footprint* watch();

  // Files what was noted under the queue's running pass, and returns the violation if it races.
  // `past` is what has ended before all work that is still to run.
  std::string settle(const Timeline& timeline, const Ended& past);

 private:
  struct Use {
    Pass pass;
    Footprint footprint;
  };

  bool tracked_ = true;
  Footprint noted_;
  std::vector<Use> uses_;
};

}  // namespace metalsim
