#pragma once

#include <array>
#include <memory>

#include "core/backend.h"

namespace metalkv {

// Device memory in which the caller's arrays wait for queued work to read them. It has two halves,
// so that one fills while the other drains.
class Staging {
 public:
  static constexpr uint64_t kAlignment = 64;

  Staging(Backend& backend, uint64_t bytes) : backend_(backend), buffer_(backend.allocate(bytes)) {}

  Buffer& buffer() const { return *buffer_; }

  // The most that one operation can stage.
  uint64_t capacity() const { return buffer_->size() / 2; }

  static uint64_t padded(uint64_t bytes) { return (bytes + kAlignment - 1) & ~(kAlignment - 1); }

  // The offset of `bytes` bytes that the host may write now. `claim` must follow their use.
  uint64_t reserve(uint64_t bytes) {
    if (tickets_[half_] <= backend_.completed()) used_ = 0;
    if (used_ + bytes > capacity()) {
      backend_.finish(tickets_[1 - half_]);
      half_ = 1 - half_;
      used_ = 0;
    }
    const uint64_t offset = half_ * capacity() + used_;
    used_ += padded(bytes);
    return offset;
  }

  void claim(Ticket ticket) { tickets_[half_] = std::max(tickets_[half_], ticket); }

 private:
  Backend& backend_;
  std::unique_ptr<Buffer> buffer_;
  std::array<Ticket, 2> tickets_{};
  size_t half_ = 0;
  uint64_t used_ = 0;
};

}  // namespace metalkv
