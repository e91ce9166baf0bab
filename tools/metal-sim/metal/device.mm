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

id<MTLDevice> MTLCreateSystemDefaultDevice() {
  const Settings settings = currentSettings();
  return settings.noDevice || settings.noDefaultDevice ? nil : theDevice();
}

NSArray<id<MTLDevice>>* MTLCopyAllDevices() {
  return currentSettings().noDevice ? makeArray({}) : makeArray({theDevice()});
}
