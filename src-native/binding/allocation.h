#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "core/backend.h"

namespace metalkv {

enum class Access : uint8_t { Read, Write };

// A buffer, and which queued work touches which part of it. That tells the host when it may.
class Allocation : public std::enable_shared_from_this<Allocation> {
 public:
  // `onFree` runs after the buffer is gone; it hands wrapped memory back to its engine.
  explicit Allocation(std::unique_ptr<Buffer> buffer, std::function<void()> onFree = {},
                      uint64_t origin = 0)
      : buffer_(std::move(buffer)), onFree_(std::move(onFree)), origin_(origin) {}
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;

  ~Allocation() {
    buffer_.reset();
    if (onFree_) onFree_();
  }

  Buffer& buffer() const { return *buffer_; }
  // JavaScript sees the buffer from this byte on, which is 0 unless an engine wrapped a part of it.
  uint64_t origin() const { return origin_; }
  uint64_t size() const { return buffer_->size() - origin_; }
  Ticket lastUse() const { return lastUse_; }

  // The ticket that has to complete before the host may access these bytes.
  Ticket blocker(uint64_t offset, uint64_t bytes, Access access) const {
    Ticket ticket = 0;
    if (granules_.empty()) return ticket;
    for (uint64_t i = offset / kGranuleBytes; i * kGranuleBytes < offset + bytes; i++) {
      ticket = std::max(ticket, access == Access::Write ? granules_[i].used : granules_[i].written);
    }
    return ticket;
  }

  void mark(uint64_t offset, uint64_t bytes, Access access, Ticket ticket) {
    if (granules_.empty()) granules_.resize(buffer_->size() / kGranuleBytes + 1);
    for (uint64_t i = offset / kGranuleBytes; i * kGranuleBytes < offset + bytes; i++) {
      granules_[i].used = ticket;
      if (access == Access::Write) granules_[i].written = ticket;
    }
    lastUse_ = ticket;
  }

 private:
  static constexpr uint64_t kGranuleBytes = 16384;

  struct Granule {
    Ticket used = 0;
    Ticket written = 0;
  };

  std::unique_ptr<Buffer> buffer_;
  std::function<void()> onFree_;
  uint64_t origin_;
  std::vector<Granule> granules_;  // empty until work on the buffer is first queued
  Ticket lastUse_ = 0;
};

// A checked range of an allocation, and what an operation does to it.
struct Touch {
  Allocation* allocation = nullptr;
  uint64_t offset = 0;
  uint64_t bytes = 0;
  Access access = Access::Read;

  std::byte* data() const { return allocation->buffer().data() + offset; }
};

}  // namespace metalkv
