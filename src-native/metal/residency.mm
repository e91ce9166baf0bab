#include "metal/residency.h"

namespace metalkv::mtl {

#if __MAC_OS_X_VERSION_MAX_ALLOWED >= 150000

Residency::Residency(id<MTLDevice> device) {
  if (__builtin_available(macOS 15, *)) {
    // The GPUs of virtual machines are of an older family, and crash if they are asked.
    if (![device supportsFamily:MTLGPUFamilyApple6]) return;
    MTLResidencySetDescriptor* descriptor = [[MTLResidencySetDescriptor alloc] init];
    NSError* error = nil;
    set_ = [device newResidencySetWithDescriptor:descriptor error:&error];
  }
}

Residency::~Residency() {
  @autoreleasepool {
    if (__builtin_available(macOS 15, *)) [static_cast<id<MTLResidencySet>>(set_) endResidency];
    set_ = nil;
  }
}

void Residency::add(id<MTLBuffer> buffer) {
  if (__builtin_available(macOS 15, *)) {
    const std::lock_guard lock(mutex_);
    id<MTLResidencySet> set = set_;
    [set addAllocation:buffer];
    [set commit];
    [set requestResidency];
  }
}

void Residency::remove(id<MTLBuffer> buffer) {
  if (__builtin_available(macOS 15, *)) {
    const std::lock_guard lock(mutex_);
    id<MTLResidencySet> set = set_;
    [set removeAllocation:buffer];
    [set commit];
  }
}

#else

Residency::Residency(id<MTLDevice> /*device*/) {}
Residency::~Residency() = default;
void Residency::add(id<MTLBuffer> /*buffer*/) {}
void Residency::remove(id<MTLBuffer> /*buffer*/) {}

#endif

}  // namespace metalkv::mtl
