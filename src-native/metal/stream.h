// The open command buffer, and those in flight.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <mutex>
#include <span>
#include <string>

#include "core/backend.h"
#include "metal/objc.h"
#include "metal/pass-order.h"
#include "params.h"

namespace metalkv::mtl {

// A ticket is the number of a command buffer. One thread encodes and commits, while any may call
// `wait`. There are no completion handlers, so nothing of ours runs on Metal's threads at exit.
class Stream {
 public:
  explicit Stream(id<MTLDevice> device);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  // The ticket of the open command buffer, which this begins if there is none.
  Ticket open();

  // The ticket that covers everything encoded so far.
  Ticket latest() const { return latest_; }

  // The open command buffer, with no encoder open.
  id<MTLCommandBuffer> commandBuffer();

  // The serial compute encoder, which stays open from one dispatch to the next.
  id<MTLComputeCommandEncoder> computeEncoder();

  // These set an argument of the open compute encoder. Metal takes it as an error to bind a buffer
  // where it is already, so nothing else may.
  void bindBuffer(uint32_t index, void* buffer, uint64_t offset = 0);
  void bindBytes(uint32_t index, std::span<const std::byte> bytes);

  // Counts commands that were encoded, and commits if the command buffer has grown large.
  void encoded(uint64_t commands, uint64_t multiplyAdds);

  // From now on each encoder begins after all before it have ended, whatever they touch.
  void orderPasses();

  void flush();
  Ticket completed();
  void wait(Ticket ticket);

  // Like `wait`, but first commits the ticket if it is still open.
  void finish(Ticket ticket);

  // Throws ERR_DEVICE if any work has been seen to fail.
  void checkHealth();

  BackendStats stats() const { return stats_; }
  void resetStats() { stats_ = {}; }

  // macOS ends command buffers that hold the GPU for seconds, so none gets much more than this.
  static constexpr uint64_t kMaxMultiplyAdds = uint64_t{1} << 39;

 private:
  struct Committed {
    Ticket ticket;
    id<MTLCommandBuffer> commands;
  };

  struct Bound {
    void* buffer = nullptr;  // kept alive by the open command buffer
    uint64_t offset = 0;
  };

  void endEncoder();
  void waitForEnd(Ticket ticket);
  void retireEnded();

  id<MTLCommandQueue> queue_;
  PassOrder order_;
  id<MTLCommandBuffer> open_;
  id<MTLComputeCommandEncoder> encoder_;
  std::array<Bound, gpu::kArgumentCount> bound_;
  Ticket latest_ = 0;
  uint64_t commands_ = 0;
  uint64_t multiplyAdds_ = 0;
  BackendStats stats_;

  std::mutex mutex_;  // guards what follows
  std::deque<Committed> inFlight_;
  Ticket completed_ = 0;
  std::string failure_;
};

}  // namespace metalkv::mtl
