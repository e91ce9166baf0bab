// Queues and command buffers. Committed work runs only when something cannot go on without it, on
// the thread that needs it. With the `eager` setting a background thread runs it at once.
#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <set>
#include <thread>
#include <utility>

#include "metal/objects.h"

using namespace metalsim;

@interface SimCommandBuffer () {
 @public
  SimQueue* _queue;
  Ended _knownAtCommit;
  std::atomic<bool> _finished;  // its handlers have returned too
}
// Runs it to its end, or to a wait that must go on. False if it got no further.
- (bool)advanceAfter:(const Ended&)past;
// Fails it for the wait that it is at.
- (void)timeOut;
@end

@interface SimQueue () {
 @public
  std::atomic<unsigned> _unfinished;
  Timeline _timeline;
}
@end

namespace {

constexpr unsigned kMaxUnfinished = 64;
constexpr size_t kMaxResidencySets = 32;

// These errors have the words of Metal's own.

NSError* timeoutError() {
  return makeError(MTLCommandBufferErrorTimeout,
                   "Caused GPU Timeout Error (00000002:kIOGPUCommandBufferCallbackErrorTimeout)");
}

NSError* watchdogError(const Settings& settings) {
  if (settings.watchdogError == "timeout") return timeoutError();
  return makeError(
      MTLCommandBufferErrorInternal,
      "Impacting Interactivity (0000000e:kIOGPUCommandBufferCallbackErrorImpactingInteractivity)");
}

NSError* outOfMemoryError() {
  return makeError(MTLCommandBufferErrorOutOfMemory,
                   "Insufficient Memory (00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory)");
}

// A command, or if `event` is set, a wait for it to reach `value`.
struct Step {
  Command command;
  SimEvent* event = nil;
  uint64_t value = 0;
};

class Gpu {
 public:
  void commit(SimCommandBuffer* commandBuffer) {
    {
      const std::lock_guard lock(mutex_);
      commandBuffer->_knownAtCommit = knownToHost();
      committed_.push_back(commandBuffer);
    }
    wake();
  }

  // There is new work, or an event has a new value.
  void wake() {
    const bool eager = currentSettings().eager;
    const std::lock_guard lock(mutex_);
    changes_++;
    hasEagerWork_ = hasEagerWork_ || eager;
    if (eager && !std::exchange(hasThread_, true)) std::thread([this] { runEagerly(); }).detach();
    changed_.notify_all();
  }

  // Runs the work of `queue` until `done` or none is left. Other queues run only while it waits.
  void runUntil(SimQueue* queue, const std::function<bool()>& done) {
    while (!done()) {
      std::unique_lock turn(running_);
      if (done()) return;
      @autoreleasepool {
        const uint64_t changes = changeCount();
        const std::vector<SimCommandBuffer*> heads = oldestOfEachQueue();
        const auto own = std::ranges::find_if(
            heads, [&](SimCommandBuffer* head) { return head->_queue == queue; });
        if (own == heads.end()) return;
        if (advance(*own) || advanceAny(heads)) continue;

        // Only another thread of the host can end the wait now.
        turn.unlock();
        if (waitForChange(changes)) continue;
        turn.lock();
        if (!(*own)->_finished && !advance(*own)) [*own timeOut];
      }
    }
  }

  void drain() {
    for (bool advanced = true; advanced;) {
      const std::lock_guard turn(running_);
      @autoreleasepool {
        advanced = advanceAny(oldestOfEachQueue());
      }
    }
  }

 private:
  std::vector<SimCommandBuffer*> oldestOfEachQueue() {
    const std::lock_guard lock(mutex_);
    std::vector<SimCommandBuffer*> heads;
    for (SimCommandBuffer* each : committed_) {
      const auto isAhead = [&](SimCommandBuffer* head) { return head->_queue == each->_queue; };
      if (std::ranges::none_of(heads, isAhead)) heads.push_back(each);
    }
    return heads;
  }

  bool advanceAny(const std::vector<SimCommandBuffer*>& heads) {
    return std::ranges::any_of(heads, [this](SimCommandBuffer* head) { return advance(head); });
  }

  bool advance(SimCommandBuffer* commandBuffer) {
    std::unique_lock lock(mutex_);
    const Ended past = committed_.front()->_knownAtCommit;
    lock.unlock();
    const bool advanced = [commandBuffer advanceAfter:past];
    lock.lock();
    if (commandBuffer->_finished) std::erase(committed_, commandBuffer);
    return advanced;
  }

  uint64_t changeCount() {
    const std::lock_guard lock(mutex_);
    return changes_;
  }

  bool waitForChange(uint64_t seen) {
    const std::chrono::milliseconds patience(currentSettings().eventTimeoutMs);
    std::unique_lock lock(mutex_);
    return changed_.wait_for(lock, patience, [&] { return changes_ != seen; });
  }

  [[noreturn]] void runEagerly() {
    for (;;) {
      {
        std::unique_lock lock(mutex_);
        changed_.wait(lock, [this] { return std::exchange(hasEagerWork_, false); });
      }
      drain();
    }
  }

  std::mutex running_;
  std::mutex mutex_;                         // guards what follows
  std::deque<SimCommandBuffer*> committed_;  // and not finished
  std::condition_variable changed_;
  uint64_t changes_ = 0;
  bool hasEagerWork_ = false;
  bool hasThread_ = false;
};

}  // namespace

void metalsim::drainQueues() { immortal<Gpu>().drain(); }

void metalsim::wakeQueues() { immortal<Gpu>().wake(); }

@implementation SimQueue {
  std::set<SimResidencySet*> _residencySets;
}

- (void)dealloc {
  for (SimResidencySet* set : _residencySets) [set changeHolders:-1];
}

- (void)addResidencySet:(id<MTLResidencySet>)set {
  if (set == nil) return reportViolation("a queue was given nil for a residency set");
  auto* added = static_cast<SimResidencySet*>(set);
  if (_residencySets.insert(added).second) [added changeHolders:1];
  if (_residencySets.size() > kMaxResidencySets) {
    reportViolation("a queue has more than 32 residency sets");
  }
}

- (void)removeResidencySet:(id<MTLResidencySet>)set {
  auto* removed = static_cast<SimResidencySet*>(set);
  if (_residencySets.erase(removed) > 0) [removed changeHolders:-1];
}

- (id<MTLCommandBuffer>)commandBuffer {
  if (returnsNil("commandBuffer")) return nil;
  const auto hasRoom = [&] { return _unfinished < kMaxUnfinished; };
  immortal<Gpu>().runUntil(self, hasRoom);
  if (!hasRoom()) {
    reportViolation("a queue has 64 uncommitted command buffers, so Metal would block for ever");
    return nil;
  }
  SimCommandBuffer* commandBuffer = [SimCommandBuffer new];
  commandBuffer->_queue = self;
  _unfinished++;
  count(&Counters::commandBuffers);
  return commandBuffer;
}

@end

@implementation SimCommandBuffer {
  std::atomic<MTLCommandBufferStatus> _status;
  std::vector<Step> _steps;
  size_t _stepsDone;
  Work _spent;
  Ended _knownAtEnd;
  std::vector<MTLCommandBufferHandler> _handlers;
  NSError* _failure;  // others may see it once the status is Error
  bool _encoding;
}

- (void)dealloc {
  if (_status == MTLCommandBufferStatusNotEnqueued) _queue->_unfinished--;
}

- (MTLCommandBufferStatus)status {
  const MTLCommandBufferStatus status = _status;
  if (status >= MTLCommandBufferStatusCompleted) tellHost(_knownAtEnd);
  return status;
}

- (NSError*)error {
  return _status == MTLCommandBufferStatusError ? _failure : nil;
}

- (void)refuse:(const std::string&)violation {
  reportViolation(violation);
  if (_status == MTLCommandBufferStatusNotEnqueued && _failure == nil) {
    _failure = makeError(MTLCommandBufferErrorInternal, violation);
  }
}

- (bool)isOpenFor:(const char*)action {
  if (_status == MTLCommandBufferStatusNotEnqueued) return true;
  [self refuse:concat(action, " after the command buffer was committed")];
  return false;
}

- (bool)isBetweenPassesFor:(const char*)selector {
  if (![self isOpenFor:selector]) return false;
  if (_encoding) [self refuse:concat(selector, " while another encoder is open")];
  return !_encoding;
}

- (bool)beginEncoder:(const char*)selector {
  if (returnsNil(selector) || ![self isBetweenPassesFor:selector]) return false;
  _encoding = true;
  _steps.push_back({[](const Run& run) {
    run.timeline.beginPass();
    return std::string();
  }});
  return true;
}

- (bool)accept:(id<MTLEvent>)event for:(const char*)selector {
  if (event == nil) [self refuse:concat(selector, " with no event")];
  return event != nil && [self isBetweenPassesFor:selector];
}

- (void)encodeWaitForEvent:(id<MTLEvent>)event value:(uint64_t)value {
  if (![self accept:event for:"encodeWaitForEvent"]) return;
  _steps.push_back({nullptr, static_cast<SimEvent*>(event), value});
}

- (void)encodeSignalEvent:(id<MTLEvent>)event value:(uint64_t)value {
  if (![self accept:event for:"encodeSignalEvent"]) return;
  _steps.push_back({[=](const Run& run) {
    [static_cast<SimEvent*>(event) signal:value after:run.timeline.atSignal()];
    return std::string();
  }});
}

- (id<MTLComputeCommandEncoder>)computeCommandEncoder {
  if (![self beginEncoder:"computeCommandEncoder"]) return nil;
  return [[SimComputeEncoder alloc] initWithCommandBuffer:self];
}

- (id<MTLBlitCommandEncoder>)blitCommandEncoder {
  if (![self beginEncoder:"blitCommandEncoder"]) return nil;
  return [[SimBlitEncoder alloc] initWithCommandBuffer:self];
}

- (void)append:(Command)command {
  if ([self isOpenFor:"encoding"]) _steps.push_back({std::move(command)});
}

- (void)encoderEnded {
  _encoding = false;
}

- (void)addCompletedHandler:(MTLCommandBufferHandler)block {
  if ([self isOpenFor:"addCompletedHandler"]) _handlers.push_back(block);
}

- (void)commit {
  if (![self isOpenFor:"commit"]) return;
  if (_encoding) [self refuse:"commit while an encoder is open"];
  if (countDown(&Settings::failCommandBuffer)) {
    _failure =
        makeError(MTLCommandBufferErrorPageFault, "Caused GPU Address Fault Error (injected)");
  }
  [self checkWorkingSet];
  _status = MTLCommandBufferStatusCommitted;
  withState([](State& state) {
    state.counters.commits++;
    state.hasCommittedSinceWait = true;
  });
  immortal<Gpu>().commit(self);
}

// Allocating past the working set succeeds. It is the work that fails.
- (void)checkWorkingSet {
  id<MTLDevice> device = theDevice();
  if (_failure == nil && device.currentAllocatedSize > device.recommendedMaxWorkingSetSize) {
    _failure = outOfMemoryError();
  }
}

- (void)waitUntilCompleted {
  if (_status == MTLCommandBufferStatusNotEnqueued) {
    return reportViolation("waitUntilCompleted before commit, which Metal would never return from");
  }
  withState([](State& state) {
    state.counters.waits++;
    if (std::exchange(state.hasCommittedSinceWait, false)) state.counters.roundTrips++;
  });
  // The status changes just before the command buffer is in the queue, hence the loop.
  while (!_finished) immortal<Gpu>().runUntil(_queue, [&] { return _finished.load(); });
  tellHost(_knownAtEnd);
}

- (bool)advanceAfter:(const Ended&)past {
  Timeline& timeline = _queue->_timeline;
  if (_status.exchange(MTLCommandBufferStatusScheduled) == MTLCommandBufferStatusCommitted) {
    timeline.beginCommandBuffer(_knownAtCommit);
    [self checkWorkingSet];
  }
  const Settings settings = currentSettings();
  for (const size_t first = _stepsDone; _stepsDone < _steps.size() && _failure == nil;
       _stepsDone++) {
    const Step& step = _steps[_stepsDone];
    if (step.event != nil) {
      if ([step.event hasReached:step.value telling:timeline]) continue;
      return _stepsDone > first;
    }
    const std::string violation = step.command({settings, _spent, timeline, past});
    if (!violation.empty()) {
      reportViolation(violation);
      _failure = makeError(MTLCommandBufferErrorPageFault, violation);
    } else if (settings.isTooLong(_spent)) {
      _failure = watchdogError(settings);
    }
  }
  [self finish];
  return true;
}

- (void)timeOut {
  reportViolation(concat("a command buffer waits for an event to reach ", _steps[_stepsDone].value,
                         ", which nothing signals"));
  _failure = timeoutError();
}

- (void)finish {
  _steps.clear();
  _knownAtEnd = _queue->_timeline.atCompletion();
  withState([&](State& state) {
    state.counters.work.add(_spent);
    state.counters.peakCommandBuffer.raiseTo(_spent);
  });
  _status = _failure == nil ? MTLCommandBufferStatusCompleted : MTLCommandBufferStatusError;
  if (!_handlers.empty()) tellHost(_knownAtEnd);
  for (const MTLCommandBufferHandler& handler : std::exchange(_handlers, {})) handler(self);
  _queue->_unfinished--;
  _finished = true;
}

@end
