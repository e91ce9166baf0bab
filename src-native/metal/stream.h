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

// A rough measure of how long a GPU is busy, in multiply-adds. Moving a byte takes about eight.
constexpr uint64_t workOf(uint64_t multiplyAdds, uint64_t bytes) {
  return multiplyAdds + 8 * bytes;
}

// A ticket is the number of a command buffer. One thread encodes and commits, while any may call
// `wait`. There are no completion handlers, so nothing of ours runs on Metal's threads at exit.
class Stream {
 public:
  Stream(id<MTLDevice> device, uint64_t maxWork);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  // The ticket of the open command buffer, which this begins if there is none.
  Ticket open();
  bool isOpen() const { return open_ != nil; }

  // The ticket that covers everything encoded so far.
  Ticket latest() const { return latest_; }

  // The open command buffer, with no encoder open.
  id<MTLCommandBuffer> commandBuffer();

  // The serial compute encoder, which stays open from one dispatch to the next.
  id<MTLComputeCommandEncoder> computeEncoder();

  // These set an argument of the open compute encoder. They skip a buffer that is bound already,
  // which Metal's validation warns of, so nothing else may bind one.
  void bindBuffer(uint32_t index, void* buffer, uint64_t offset = 0);
  void bindBytes(uint32_t index, std::span<const std::byte> bytes);

  // Counts commands that are about to be encoded. First it commits the open command buffer, if they
  // would make it too long, or if it has enough for the GPU to begin while the host goes on.
  void admit(uint64_t commands, uint64_t work);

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

  // The most in one command buffer. Encoders cut their work into dispatches of no more.
  uint64_t maxWork() const { return maxWork_; }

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

  uint64_t maxWork_;
  id<MTLCommandQueue> queue_;
  PassOrder order_;
  id<MTLCommandBuffer> open_;
  id<MTLComputeCommandEncoder> encoder_;
  std::array<Bound, gpu::kArgumentCount> bound_;
  Ticket latest_ = 0;
  uint64_t commands_ = 0;
  uint64_t work_ = 0;
  BackendStats stats_;

  std::mutex mutex_;  // guards what follows
  std::deque<Committed> inFlight_;
  Ticket completed_ = 0;
  std::string failure_;
};

}  // namespace metalkv::mtl
