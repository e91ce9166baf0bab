// Shared events. Each signal carries what its sender knew to have ended, for those who wait.
#include <map>
#include <mutex>

#include "metal/objects.h"

using namespace metalsim;

// A wait for a value older than these is taken to follow the oldest of them.
constexpr size_t kSignalsKept = 1024;

@implementation SimEvent {
  std::mutex _mutex;
  std::map<uint64_t, Ended> _signals;
}

- (instancetype)init {
  self = [super init];
  _signals[0] = {};
  return self;
}

- (void)signal:(uint64_t)value after:(Ended)ended {
  const std::lock_guard lock(_mutex);
  const auto& [current, known] = *_signals.rbegin();
  if (value <= current) return;  // an event never falls
  ended.add(known);
  _signals.emplace(value, std::move(ended));
  if (_signals.size() > kSignalsKept) _signals.erase(_signals.begin());
}

- (bool)hasReached:(uint64_t)value telling:(Timeline&)waiter {
  const std::lock_guard lock(_mutex);
  const auto first = _signals.lower_bound(value);
  if (first == _signals.end()) return false;
  waiter.follow(first->second);
  return true;
}

- (uint64_t)signaledValue {
  const std::lock_guard lock(_mutex);
  tellHost(_signals.rbegin()->second);
  return _signals.rbegin()->first;
}

- (void)setSignaledValue:(uint64_t)value {
  [self signal:value after:knownToHost()];
  wakeQueues();
}

@end
