// Queues and command buffers. Committed work runs only when something cannot go on without it, on
// the thread that needs it. With the `eager` setting a background thread runs it at once.
#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>

#include "metal/objects.h"

using namespace metalsim;

@interface SimCommandBuffer () {
 @public
  SimQueue* _queue;
  std::atomic<bool> _finished;  // its handlers have returned too
}
- (void)run;
@end

@interface SimQueue () {
 @public
  std::atomic<unsigned> _unfinished;
}
@end

namespace {

constexpr unsigned kMaxUnfinished = 64;

class Gpu {
 public:
  void commit(SimCommandBuffer* commandBuffer, bool eager) {
    const std::lock_guard lock(mutex_);
    committed_.push_back(commandBuffer);
    if (!eager) return;
    if (!std::exchange(hasThread_, true)) std::thread([this] { runEagerly(); }).detach();
    woken_ = true;
    wake_.notify_one();
  }

  // Runs the commands of `queue`, or of all queues if it is nil, until `done` or none is left.
  void runUntil(SimQueue* queue, const std::function<bool()>& done) {
    while (!done()) {
      const std::lock_guard turn(running_);
      if (done()) return;
      @autoreleasepool {
        SimCommandBuffer* next = takeOldest(queue);
        if (next == nil) return;
        [next run];
      }
    }
  }

  void drain() {
    runUntil(nil, [] { return false; });
  }

 private:
  SimCommandBuffer* takeOldest(SimQueue* queue) {
    const std::lock_guard lock(mutex_);
    for (auto each = committed_.begin(); each != committed_.end(); ++each) {
      SimCommandBuffer* oldest = *each;
      if (queue != nil && oldest->_queue != queue) continue;
      committed_.erase(each);
      return oldest;
    }
    return nil;
  }

  [[noreturn]] void runEagerly() {
    for (;;) {
      {
        std::unique_lock lock(mutex_);
        wake_.wait(lock, [this] { return std::exchange(woken_, false); });
      }
      drain();
    }
  }

  std::mutex running_;
  std::mutex mutex_;  // guards what follows
  std::deque<SimCommandBuffer*> committed_;
  std::condition_variable wake_;
  bool woken_ = false;
  bool hasThread_ = false;
};

}  // namespace

void metalsim::drainQueues() { immortal<Gpu>().drain(); }

@implementation SimQueue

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
  std::vector<Command> _commands;
  std::vector<MTLCommandBufferHandler> _handlers;
  NSError* _failure;  // others may see it once the status is Error
  bool _encoding;
}

- (void)dealloc {
  if (_status == MTLCommandBufferStatusNotEnqueued) _queue->_unfinished--;
}

- (MTLCommandBufferStatus)status {
  return _status;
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

- (bool)beginEncoder:(const char*)selector {
  if (returnsNil(selector) || ![self isOpenFor:selector]) return false;
  if (!std::exchange(_encoding, true)) return true;
  [self refuse:concat(selector, " while another encoder is open")];
  return false;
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
  if ([self isOpenFor:"encoding"]) _commands.push_back(std::move(command));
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
  _status = MTLCommandBufferStatusCommitted;
  count(&Counters::commits);
  immortal<Gpu>().commit(self, currentSettings().eager);
}

- (void)waitUntilCompleted {
  if (_status == MTLCommandBufferStatusNotEnqueued) {
    return reportViolation("waitUntilCompleted before commit, which Metal would never return from");
  }
  count(&Counters::waits);
  // The status changes just before the command buffer is in the queue, hence the loop.
  while (!_finished) immortal<Gpu>().runUntil(_queue, [&] { return _finished.load(); });
}

- (void)run {
  _status = MTLCommandBufferStatusScheduled;
  const Settings settings = currentSettings();
  for (const Command& command : std::exchange(_commands, {})) {
    if (_failure != nil) break;
    const std::string violation = command(settings);
    if (violation.empty()) continue;
    reportViolation(violation);
    _failure = makeError(MTLCommandBufferErrorPageFault, violation);
  }
  _status = _failure == nil ? MTLCommandBufferStatusCompleted : MTLCommandBufferStatusError;
  for (const MTLCommandBufferHandler& handler : std::exchange(_handlers, {})) handler(self);
  _queue->_unfinished--;
  _finished = true;
}

@end
