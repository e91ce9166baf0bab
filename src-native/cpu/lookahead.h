// Prefetching for the kernels that stream the cache.
//
// Memory delivers most when it is asked for each line once, without a pause, in more than one
// stream. So a `Lookahead` runs a fixed distance ahead of a kernel, through both halves of a
// stretch of memory at once, and hands the kernel's loops a few lines at a time.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "cpu/scalar.h"

namespace metalkv::cpu {

constexpr size_t kLineBytes = 64;

constexpr size_t kStreams = 2;

// Adjacent cache lines in each stream. Addresses are numbers, since they may lie outside a buffer.
struct Lines {
  uintptr_t at = 0;  // in the first stream, as is `end`
  uintptr_t end = 0;
  size_t apart = 0;  // from one stream to the next

  static Lines around(const std::byte* first, size_t bytes) {
    const auto address = reinterpret_cast<uintptr_t>(first);
    const uintptr_t at = address / kLineBytes * kLineBytes;
    const size_t apart = roundUp(address + bytes - at, kStreams * kLineBytes) / kStreams;
    return {at, at + apart, apart};
  }

  // For an unrolled loop whose steps each read `bytes`: prefetches as much as step `index` reads.
  METALKV_INLINE void keepUp(size_t index, size_t bytes) {
    constexpr size_t kUnit = kStreams * kLineBytes;
    const size_t count = divideUp((index + 1) * bytes, kUnit) - divideUp(index * bytes, kUnit);
    METALKV_UNROLL
    for (size_t i = 0; i < count; i++) {
      if (__builtin_expect(at < end, 1)) prefetchNext();
    }
  }

  METALKV_INLINE void prefetchRest() {
    while (at < end) prefetchNext();
  }

 private:
  METALKV_INLINE void prefetchNext() {
    for (size_t stream = 0; stream < kStreams; stream++) prefetch(at + stream * apart);
    at += kLineBytes;
  }
};

class Lookahead {
 public:
  Lookahead() = default;

  // Goes through `stretches`, which must outlive it, from `lead` bytes on.
  Lookahead(std::span<const Lines> stretches, size_t lead) : stretches_(stretches) {
    owed_ = lead / kStreams;
    while (owed_ >= kLineBytes && !stretches_.empty()) take(0);
  }

  // The lines to prefetch while `bytes` more are read. They end with their stretch at the latest,
  // and the next call makes up for that.
  METALKV_INLINE Lines take(size_t bytes) {
    if (current_.at == current_.end && !stretches_.empty()) {
      current_ = stretches_.front();
      stretches_ = stretches_.subspan(1);
    }
    owed_ += divideUp(bytes, kStreams);
    const size_t taken = std::min(owed_ / kLineBytes * kLineBytes, current_.end - current_.at);
    owed_ -= taken;
    current_.at += taken;
    return {current_.at - taken, current_.at, current_.apart};
  }

 private:
  std::span<const Lines> stretches_;  // those not yet begun
  Lines current_;
  size_t owed_ = 0;  // bytes in each stream
};

}  // namespace metalkv::cpu
