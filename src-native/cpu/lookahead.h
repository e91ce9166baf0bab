// Prefetching for the kernels that stream the cache.
//
// Memory delivers most when it is asked for each line once, in order, and without a pause. So a
// `Lookahead` runs a fixed distance ahead of a kernel, and hands its loops a few lines at a time.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "cpu/scalar.h"

namespace metalkv::cpu {

constexpr size_t kLineBytes = 64;

// Adjacent cache lines. Addresses are numbers here, since they may lie just outside a buffer.
struct Lines {
  uintptr_t at = 0;
  uintptr_t end = 0;

  static Lines around(const std::byte* first, size_t bytes) {
    const auto address = reinterpret_cast<uintptr_t>(first);
    return {address / kLineBytes * kLineBytes, roundUp(address + bytes, kLineBytes)};
  }

  METALKV_INLINE void prefetchOne() {
    if (__builtin_expect(at < end, 1)) prefetchNext();
  }

  METALKV_INLINE void prefetchRest() {
    while (at < end) prefetchNext();
  }

  // For an unrolled loop whose steps each read `bytes`: prefetches as many as step `index` reads.
  METALKV_INLINE void keepUp(size_t index, size_t bytes) {
    const size_t count =
        divideUp((index + 1) * bytes, kLineBytes) - divideUp(index * bytes, kLineBytes);
    METALKV_UNROLL
    for (size_t i = 0; i < count; i++) prefetchOne();
  }

 private:
  METALKV_INLINE void prefetchNext() {
    prefetch(at);
    at += kLineBytes;
  }
};

class Lookahead {
 public:
  Lookahead() = default;

  // Goes through `stretches`, which must outlive it, from `lead` bytes on.
  Lookahead(std::span<const Lines> stretches, size_t lead) : stretches_(stretches) {
    owed_ = lead;
    while (owed_ >= kLineBytes && !stretches_.empty()) take(0);
  }

  // The lines to prefetch while `bytes` more are read. They end with their stretch at the latest,
  // and the next call makes up for that.
  METALKV_INLINE Lines take(size_t bytes) {
    if (current_.at == current_.end && !stretches_.empty()) {
      current_ = stretches_.front();
      stretches_ = stretches_.subspan(1);
    }
    owed_ += bytes;
    const size_t taken = std::min(owed_ / kLineBytes * kLineBytes, current_.end - current_.at);
    owed_ -= taken;
    current_.at += taken;
    return {current_.at - taken, current_.at};
  }

 private:
  std::span<const Lines> stretches_;  // those not yet begun
  Lines current_;
  size_t owed_ = 0;
};

}  // namespace metalkv::cpu
