#pragma once

#include <array>
#include <memory>

#include "core/backend.h"

namespace metalkv {

// Device memory in which the caller's arrays wait for queued work to read them. It has two halves,
// so that one fills while the other drains. Arrays too large for a half spill into a buffer of
// their own, for one operation at a time. No memory limit counts that buffer.
class Staging {
 public:
  static constexpr uint64_t kAlignment = 64;

  Staging(Backend& backend, uint64_t bytes) : backend_(backend), buffer_(backend.allocate(bytes)) {}

  struct Room {
    Buffer* buffer;
    uint64_t offset;
  };

  // The most that one operation can stage without spilling.
  uint64_t capacity() const { return buffer_->size() / 2; }

  static uint64_t padded(uint64_t bytes) { return (bytes + kAlignment - 1) & ~(kAlignment - 1); }

  // `bytes` bytes that the host may write now. `claim` must follow their use.
  Room reserve(uint64_t bytes) {
    spilling_ = bytes > capacity();
    if (spilling_) {
      backend_.finish(spillTicket_);
      dropSpill();
      spill_ = backend_.allocate((bytes + kBufferUnit - 1) / kBufferUnit * kBufferUnit);
      return {spill_.get(), 0};
    }
    if (tickets_[half_] <= backend_.completed()) used_ = 0;
    if (used_ + bytes > capacity()) {
      backend_.finish(tickets_[1 - half_]);
      half_ = 1 - half_;
      used_ = 0;
    }
    const uint64_t offset = half_ * capacity() + used_;
    used_ += padded(bytes);
    return {buffer_.get(), offset};
  }

  void claim(Ticket ticket) {
    Ticket& last = spilling_ ? spillTicket_ : tickets_[half_];
    last = std::max(last, ticket);
  }

  // Frees the buffer of the last spill, if its work has ended.
  void dropSpill() {
    if (spill_ && spillTicket_ <= backend_.completed()) spill_.reset();
  }

 private:
  Backend& backend_;
  std::unique_ptr<Buffer> buffer_;
  std::array<Ticket, 2> tickets_{};
  size_t half_ = 0;
  uint64_t used_ = 0;
  std::unique_ptr<Buffer> spill_;
  Ticket spillTicket_ = 0;
  bool spilling_ = false;
};

}  // namespace metalkv
