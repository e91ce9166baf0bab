// Which earlier accesses to memory a barrier has ordered before the running thread's next one.
#pragma once

#include <array>
#include <cstdint>

#include "gpu/dispatch.h"
#include "msl/calls.h"

namespace metalsim {

// When an access happened (high bits), whether it was atomic, and by which thread. 0 is never.
using Stamp = uint32_t;

class Order {
 public:
  static constexpr Stamp kThreadBits = kMaxThreads - 1;
  static constexpr Stamp kAtomic = kMaxThreads;

  void beginDispatch(unsigned simdWidth) {
    *this = Order();
    simdShift_ = __builtin_ctz(simdWidth);
  }

  void beginThreadgroup() {
    tick();
    groupStart_ = now_;
  }

  void threadgroupBarrier(unsigned fences) {
    tick();
    for (const Fence fence : {kFenceDevice, kFenceThreadgroup}) {
      if ((fences & fence) != 0) barriers_[fence - 1].threadgroup = now_;
    }
  }

  void simdgroupBarrier(unsigned simdgroup, unsigned fences) {
    tick();
    for (const Fence fence : {kFenceDevice, kFenceThreadgroup}) {
      if ((fences & fence) != 0) barriers_[fence - 1].simdgroups[simdgroup] = now_;
    }
  }

  void setThread(unsigned thread) { thread_ = thread; }
  unsigned thread() const { return thread_; }
  unsigned simdgroupOf(Stamp stamp) const { return (stamp & kThreadBits) >> simdShift_; }
  Stamp stamp() const { return now_ | thread_; }

  // After two million threadgroups and barriers in one dispatch, stamps no longer tell times apart.
  bool isExhausted() const { return now_ == kLast; }

  bool isOfThisThreadgroup(Stamp stamp) const { return stamp >= groupStart_; }

  // For a stamp of this threadgroup.
  bool isOrdered(Stamp stamp, Fence fence) const {
    const Barriers& barriers = barriers_[fence - 1];
    if (stamp < barriers.threadgroup || (stamp & kThreadBits) == thread_) return true;
    const unsigned simdgroup = simdgroupOf(stamp);
    return simdgroup == simdgroupOf(thread_) && stamp < barriers.simdgroups[simdgroup];
  }

 private:
  static constexpr Stamp kTick = 2 * kAtomic;
  static constexpr Stamp kLast = ~(kTick - 1);

  // The times of the latest barriers.
  struct Barriers {
    Stamp threadgroup = 0;
    std::array<Stamp, kMaxThreads / 8> simdgroups{};
  };

  void tick() { now_ += isExhausted() ? 0 : kTick; }

  Stamp now_ = 0;
  Stamp groupStart_ = 0;
  unsigned thread_ = 0;
  unsigned simdShift_ = 0;
  std::array<Barriers, 2> barriers_{};
};

}  // namespace metalsim
