#pragma once

#include <memory>
#include <utility>

#include "core/ops.h"
#include "metal/objc.h"
#include "metal/residency.h"

namespace metalkv::mtl {

// Keeps an MTLBuffer in shared storage alive. It needs nothing of the backend, and may outlive it.
class MetalBuffer final : public Buffer {
 public:
  MetalBuffer(id<MTLBuffer> buffer, uint64_t bytes, std::shared_ptr<Residency> residency = {})
      : Buffer(static_cast<std::byte*>(buffer.contents), bytes),
        buffer_(buffer),
        residency_(std::move(residency)) {
    if (residency_) residency_->add(buffer_);
  }

  ~MetalBuffer() override {
    @autoreleasepool {
      if (residency_) residency_->remove(buffer_);
      buffer_ = nil;
    }
  }

  // The id<MTLBuffer> behind one of this backend's buffers, not retained.
  static void* handleOf(const Buffer& buffer) {
    return (__bridge void*)static_cast<const MetalBuffer&>(buffer).buffer_;
  }

 private:
  id<MTLBuffer> buffer_;
  std::shared_ptr<Residency> residency_;
};

}  // namespace metalkv::mtl
