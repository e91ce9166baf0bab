#import <Metal/Metal.h>

#include <array>
#include <initializer_list>
#include <stdexcept>

#include "kernels.h"
#include "shader-source.h"

namespace engine {
namespace {

using Sizes = std::array<uint32_t, 2>;

constexpr NSUInteger kThreads = 32;

// Nil if it cannot be built. A real engine would keep its pipelines.
id<MTLComputePipelineState> makePipeline(id<MTLDevice> device, const char* kernel) {
  NSString* source = [NSString stringWithUTF8String:metalkv::kShaderSource];
  NSString* name = [NSString stringWithUTF8String:kernel];
  if (source == nil || name == nil) return nil;
  MTLCompileOptions* options = [[MTLCompileOptions alloc] init];
  options.languageVersion = MTLLanguageVersion2_4;
  options.fastMathEnabled = NO;
  NSError* error = nil;
  id<MTLLibrary> library = [device newLibraryWithSource:source options:options error:&error];
  id<MTLFunction> function = [library newFunctionWithName:name];
  return function != nil ? [device newComputePipelineStateWithFunction:function error:&error] : nil;
}

// One thread for each of sizes[0].
void encode(id<MTLCommandBuffer> commands, id<MTLComputePipelineState> pipeline, Sizes sizes,
            std::initializer_list<Place> places) {
  id<MTLComputeCommandEncoder> encoder = [commands computeCommandEncoder];
  [encoder setComputePipelineState:pipeline];
  [encoder setBytes:sizes.data() length:sizeof(sizes) atIndex:0];
  NSUInteger index = 1;
  for (const Place& place : places) {
    [encoder setBuffer:(__bridge id<MTLBuffer>)place.native offset:place.offset atIndex:index++];
  }
  [encoder dispatchThreadgroups:MTLSizeMake((sizes[0] + kThreads - 1) / kThreads, 1, 1)
          threadsPerThreadgroup:MTLSizeMake(kThreads, 1, 1)];
  [encoder endEncoding];
}

// Node's threads have no autorelease pool, and an exception must not leave one.
void dispatch(Turn turn, const char* kernel, Sizes sizes, std::initializer_list<Place> places) {
  @autoreleasepool {
    if (auto pipeline = makePipeline((__bridge id<MTLDevice>)turn.device, kernel)) {
      encode((__bridge id<MTLCommandBuffer>)turn.commandBuffer, pipeline, sizes, places);
      return;
    }
  }
  throw std::runtime_error("Metal could not build the engine's kernel");
}

std::shared_ptr<void> hold(id object) {
  return {(__bridge_retained void*)object, [](void* owned) { (void)(__bridge_transfer id)owned; }};
}

}  // namespace

std::shared_ptr<void> allocate(void* device, uint64_t bytes, bool untracked) {
  MTLResourceOptions options = MTLResourceStorageModeShared;
  if (untracked) options |= MTLResourceHazardTrackingModeUntracked;
  @autoreleasepool {
    return hold([(__bridge id<MTLDevice>)device newBufferWithLength:bytes options:options]);
  }
}

Queue makeQueue(void* device) {
  @autoreleasepool {
    id<MTLDevice> metal = (__bridge id<MTLDevice>)device;
    return {hold([metal newCommandQueue]), hold([metal newSharedEvent])};
  }
}

void submit(void* device, const Queue& queue, uint64_t after,
            const std::function<void(Turn)>& encode) {
  id<MTLSharedEvent> event = (__bridge id<MTLSharedEvent>)queue.event.get();
  id<MTLCommandBuffer> commands = nil;
  @autoreleasepool {
    commands = [(__bridge id<MTLCommandQueue>)queue.queue.get() commandBuffer];
    [commands encodeWaitForEvent:event value:after];
  }
  encode({device, (__bridge void*)commands});
  @autoreleasepool {
    [commands encodeSignalEvent:event value:after + 1];
    [commands commit];
  }
}

void produce(Turn turn, Place target, uint32_t count, uint32_t first) {
  dispatch(turn, "produce", {count, first}, {target});
}

void score(Turn turn, Place keys, Place values, Place out, uint32_t tokens, uint32_t width) {
  dispatch(turn, "score", {tokens, width}, {keys, values, out});
}

}  // namespace engine
