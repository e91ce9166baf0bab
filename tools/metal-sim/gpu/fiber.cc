#include "gpu/fiber.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "gpu/dispatch.h"

// metalsim_switch(from, to) saves the registers that a call preserves, and changes stacks. It is
// an order of magnitude faster than swapcontext, which makes a system call.
#if defined(METALSIM_OWN_SWITCH) && defined(__x86_64__)
constexpr size_t kFrameWords = 8;  // six registers, the entry, and its return address
constexpr size_t kEntryWord = 6;
asm(R"(
  .text
  .p2align 4
metalsim_switch:
  .irp register, rbp, rbx, r12, r13, r14, r15
  push %\register
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp register, r15, r14, r13, r12, rbx, rbp
  pop %\register
  .endr
  ret
)");
#elif defined(METALSIM_OWN_SWITCH)
constexpr size_t kFrameWords = 20;
constexpr size_t kEntryWord = 11;  // x30
asm(R"(
  .macro metalsim_registers move
  \move x19, x20, [sp, 0]
  \move x21, x22, [sp, 16]
  \move x23, x24, [sp, 32]
  \move x25, x26, [sp, 48]
  \move x27, x28, [sp, 64]
  \move x29, x30, [sp, 80]
  \move d8, d9, [sp, 96]
  \move d10, d11, [sp, 112]
  \move d12, d13, [sp, 128]
  \move d14, d15, [sp, 144]
  .endm
  .text
  .p2align 4
metalsim_switch:
  sub sp, sp, 160
  metalsim_registers stp
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  metalsim_registers ldp
  add sp, sp, 160
  ret
)");
#endif

extern "C" [[gnu::visibility("hidden")]] void metalsim_switch(void** from, void* to);

namespace metalsim {
namespace {

constexpr size_t kStackBytes = size_t{512} << 10;
constexpr size_t kGuardBytes = size_t{64} << 10;

std::span<std::byte> stackAt(unsigned index) {
  // Tops at different offsets do not all compete for one set of the processor's cache.
  const size_t stagger = size_t{index} * 576 % kGuardBytes;
  return Fiber::stacks().subspan(index * kStackBytes + kGuardBytes,
                                 kStackBytes - kGuardBytes - stagger);
}

}  // namespace

std::span<std::byte> Fiber::stacks() {
  static const std::span<std::byte> memory = [] {
    const size_t bytes = kMaxThreads * kStackBytes;
    void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) {
      std::perror("Metal simulator: no memory for stacks");
      std::abort();
    }
    const std::span all(static_cast<std::byte*>(start), bytes);
    for (size_t at = 0; at < bytes; at += kStackBytes) mprotect(&all[at], kGuardBytes, PROT_NONE);
    return all;
  }();
  return memory;
}

#ifdef METALSIM_OWN_SWITCH

void Fiber::start(unsigned index, void (*entry)()) {
  const std::span<std::byte> stack = stackAt(index);
  auto* frame = reinterpret_cast<uintptr_t*>(stack.data() + stack.size()) - kFrameWords;
  std::fill_n(frame, kFrameWords, 0);
  frame[kEntryWord] = reinterpret_cast<uintptr_t>(entry);
  top_ = frame;
}

void Fiber::switchTo(Fiber& next) { metalsim_switch(&top_, next.top_); }

#else

void Fiber::start(unsigned index, void (*entry)()) {
  const std::span<std::byte> stack = stackAt(index);
  getcontext(&context_);
  context_.uc_stack.ss_sp = stack.data();
  context_.uc_stack.ss_size = stack.size();
  makecontext(&context_, entry, 0);
}

void Fiber::switchTo(Fiber& next) { swapcontext(&context_, &next.context_); }

#endif

FlushSubnormals::FlushSubnormals() {
#if defined(__x86_64__)
  constexpr unsigned kFlushInputsAndResults = 0x8040;
  saved_ = __builtin_ia32_stmxcsr();
  __builtin_ia32_ldmxcsr(saved_ | kFlushInputsAndResults);
#elif defined(__aarch64__)
  constexpr unsigned long kFlushToZero = 1UL << 24;
  saved_ = __builtin_arm_rsr64("fpcr");
  __builtin_arm_wsr64("fpcr", saved_ | kFlushToZero);
#endif
}

FlushSubnormals::~FlushSubnormals() {
#if defined(__x86_64__)
  __builtin_ia32_ldmxcsr(saved_);
#elif defined(__aarch64__)
  __builtin_arm_wsr64("fpcr", saved_);
#endif
}

}  // namespace metalsim
