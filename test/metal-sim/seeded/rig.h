// A right use of Metal, in steps, from which each scenario departs in one way.
#pragma once

#import <Metal/Metal.h>

#include <cstdint>
#include <functional>
#include <map>
#include <numeric>
#include <stdexcept>
#include <string>
#include <utility>

#include "shader-source.h"

inline void expectMade(id object, NSError* error = nil) {
  if (object == nil)
    throw std::runtime_error(error ? error.localizedDescription.UTF8String : "nil");
}

inline void await(id<MTLCommandBuffer> commands) {
  [commands waitUntilCompleted];
  if (commands.status != MTLCommandBufferStatusCompleted) expectMade(nil, commands.error);
}

struct Rig {
  static constexpr NSUInteger kWords = 1024;
  static constexpr NSUInteger kBytes = kWords * sizeof(uint32_t);
  static constexpr NSUInteger kThreads = 64;

  Rig() {
    device = MTLCreateSystemDefaultDevice();
    if (device == nil) device = MTLCopyAllDevices().firstObject;
    expectMade(device);
    queue = [device newCommandQueue];
    commands = [queue commandBuffer];
    expectMade(commands);
    buffer = makeBuffer();
    std::iota(words(), words() + kWords, 0);
    options = [MTLCompileOptions new];
    options.fastMathEnabled = NO;
    options.languageVersion = MTLLanguageVersion3_0;
  }

  id<MTLBuffer> makeBuffer(MTLResourceOptions kind = MTLResourceStorageModeShared) const {
    id<MTLBuffer> made = [device newBufferWithLength:kBytes options:kind];
    expectMade(made);
    return made;
  }

  id<MTLSharedEvent> makeEvent() const {
    id<MTLSharedEvent> made = [device newSharedEvent];
    expectMade(made);
    return made;
  }

  uint32_t* words() const { return static_cast<uint32_t*>(buffer.contents); }

  id<MTLComputePipelineState> pipeline(const char* kernel) const {
    NSError* error = nil;
    id<MTLLibrary> library = [device newLibraryWithSource:@(source) options:options error:&error];
    expectMade(library, error);
    id<MTLFunction> function = constants ? [library newFunctionWithName:@(kernel)
                                                         constantValues:constants
                                                                  error:&error]
                                         : [library newFunctionWithName:@(kernel)];
    expectMade(function, error);
    id<MTLComputePipelineState> state = [device newComputePipelineStateWithFunction:function
                                                                              error:&error];
    expectMade(state, error);
    return state;
  }

  // Opens an encoder with everything bound.
  void begin(const char* kernel = "increment", uint32_t faulty = 0) {
    id<MTLComputePipelineState> state = pipeline(kernel);
    encoder = [commands computeCommandEncoder];
    [encoder setComputePipelineState:state];
    [encoder setBuffer:buffer offset:0 atIndex:0];
    [encoder setBytes:&faulty length:sizeof faulty atIndex:1];
  }

  void dispatch(NSUInteger groups = 2, NSUInteger threads = kThreads) const {
    [encoder dispatchThreadgroups:MTLSizeMake(groups, 1, 1)
            threadsPerThreadgroup:MTLSizeMake(threads, 1, 1)];
  }

  void end() {
    [encoder endEncoding];
    encoder = nil;
  }

  // Commits the command buffer, gives it, and opens the next.
  id<MTLCommandBuffer> commit() {
    end();
    [commands commit];
    return std::exchange(commands, [queue commandBuffer]);
  }

  void finish() {
    end();
    [commands commit];
    await(commands);
  }

  void run() {
    dispatch();
    finish();
  }

  void blit(NSUInteger from, NSUInteger to, NSUInteger bytes) {
    id<MTLBlitCommandEncoder> blit = [commands blitCommandEncoder];
    [blit copyFromBuffer:buffer sourceOffset:from toBuffer:buffer destinationOffset:to size:bytes];
    [blit endEncoding];
    finish();
  }

  const char* source = metalkv::kShaderSource;
  id<MTLDevice> device;
  id<MTLCommandQueue> queue;
  id<MTLCommandBuffer> commands;
  id<MTLComputeCommandEncoder> encoder;
  id<MTLBuffer> buffer;
  MTLCompileOptions* options;
  MTLFunctionConstantValues* constants;
};

using Scenario = std::function<void(Rig& rig, bool faulty)>;

using Scenarios = std::map<std::string, Scenario>;

void addLimitScenarios(Scenarios& all);
void addQueueScenarios(Scenarios& all);

// Null if there is no such scenario.
const Scenario* findScenario(const std::string& name);
