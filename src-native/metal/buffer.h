#pragma once

#include "core/ops.h"
#include "metal/objc.h"

namespace metalkv::mtl {

// Keeps an MTLBuffer in shared storage alive. It needs nothing of the backend, and may outlive it.
class MetalBuffer final : public Buffer {
 public:
  MetalBuffer(id<MTLBuffer> buffer, uint64_t bytes)
      : Buffer(static_cast<std::byte*>(buffer.contents), bytes), buffer_(buffer) {}

  ~MetalBuffer() override {
    @autoreleasepool {
      buffer_ = nil;
    }
  }

  // The id<MTLBuffer> behind one of this backend's buffers, not retained.
  static void* handleOf(const Buffer& buffer) {
    return (__bridge void*)static_cast<const MetalBuffer&>(buffer).buffer_;
  }

 private:
  id<MTLBuffer> buffer_;
};

}  // namespace metalkv::mtl
