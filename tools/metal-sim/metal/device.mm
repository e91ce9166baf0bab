#include <cstdlib>
#include <cstring>

#include "metal/objects.h"
#include "objc/runtime.h"

using namespace metalsim;

@implementation SimObject

- (id<MTLDevice>)device {
  return theDevice();
}

@end

@interface SimDevice : NSObject <MTLDevice>
@end

@implementation SimDevice

- (NSString*)name {
  return makeString(currentSettings().name);
}

- (uint64_t)registryID {
  return 1;
}

- (BOOL)hasUnifiedMemory {
  return currentSettings().hasUnifiedMemory;
}

- (NSUInteger)maxBufferLength {
  return currentSettings().maxBufferLength;
}

- (uint64_t)recommendedMaxWorkingSetSize {
  return currentSettings().recommendedMaxWorkingSetSize;
}

- (NSUInteger)currentAllocatedSize {
  NSUInteger bytes = 0;
  withState([&](State& state) { bytes = state.allocatedBytes + state.settings.allocatedByOthers; });
  return bytes;
}

- (BOOL)supportsFamily:(MTLGPUFamily)family {
  const NSInteger needed = family == MTLGPUFamilyMetal3 ? MTLGPUFamilyApple7 : family;
  return needed <= 1000 + static_cast<NSInteger>(currentSettings().gpuFamily);
}

- (id<MTLSharedEvent>)newSharedEvent {
  return returnsNil("newSharedEvent") ? nil : [SimEvent new];
}

- (id<MTLResidencySet>)newResidencySetWithDescriptor:(MTLResidencySetDescriptor*)descriptor
                                               error:(NSError**)error {
  if (currentSettings().macOS < 15 || ![self supportsFamily:MTLGPUFamilyApple6]) {
    reportViolation("a residency set needs macOS 15, and a GPU of family Apple6 or later");
  } else if (descriptor == nil) {
    reportViolation("a residency set's descriptor is nil");
  } else if (!returnsNil("newResidencySet")) {
    return [SimResidencySet new];
  }
  if (error != nullptr) *error = makeError(1, "no residency set");
  return nil;
}

- (id<MTLCommandQueue>)newCommandQueue {
  return returnsNil("newCommandQueue") ? nil : [SimQueue new];
}

- (id<MTLBuffer>)newBufferWithLength:(NSUInteger)length options:(MTLResourceOptions)options {
  if (length == 0 || length > self.maxBufferLength) {
    reportViolation(
        concat("a buffer of ", length, " bytes: the length is from 1 to maxBufferLength"));
    return nil;
  }
  if (returnsNil("newBuffer") || countDown(&Settings::failAllocation)) return nil;
  return [[SimBuffer alloc] initWithLength:length options:options];
}

- (id<MTLLibrary>)newLibraryWithSource:(NSString*)source
                               options:(MTLCompileOptions*)options
                                 error:(NSError**)error {
  return [[SimLibrary alloc] initWithSource:source options:options error:error];
}

- (id<MTLComputePipelineState>)newComputePipelineStateWithFunction:(id<MTLFunction>)function
                                                             error:(NSError**)error {
  return [[SimPipeline alloc] initWithFunction:function error:error];
}

@end

id<MTLDevice> metalsim::theDevice() {
  static void* const device = [] {
    countObjects(-1);  // it lives as long as the process
    return (__bridge_retained void*)[SimDevice new];
  }();
  return (__bridge id<MTLDevice>)device;
}

bool metalsim_available(const char* versions) {
  const char* macOS = std::strstr(versions, "macOS ");
  return macOS == nullptr ||
         std::strtoul(macOS + std::strlen("macOS "), nullptr, 10) <= currentSettings().macOS;
}

id<MTLDevice> MTLCreateSystemDefaultDevice() {
  const Settings settings = currentSettings();
  return settings.noDevice || settings.noDefaultDevice ? nil : theDevice();
}

NSArray<id<MTLDevice>>* MTLCopyAllDevices() {
  return currentSettings().noDevice ? makeArray({}) : makeArray({theDevice()});
}
