#pragma once

#include <memory>
#include <span>
#include <vector>

#include "binding/allocation.h"
#include "binding/staging.h"
#include "core/backend.h"

namespace metalkv {

// A checked operation, with every range of device memory that it touches.
struct Request {
  Op op;
  std::vector<Touch> touches;
  std::vector<Dense*> hostInputs;  // the operands of `op` that lie in the caller's arrays
};

// Ranges of device memory that correspond, in order, to the elements of one of the caller's arrays.
struct Transfer {
  DType deviceType = DType::F32;
  DType hostType = DType::F32;
  std::byte* host = nullptr;
  std::vector<Touch> ranges;
};

// Owns a backend and its buffers, and keeps the host away from memory that queued work touches.
class Device {
 public:
  Device(std::unique_ptr<Backend> backend, uint64_t stagingBytes);
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  ~Device();

  Backend& backend() const { return *backend_; }

  // For waiting on another thread, which may go on after the device is closed.
  std::shared_ptr<Backend> shareBackend() const { return backend_; }

  // Buffers go by number. `find` throws for a number that names none.
  uint32_t add(std::shared_ptr<Allocation> allocation);
  const std::shared_ptr<Allocation>& find(uint64_t id) const;
  bool isBusy(uint64_t id) const { return lastUseOf(id) > backend_->completed(); }
  void release(uint64_t id);  // waits while the buffer is busy

  // The caller's arrays are not needed after these return. Without `wait`, a transfer that would
  // have to wait for queued work does nothing, and returns false.
  void run(Request& request);
  bool upload(const Transfer& transfer, bool wait);
  bool download(const Transfer& transfer, bool wait);

  // Starts all queued work. Returns the ticket that ends it, or 0 if there is none.
  Ticket flush();
  void synchronize();

  // An engine's work may touch anything, so all memory counts as busy until it ends.
  void* yieldTurn();

 private:
  Ticket lastUseOf(uint64_t id) const { return std::max(find(id)->lastUse(), engineTicket_); }
  Ticket submit(Op op, std::span<const Touch> touches);
  Ticket blocker(std::span<const Touch> touches) const;
  void stageAndSubmit(Request& request, uint64_t bytes);
  void stageUpload(const Transfer& transfer, uint64_t bytes);

  // Declared first, so that buffers outlive whatever the backend still runs.
  std::vector<std::shared_ptr<Allocation>> allocations_;
  std::vector<uint32_t> freeIds_;
  Staging staging_;
  std::shared_ptr<Backend> backend_;
  Ticket lastTicket_ = 0;
  Ticket engineTicket_ = 0;
};

}  // namespace metalkv
