// A stack for each GPU thread that has to wait for others.
#pragma once

#include <cstddef>
#include <span>

#if (defined(__x86_64__) || defined(__aarch64__)) && !defined(METALSIM_UCONTEXT)
#define METALSIM_OWN_SWITCH
#else
#include <ucontext.h>
#endif

namespace metalsim {

class Fiber {
 public:
  // The memory of all stacks.
  static std::span<std::byte> stacks();

  // Makes the next switch to this fiber call `entry`, which never returns, on stack `index`.
  void start(unsigned index, void (*entry)());

  // Suspends the caller as this fiber, and resumes `next`.
  void switchTo(Fiber& next);

 private:
#ifdef METALSIM_OWN_SWITCH
  void* top_ = nullptr;
#else
  ucontext_t context_{};
#endif
};

// While it lives, this thread's arithmetic takes f32 subnormals for zero, as a GPU may.
class FlushSubnormals {
 public:
  FlushSubnormals();
  FlushSubnormals(const FlushSubnormals&) = delete;
  FlushSubnormals& operator=(const FlushSubnormals&) = delete;
  ~FlushSubnormals();

 private:
  unsigned long saved_ = 0;
};

}  // namespace metalsim
