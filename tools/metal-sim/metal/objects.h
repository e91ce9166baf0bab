// The classes behind Metal's protocols.
#pragma once

#import <Metal/Metal.h>

#include <atomic>
#include <functional>
#include <string>
#include <vector>

#include "control/control.h"
#include "gpu/dispatch.h"
#include "metal/hazards.h"
#include "objc/foundation.h"

namespace metalsim {

// What a command runs with.
struct Run {
  const Settings& settings;
  Work& spent;         // by its command buffer
  Timeline& timeline;  // of its queue
  const Ended& past;   // what has ended before all work that is still to run
};

// Encoded work. It holds on to what it uses, and returns its violation if it has one.
using Command = std::function<std::string(const Run&)>;

// Tells the queues that the host has signalled an event.
void wakeQueues();

id<MTLDevice> theDevice() NS_RETURNS_RETAINED;

}  // namespace metalsim

@interface SimObject : NSObject
@property(readonly) id<MTLDevice> device;
@end

@interface SimBuffer : SimObject <MTLBuffer>
// Nil if there is no memory.
- (instancetype)initWithLength:(NSUInteger)length options:(MTLResourceOptions)options;
// Unlike `contents`, this is there for private storage too.
- (std::byte*)memory;
- (metalsim::History&)history;
// It is resident while anything holds it so.
- (void)changeHolders:(int)change;
@end

@interface SimResidencySet : SimObject <MTLResidencySet>
- (void)changeHolders:(int)change;
@end

@interface SimEvent : SimObject <MTLSharedEvent>
- (void)signal:(uint64_t)value after:(metalsim::Ended)ended;
// If it has, the waiter's later passes follow the signal that took it there.
- (bool)hasReached:(uint64_t)value telling:(metalsim::Timeline&)waiter;
@end

@interface SimLibrary : SimObject <MTLLibrary>
- (instancetype)initWithSource:(NSString*)source
                       options:(MTLCompileOptions*)options
                         error:(NSError**)error;
@end

@interface SimPipeline : SimObject <MTLComputePipelineState> {
 @public
  metalsim::Specialization _specialization;
}
- (instancetype)initWithFunction:(id<MTLFunction>)function error:(NSError**)error;
@end

@interface SimQueue : SimObject <MTLCommandQueue>
@end

@interface SimCommandBuffer : SimObject <MTLCommandBuffer>
// Records a violation, and makes the command buffer fail.
- (void)refuse:(const std::string&)violation;
- (void)append:(metalsim::Command)command;
- (void)encoderEnded;
@end

@interface SimEncoder : SimObject <MTLCommandEncoder>
- (instancetype)initWithCommandBuffer:(SimCommandBuffer*)commandBuffer;
@end

@interface SimComputeEncoder : SimEncoder <MTLComputeCommandEncoder>
@end

@interface SimBlitEncoder : SimEncoder <MTLBlitCommandEncoder>
@end
