// The only device memory that the backend takes for itself.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>

#include "metal/objc.h"
#include "metal/stream.h"

namespace metalkv::mtl {

// One buffer in two halves. The host fills the first, a ring, with tables that are too long for
// setBytes. The second is scratch memory, which only kernels touch, one operation after another.
class Workspace {
 public:
  static constexpr uint64_t kMaxInlineBytes = 4096;  // what setBytes takes
  static constexpr uint64_t kAlignment = 256;        // of a binding's offset, on any Mac

  Workspace(id<MTLDevice> device, uint64_t bytes);

  id<MTLBuffer> buffer() const { return buffer_; }
  std::byte* data() const { return data_; }
  uint64_t bytes() const { return 2 * half_; }
  uint64_t scratchOffset() const { return half_; }
  uint64_t scratchBytes() const { return half_; }

  // The most entries that one table of a dispatch may have.
  template <typename Entry>
  size_t maxEntries() const {
    return std::max(kMaxInlineBytes, half_ / 4) / sizeof(Entry);
  }

  // Takes room in the ring until the stream's open command buffer ends, and gives its offset. If
  // the ring is full this waits for older work, and may commit.
  uint64_t lease(Stream& stream, uint64_t bytes);

 private:
  // Offsets here count on past the end of the ring.
  struct Lease {
    Ticket ticket;
    uint64_t start;
  };

  id<MTLBuffer> buffer_;
  std::byte* data_ = nullptr;
  uint64_t half_;
  uint64_t next_ = 0;
  std::deque<Lease> leases_;  // the first of each command buffer
};

}  // namespace metalkv::mtl
