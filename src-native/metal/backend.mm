// The Metal backend's entry points. Each runs in an autorelease pool.

#include "core/backend.h"

#include <memory>
#include <string>
#include <variant>

#include "core/error.h"
#include "metal/buffer.h"
#include "metal/context.h"
#include "metal/encode.h"
#include "metal/objc.h"
#include "metal/probe.h"

namespace metalkv {
namespace mtl {
namespace {

// The host reads and writes pages in place, which would cross a bus to a GPU with its own memory.
id<MTLDevice> findDevice() {
  id<MTLDevice> preferred = MTLCreateSystemDefaultDevice();
  if (preferred != nil && preferred.hasUnifiedMemory) return preferred;

  // Without a window server, as over SSH, there may be devices but no default one.
  NSArray<id<MTLDevice>>* devices = MTLCopyAllDevices();
  for (NSUInteger index = 0; index < devices.count; ++index) {
    id<MTLDevice> device = devices[index];
    if (device.hasUnifiedMemory) return device;
  }
  throw Error("ERR_UNSUPPORTED", devices.count == 0
                                     ? "This machine has no Metal device"
                                     : "This machine has no Metal device with unified memory");
}

class MetalBackend final : public Backend {
 public:
  explicit MetalBackend(const BackendOptions& options)
      : device_(findDevice()),
        residency_(std::make_shared<Residency>(device_)),
        pipelines_(std::make_unique<Pipelines>(device_)),
        context_(std::make_unique<Context>(*pipelines_, options)) {
    probeReductions(*context_);
    info_.name = toString(device_.name);
    info_.maxBufferBytes = device_.maxBufferLength;
    info_.workingSetBytes = device_.recommendedMaxWorkingSetSize;
    info_.workspaceBytes = context_->workspace.bytes();
    info_.workspaceBuffers = Workspace::kBuffers;
  }

  ~MetalBackend() override {
    @autoreleasepool {
      context_.reset();
      pipelines_.reset();
      device_ = nil;
    }
  }

  BackendInfo info() const override { return info_; }
  BackendStats stats() const override { return context_->stream.stats(); }

  std::unique_ptr<Buffer> allocate(uint64_t bytes) override {
    return inPool([&]() -> std::unique_ptr<Buffer> {
      // Metal would give the buffer, and then fail every command buffer.
      if (static_cast<double>(bytes) > headroom()) {
        throw workingSetError("allocate " + std::to_string(bytes) + " bytes");
      }
      id<MTLBuffer> buffer = nil;
      if (bytes > 0 && bytes <= info_.maxBufferBytes) {
        buffer = [device_ newBufferWithLength:bytes options:MTLResourceStorageModeShared];
      }
      if (buffer == nil || buffer.contents == nullptr) {
        throw Error("ERR_OUT_OF_MEMORY", "Metal could not allocate " + std::to_string(bytes) +
                                             " bytes; its largest buffer has " +
                                             std::to_string(info_.maxBufferBytes));
      }
      return std::make_unique<MetalBuffer>(buffer, bytes, residency_);
    });
  }

  double headroom() const override {
    // What checking a kernel takes for a moment, which no limit counts.
    constexpr uint64_t kReserveBytes = uint64_t{2} << 20;
    return static_cast<double>(info_.workingSetBytes) -
           static_cast<double>(device_.currentAllocatedSize + kReserveBytes);
  }

  void prepare(const Workload& workload) override {
    inPool([&] {
      prepareMoves(*pipelines_, workload.attention.planes);
      for (const char* kernel : {"kv_attend_merge", "kv_turn_queries", "kv_turn_results"}) {
        pipelines_->get(kernel);
      }
      AttendKernels(*pipelines_, workload.attention, true).buildAll();
      if (workload.indexKeys) prepareTopK(*pipelines_, *workload.indexKeys);
    });
  }

  std::vector<std::string> takeWarnings() override { return pipelines_->takeWarnings(); }

  Ticket submit(Op op) override {
    return inPool([&] {
      context_->stream.checkHealth();
      std::visit([&](const auto& work) { encode(*context_, work); }, op);
      return context_->stream.latest();
    });
  }

  void flush() override {
    inPool([&] {
      // The command buffer would fail, and every cache with it. Left open, it can run later.
      if (context_->stream.isOpen() && device_.currentAllocatedSize > info_.workingSetBytes) {
        throw workingSetError("run its work");
      }
      context_->stream.flush();
    });
  }

  Ticket completed() override {
    return inPool([&] { return context_->stream.completed(); });
  }

  void wait(Ticket ticket) override {
    inPool([&] { context_->stream.wait(ticket); });
  }

  void* nativeDevice() override { return (__bridge void*)device_; }
  void* nativeBuffer(Buffer& buffer) override { return MetalBuffer::handleOf(buffer); }

  std::unique_ptr<Buffer> adopt(void* native, uint64_t bytes) override {
    return inPool([&]() -> std::unique_ptr<Buffer> {
      id<MTLBuffer> buffer = (__bridge id<MTLBuffer>)native;
      const auto expect = [](bool holds, const std::string& what) {
        if (!holds) throw Error("ERR_INVALID_ARGUMENT", "Expected an MTLBuffer " + what);
      };
      expect(buffer != nil && buffer.device.registryID == device_.registryID, "of this device");
      expect(buffer.storageMode == MTLStorageModeShared, "in shared storage");
      expect(buffer.length >= bytes, "of at least " + std::to_string(bytes) + " bytes, received " +
                                         std::to_string(buffer.length));
      if (buffer.hazardTrackingMode == MTLHazardTrackingModeUntracked)
        context_->stream.orderPasses();
      return std::make_unique<MetalBuffer>(buffer, bytes);
    });
  }

  Turn yieldTurn() override {
    return inPool([&] {
      Stream& stream = context_->stream;
      stream.checkHealth();
      id<MTLCommandBuffer> commands = stream.commandBuffer();
      return Turn{(__bridge void*)commands, stream.latest()};
    });
  }

  void useEvent(EventUse use, void* native, uint64_t value) override {
    if (native == nullptr) throw Error("ERR_INVALID_ARGUMENT", "Expected an MTLSharedEvent");
    inPool([&] {
      id<MTLSharedEvent> event = (__bridge id<MTLSharedEvent>)native;
      context_->stream.orderPasses();
      id<MTLCommandBuffer> commands = context_->stream.commandBuffer();
      if (use == EventUse::Wait) return [commands encodeWaitForEvent:event value:value];
      [commands encodeSignalEvent:event value:value];
      context_->stream.flush();
    });
  }

 private:
  Error workingSetError(const std::string& action) const {
    return Error("ERR_OUT_OF_MEMORY", "Metal could not " + action + ": the process holds " +
                                          std::to_string(device_.currentAllocatedSize) +
                                          " bytes of the GPU's working set of " +
                                          std::to_string(info_.workingSetBytes));
  }

  id<MTLDevice> device_;
  std::shared_ptr<Residency> residency_;  // shared with buffers, which may outlive this
  std::unique_ptr<Pipelines> pipelines_;
  std::unique_ptr<Context> context_;
  BackendInfo info_;
};

}  // namespace
}  // namespace mtl

std::unique_ptr<Backend> openMetalBackend(const BackendOptions& options) {
  return mtl::inPool(
      [&]() -> std::unique_ptr<Backend> { return std::make_unique<mtl::MetalBackend>(options); });
}

}  // namespace metalkv
