// Each of these uses Metal rightly, or with one fault.
#include <algorithm>
#include <thread>
#include <vector>

#include "rig.h"

namespace {

void specialize(Rig& rig, MTLDataType type = MTLDataTypeUInt, NSUInteger index = 0) {
  const uint32_t base = 21;
  rig.constants = [MTLFunctionConstantValues new];
  [rig.constants setConstantValue:&base type:type atIndex:index];
}

void runSpecialized(Rig& rig, const char* kernel = "specialized_f32", NSUInteger bytes = 256) {
  rig.begin(kernel);
  [rig.encoder setThreadgroupMemoryLength:bytes atIndex:0];
  rig.run();
}

// A scenario that changes the encoder's state just before the dispatch.
Scenario rebinding(const Scenario& change) {
  return [change](Rig& rig, bool faulty) {
    rig.begin();
    change(rig, faulty);
    rig.run();
  };
}

Scenario settingBytes(NSUInteger right, NSUInteger wrong, NSUInteger rightIndex,
                      NSUInteger wrongIndex) {
  return rebinding([=](Rig& rig, bool faulty) {
    const std::vector<char> zeros(8192);
    [rig.encoder setBytes:zeros.data()
                   length:faulty ? wrong : right
                  atIndex:faulty ? wrongIndex : rightIndex];
  });
}

Scenario bindingAt(NSUInteger index, NSUInteger right, NSUInteger wrong) {
  return rebinding([=](Rig& rig, bool faulty) {
    [rig.encoder setBuffer:rig.makeBuffer() offset:faulty ? wrong : right atIndex:index];
  });
}

Scenarios makeScenarios() {
  Scenarios all;
  addLimitScenarios(all);
  addQueueScenarios(all);

  all["fast math"] = [](Rig& rig, bool faulty) {
    rig.options.fastMathEnabled = faulty;
    rig.pipeline("increment");
  };
  all["no language version"] = [](Rig& rig, bool faulty) {
    if (faulty) rig.options.languageVersion = [MTLCompileOptions new].languageVersion;
    rig.pipeline("increment");
  };
  all["another source"] = [](Rig& rig, bool faulty) {
    if (faulty) rig.source++;
    rig.pipeline("increment");
  };
  all["unspecialized function"] = [](Rig& rig, bool faulty) {
    if (!faulty) specialize(rig);
    runSpecialized(rig);
  };
  all["missing function constant"] = [](Rig& rig, bool faulty) {
    specialize(rig, MTLDataTypeUInt, faulty ? 7 : 0);
    runSpecialized(rig);
  };
  all["mistyped function constant"] = [](Rig& rig, bool faulty) {
    specialize(rig, faulty ? MTLDataTypeInt : MTLDataTypeUInt);
    runSpecialized(rig);
  };
  all["large threadgroup arrays"] = [](Rig& rig, bool faulty) {
    rig.begin(faulty ? "too_large" : "fits");
    rig.run();
  };
  all["large threadgroup total"] = [](Rig& rig, bool faulty) {
    runSpecialized(rig, "fits", faulty ? 16 : 0);
  };
  all["no threadgroup length"] = [](Rig& rig, bool faulty) {
    specialize(rig);
    runSpecialized(rig, "specialized_f32", faulty ? 0 : 256);
  };
  all["odd threadgroup length"] = [](Rig& rig, bool faulty) {
    specialize(rig);
    runSpecialized(rig, "specialized_f32", faulty ? 260 : 272);
  };

  all["missing binding"] = rebinding([](Rig& rig, bool faulty) {
    [rig.encoder setBuffer:faulty ? nil : rig.makeBuffer() offset:0 atIndex:0];
  });
  // No byte is reached through two arguments, even with the fault.
  all["aliased arguments"] = [](Rig& rig, bool faulty) {
    id<MTLBuffer> inputs = rig.makeBuffer();
    rig.begin("add");
    [rig.encoder setBuffer:inputs offset:0 atIndex:2];
    [rig.encoder setBuffer:faulty ? rig.buffer : inputs offset:Rig::kBytes / 2 atIndex:3];
    rig.run();
  };
  all["offset of no buffer"] = rebinding(
      [](Rig& rig, bool faulty) { [rig.encoder setBufferOffset:4 atIndex:faulty ? 2 : 0]; });
  all["misaligned binding"] = bindingAt(0, 4, 2);
  all["misaligned constant binding"] = bindingAt(1, 2048 + 32, 2048 + 16);
  all["binding past the end"] = bindingAt(2, Rig::kBytes - 4, Rig::kBytes);
  all["short binding"] = settingBytes(4, 3, 1, 1);
  all["long setBytes"] = settingBytes(4096, 4097, 1, 1);
  all["writable setBytes"] = settingBytes(512, 512, 2, 0);
  all["slot 31"] = settingBytes(4, 4, 30, 31);
  all["too many threads"] = [](Rig& rig, bool faulty) {
    rig.begin();
    rig.dispatch(1, faulty ? 1025 : 1024);
    rig.finish();
  };
  all["empty grid"] = rebinding([](Rig& rig, bool faulty) { rig.dispatch(faulty ? 0 : 1); });
  all["empty buffer"] = [](Rig& rig, bool faulty) {
    expectMade([rig.device newBufferWithLength:faulty ? 0 : 1 options:0]);
  };

  all["misaligned blit"] = [](Rig& rig, bool faulty) { rig.blit(faulty ? 2 : 4, 64, 16); };
  all["odd blit size"] = [](Rig& rig, bool faulty) { rig.blit(0, 64, faulty ? 6 : 8); };
  all["overlapping blit"] = [](Rig& rig, bool faulty) { rig.blit(0, faulty ? 60 : 64, 64); };
  all["blit past the end"] = [](Rig& rig, bool faulty) {
    rig.blit(0, Rig::kBytes - 16, faulty ? 20 : 16);
  };

  all["dependent blits"] = [](Rig& rig, bool faulty) {
    id<MTLBlitCommandEncoder> blit = [rig.commands blitCommandEncoder];
    [blit fillBuffer:rig.buffer range:NSMakeRange(0, faulty ? 20 : 16) value:0];
    [blit copyFromBuffer:rig.buffer
             sourceOffset:16
                 toBuffer:rig.buffer
        destinationOffset:64
                     size:16];
    [blit endEncoding];
    rig.finish();
  };

  all["two encoders"] = [](Rig& rig, bool faulty) {
    rig.begin();
    if (!faulty) rig.end();
    rig.blit(0, 64, 16);
  };
  all["ended encoder"] = [](Rig& rig, bool faulty) {
    rig.begin();
    if (faulty) [rig.encoder endEncoding];
    rig.run();
  };
  all["dropped encoder"] = [](Rig& rig, bool faulty) {
    rig.begin();
    if (!faulty) rig.end();
  };
  all["commit while encoding"] = [](Rig& rig, bool faulty) {
    rig.begin();
    if (!faulty) rig.end();
    [rig.commands commit];
    [rig.commands waitUntilCompleted];
  };
  all["second commit"] = [](Rig& rig, bool faulty) {
    if (faulty) [rig.commands commit];
    rig.finish();
  };
  all["wait before commit"] = [](Rig& rig, bool faulty) {
    if (faulty) [rig.commands waitUntilCompleted];
    rig.finish();
  };
  all["late handler"] = [](Rig& rig, bool faulty) {
    if (faulty) rig.finish();
    [rig.commands addCompletedHandler:^(id<MTLCommandBuffer>){
    }];
  };
  all["full queue"] = [](Rig& rig, bool faulty) {
    for (int i = 0; i < 64; i++) {
      id<MTLCommandBuffer> commands = [rig.queue commandBuffer];
      if (!faulty) [commands commit];
    }
  };
  all["no pool"] = [](Rig& rig, bool faulty) {
    std::thread([&] {
      if (faulty) return static_cast<void>(rig.device.name);
      @autoreleasepool {
        static_cast<void>(rig.device.name);
      }
    }).join();
  };

  // These leave their results in the buffer.

  all["leak"] = [](Rig& rig, bool faulty) {
    [[maybe_unused]] const void* leaked = faulty ? (__bridge_retained void*)rig.options : nullptr;
  };
  all["rebound buffer"] = rebinding(
      [](Rig& rig, bool /*faulty*/) { [rig.encoder setBuffer:rig.buffer offset:4 atIndex:0]; });
  all["three waits"] = [](Rig& rig, bool apart) {
    std::vector<id<MTLCommandBuffer>> committed;
    for (int i = 0; i < 3; i++) {
      committed.push_back(rig.commit());
      if (apart) await(committed.back());
    }
    if (!apart) std::ranges::for_each(committed, await);
  };
  all["pipeline on a thread"] = [](Rig& rig, bool /*faulty*/) {
    std::thread([&] {
      @autoreleasepool {
        rig.pipeline("increment");
      }
    }).join();
  };
  all["missing wait"] = [](Rig& rig, bool faulty) {
    rig.begin();
    rig.dispatch();
    rig.end();
    [rig.commands commit];
    if (!faulty) [rig.commands waitUntilCompleted];
  };
  all["polling"] = [](Rig& rig, bool /*faulty*/) {
    rig.begin();
    rig.dispatch();
    rig.end();
    [rig.commands commit];
    while (rig.commands.status != MTLCommandBufferStatusCompleted) std::this_thread::yield();
  };
  all["handlers"] = [](Rig& rig, bool /*faulty*/) {
    __block uint32_t calls = 0;
    uint32_t* words = rig.words();
    for (uint32_t i = 0; i < 100; i++) {
      [rig.commands addCompletedHandler:^(id<MTLCommandBuffer>) {
        words[calls++] = 1000 + i;
      }];
      [rig.commands commit];
      rig.commands = [rig.queue commandBuffer];
    }
    words[100] = calls;
    std::thread([&] {
      @autoreleasepool {
        rig.finish();
      }
    }).join();
  };
  all["function constants"] = [](Rig& rig, bool withExtra) {
    specialize(rig);
    if (withExtra) [rig.constants setConstantValue:&withExtra type:MTLDataTypeBool atIndex:1];
    runSpecialized(rig, withExtra ? "specialized_f16" : "specialized_f32");
  };
  all["huge buffer"] = [](Rig& rig, bool /*faulty*/) {
    constexpr NSUInteger kOffset = NSUInteger{5} << 30;
    id<MTLBuffer> huge = [rig.device newBufferWithLength:kOffset + 8 options:0];
    if (huge == nil) throw std::runtime_error("nil");
    id<MTLBlitCommandEncoder> blit = [rig.commands blitCommandEncoder];
    [blit fillBuffer:huge range:NSMakeRange(kOffset, 4) value:1];
    [blit endEncoding];
    blit = [rig.commands blitCommandEncoder];
    [blit copyFromBuffer:huge sourceOffset:kOffset toBuffer:rig.buffer destinationOffset:0 size:8];
    [blit endEncoding];
    rig.finish();
  };
  return all;
}

}  // namespace

const Scenario* findScenario(const std::string& name) {
  static const Scenarios all = makeScenarios();
  const auto found = all.find(name);
  return found == all.end() ? nullptr : &found->second;
}
