// Residency sets. They change no result, so all that shows is `live().residentBytes`, and that a
// set keeps its buffers alive. Like Metal's, they have no lock.
#include <set>

#include "metal/objects.h"

using namespace metalsim;

@implementation MTLResidencySetDescriptor

@end

@implementation SimResidencySet {
  std::set<SimBuffer*> _staged;
  std::set<SimBuffer*> _committed;
  bool _requested;
  int _holders;  // the queues that have it, and the request
}

- (void)dealloc {
  [self endResidency];
}

- (void)changeHolders:(int)change {
  _holders += change;
  for (SimBuffer* buffer : _committed) [buffer changeHolders:change];
}

- (void)requestResidency {
  if (!std::exchange(_requested, true)) [self changeHolders:1];
}

- (void)endResidency {
  if (std::exchange(_requested, false)) [self changeHolders:-1];
}

- (void)addAllocation:(id<MTLAllocation>)allocation {
  if (allocation == nil) return reportViolation("a residency set was given nil");
  _staged.insert(static_cast<SimBuffer*>(allocation));
}

- (void)removeAllocation:(id<MTLAllocation>)allocation {
  _staged.erase(static_cast<SimBuffer*>(allocation));
}

- (void)removeAllAllocations {
  _staged.clear();
}

- (void)commit {
  for (SimBuffer* buffer : _staged) [buffer changeHolders:_holders];
  for (SimBuffer* buffer : _committed) [buffer changeHolders:-_holders];
  _committed = _staged;
  count(&Counters::residencyCommits);
}

@end
