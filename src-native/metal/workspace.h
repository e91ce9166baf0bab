// The only device memory that the backend takes for itself.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>

#include "metal/objc.h"
#include "metal/stream.h"
#include "params.h"

namespace metalkv::mtl {

// Two halves. The host fills one, round and round, with tables that are too long for setBytes. The
// other is scratch memory, which only kernels touch, one operation after another. Each is a buffer
// of its own, because a writable argument of a kernel may not share its buffer with another.
class Workspace {
 public:
  static constexpr uint64_t kMaxInlineBytes = 4096;  // what setBytes takes
  static constexpr uint64_t kAlignment = 256;        // of a binding's offset, on any Mac
  static constexpr uint64_t kMinBytes = uint64_t{16} << 10;
  static constexpr uint32_t kBuffers = 2 + gpu::kSlots;

  Workspace(id<MTLDevice> device, uint64_t bytes);

  id<MTLBuffer> tables() const { return tables_; }
  id<MTLBuffer> scratch() const { return scratch_; }

  // A few bytes for a slot that a dispatch does not use. It must be bound, and it is writable.
  id<MTLBuffer> placeholder(uint32_t slot) const { return placeholders_[slot]; }

  uint64_t bytes() const { return 2 * half_; }
  uint64_t scratchBytes() const { return half_; }

  // The most entries that one table of a dispatch may have.
  template <typename Entry>
  size_t maxEntries() const {
    return std::max(kMaxInlineBytes, half_ / 4) / sizeof(Entry);
  }

  // Takes room in the table buffer until the stream's open command buffer ends, and gives its
  // offset. If the table buffer is full this waits for older work, and may commit.
  uint64_t lease(Stream& stream, uint64_t bytes);

 private:
  // Offsets here count on past the end of the table buffer.
  struct Lease {
    Ticket ticket;
    uint64_t start;
  };

  id<MTLBuffer> tables_;
  id<MTLBuffer> scratch_;
  std::array<id<MTLBuffer>, gpu::kSlots> placeholders_;
  uint64_t half_;
  uint64_t next_ = 0;
  std::deque<Lease> leases_;  // the first of each command buffer
};

}  // namespace metalkv::mtl
