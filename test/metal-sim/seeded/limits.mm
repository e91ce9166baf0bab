// Scenarios for the watchdog, the working set and residency sets.
#include <stdexcept>

#include "control/control.h"
#include "rig.h"

namespace {

bool hasResidencySets(id<MTLDevice> device) {
  if (__builtin_available(macOS 15, *)) return [device supportsFamily:MTLGPUFamilyApple6];
  return false;
}

id<MTLResidencySet> makeSet(id<MTLDevice> device) {
  NSError* error = nil;
  id<MTLResidencySet> set = [device newResidencySetWithDescriptor:[MTLResidencySetDescriptor new]
                                                            error:&error];
  if (set == nil) throw std::runtime_error(error ? error.localizedDescription.UTF8String : "nil");
  return set;
}

// Does something four times, in one command buffer or in two.
Scenario repeating(const std::function<void(Rig&)>& encode) {
  return [encode](Rig& rig, bool inOne) {
    for (int i = 0; i < 4; i++) {
      if (i == 2 && !inOne) await(rig.commit());
      encode(rig);
    }
    rig.finish();
  };
}

Scenario dispatching(const char* kernel) {
  return repeating([kernel](Rig& rig) {
    rig.begin(kernel);
    rig.dispatch();
    rig.end();
  });
}

}  // namespace

void addLimitScenarios(Scenarios& all) {
  all["long arithmetic"] = dispatching("counted");
  all["long products"] = dispatching("product_f32");
  all["long fills"] = repeating([](Rig& rig) {
    id<MTLBlitCommandEncoder> blit = [rig.commands blitCommandEncoder];
    [blit fillBuffer:rig.buffer range:NSMakeRange(0, Rig::kBytes) value:0];
    [blit endEncoding];
  });
  all["endless grid"] = [](Rig& rig, bool /*faulty*/) {
    rig.begin("skipped_matrix_load");
    rig.dispatch(1 << 24);
    rig.finish();
  };

  // Takes a megabyte. The right version first looks for room, and does without if there is none.
  all["working set"] = [](Rig& rig, bool faulty) {
    constexpr NSUInteger kBytes = 1 << 20;
    id<MTLDevice> device = rig.device;
    id<MTLBuffer> extra = nil;
    if (faulty || device.currentAllocatedSize + kBytes <= device.recommendedMaxWorkingSetSize) {
      extra = [device newBufferWithLength:kBytes options:0];
      expectMade(extra);
    }
    rig.begin();
    rig.run();
    rig.words()[0] = device.currentAllocatedSize;
    rig.words()[1] = extra.allocatedSize;
  };

  all["unchecked residency set"] = [](Rig& rig, bool faulty) {
    if (faulty || hasResidencySets(rig.device)) makeSet(rig.device);
  };
  all["33 residency sets"] = [](Rig& rig, bool faulty) {
    for (int i = 0; i < (faulty ? 33 : 32); i++) [rig.queue addResidencySet:makeSet(rig.device)];
  };
  // After each step, notes how many buffers are alive and how many are resident.
  all["residency"] = [](Rig& rig, bool onQueue) {
    uint32_t* next = rig.words();
    const auto note = [&] {
      metalsim::withState([&](metalsim::State& state) {
        *next++ = state.liveBuffers;
        *next++ = state.residentBytes / Rig::kBytes;
      });
    };
    id<MTLResidencySet> set = makeSet(rig.device);
    id<MTLBuffer> second = [rig.device newBufferWithLength:Rig::kBytes options:0];
    if (second == nil) throw std::runtime_error("nil");
    [set addAllocation:rig.buffer];
    [set commit];
    note();
    onQueue ? [rig.queue addResidencySet:set] : [set requestResidency];
    [set addAllocation:second];
    note();
    [set commit];
    note();
    [set removeAllocation:second];
    second = nil;
    note();
    [set commit];
    note();
    onQueue ? [rig.queue removeResidencySet:set] : [set endResidency];
    note();
  };
}
