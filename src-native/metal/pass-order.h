// Keeps the passes of a queue in order where Metal does not. A pass is the work of one encoder.
//
// Metal orders passes only by the tracked buffers that they share, and an engine's event orders
// only those of the command buffer that it is in. So once an engine has brought an untracked buffer
// or an event, each pass waits for a signal from the one before it. Until then this encodes
// nothing.
#pragma once

#include <cstdint>
#include <utility>

#include "core/error.h"
#include "metal/objc.h"

namespace metalkv::mtl {

class PassOrder {
 public:
  explicit PassOrder(id<MTLDevice> device) : event_([device newSharedEvent]) {}

  bool isEnforced() const { return enforced_; }

  void enforce() {
    if (event_ == nil) throw Error("ERR_DEVICE", "Metal could not make an event");
    enforced_ = true;
  }

  // These two need a command buffer with no encoder open.
  void beforePass(id<MTLCommandBuffer> commands) {
    signalLastPass(commands);
    if (enforced_) [commands encodeWaitForEvent:event_ value:signals_];
    hasNewPass_ = true;
  }

  void beforeCommit(id<MTLCommandBuffer> commands) { signalLastPass(commands); }

  // A command buffer that fails may never signal, so this lets go of those behind it. Any thread
  // may call it.
  void abandon() const { event_.signaledValue = UINT64_MAX; }

 private:
  void signalLastPass(id<MTLCommandBuffer> commands) {
    if (enforced_ && std::exchange(hasNewPass_, false)) {
      [commands encodeSignalEvent:event_ value:++signals_];
    }
  }

  id<MTLSharedEvent> event_;
  bool enforced_ = false;
  bool hasNewPass_ = false;  // since the last signal
  uint64_t signals_ = 0;
};

}  // namespace metalkv::mtl
