// What the binding needs from Metal and from the CPU.
#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/ops.h"

namespace metalkv {

// Names a point in a backend's queue. Later work has no smaller one, except that work which has
// already run gets 0, which is always complete.
using Ticket = uint64_t;

// The size of every buffer that a backend allocates is a multiple of this.
constexpr uint64_t kBufferUnit = 16384;

struct BackendOptions {
  uint32_t threads = 1;         // the most threads that CPU work may keep busy at once
  uint64_t workspaceBytes = 0;  // the most device memory that the backend may take for itself
  // macOS ends a command buffer that holds the GPU for long, so none gets more work than this. The
  // unit is a multiply-add; see metal/stream.h.
  uint64_t commandBufferWork = uint64_t{1} << 34;
};

// A cache whose kernels should be built before it is used.
struct Workload {
  AttendGeometry attention;
  std::optional<DType> indexKeys;  // if it selects by top-k
};

struct BackendInfo {
  std::string name;
  uint64_t maxBufferBytes = 0;
  uint64_t workingSetBytes = 0;  // what the device recommends at most; 0 if it does not say
  uint64_t workspaceBytes = 0;   // device memory that the backend took for itself when it opened
  uint32_t workspaceBuffers = 0;
};

struct BackendStats {
  uint64_t dispatches = 0;      // kernels and blits encoded; on the CPU, operations
  uint64_t commandBuffers = 0;  // begun; none on the CPU
};

// Runs operations in the order of submission, each seeing the results of those before it.
//
// One thread calls every method, except that any thread may call `wait` and `prepare` at any time.
// Failures are thrown as `Error`. The destructor waits for running work, and may drop work that has
// not begun.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual BackendInfo info() const = 0;
  virtual BackendStats stats() const = 0;

  // Aligned to at least 4 KiB, with undefined contents. The buffer may outlive the backend, and be
  // destroyed on any thread. Throws ERR_OUT_OF_MEMORY.
  virtual std::unique_ptr<Buffer> allocate(uint64_t bytes) = 0;

  // The bytes that the whole process may still allocate on the device. Negative if it has too many.
  virtual double headroom() const { return std::numeric_limits<double>::infinity(); }

  // Builds and checks the kernels that operations on such a cache would otherwise wait for.
  virtual void prepare(const Workload& /*workload*/) {}

  // What the user should hear of, since the last call.
  virtual std::vector<std::string> takeWarnings() { return {}; }

  // Queues or runs `op`, whose results exist once the ticket is complete. Only a TopKOp or an
  // AttendOp may be refused for want of workspace, and then before it has written anything.
  virtual Ticket submit(Op op) = 0;

  // Runs `op` before it returns, if `submit` would. Its tensors may then lie in any host memory.
  virtual bool runAtOnce(const Op& /*op*/) { return false; }

  // Lets everything submitted so far run, without waiting for it.
  virtual void flush() = 0;

  // The latest ticket that is complete. It never blocks, and never passes failed work.
  virtual Ticket completed() = 0;

  // Blocks until a flushed ticket's work has ended, well or not. Once any work has failed, this and
  // `submit` throw ERR_DEVICE for good.
  virtual void wait(Ticket ticket) = 0;

  // Like `wait`, for any ticket, but it does nothing if that is complete.
  void finish(Ticket ticket) {
    if (ticket <= completed()) return;
    flush();
    wait(ticket);
  }

  // For engines with kernels of their own: the id<MTLDevice>, or null on the CPU.
  virtual void* nativeDevice() { return nullptr; }

  // The id<MTLBuffer> behind one of this backend's buffers, or null on the CPU.
  virtual void* nativeBuffer(Buffer& /*buffer*/) { return nullptr; }

  // Shares an engine's memory: an id<MTLBuffer> in shared storage, which the result retains, or on
  // the CPU a pointer to `bytes` bytes. Its size and alignment may be anything.
  virtual std::unique_ptr<Buffer> adopt(void* native, uint64_t bytes) = 0;

  // Where an engine's work goes so that it runs in order with ours.
  struct Turn {
    void* commandBuffer = nullptr;  // the open id<MTLCommandBuffer>, with no encoder open
    Ticket ticket = 0;              // completes when that command buffer has
  };

  // On the CPU this waits for all queued work, and the engine then uses pointers.
  virtual Turn yieldTurn() = 0;

  // In an engine's turn, waits for or signals its id<MTLSharedEvent>. A signal is flushed, since
  // the engine's queue needs it. The CPU has no events.
  enum class EventUse : uint8_t { Wait, Signal };
  virtual void useEvent(EventUse /*use*/, void* /*event*/, uint64_t /*value*/) {}
};

std::unique_ptr<Backend> openCpuBackend(const BackendOptions& options);

// Throws ERR_UNSUPPORTED where there is no Metal device, and ERR_DEVICE if it cannot be set up.
std::unique_ptr<Backend> openMetalBackend(const BackendOptions& options);

}  // namespace metalkv
