#include "metal/stream.h"

#include "core/error.h"

namespace metalkv::mtl {
namespace {

// A queue blocks once it has 64 unfinished command buffers.
constexpr Ticket kMaxInFlight = 48;

// About ten layers of a decode step.
constexpr uint64_t kMaxCommands = 32;

std::string describeFailure(NSError* error) {
  const std::string text = describe(error);
  // The watchdog has two errors, and only the text tells one of them from an internal error.
  if (error.code == MTLCommandBufferErrorTimeout ||
      text.find("Interactivity") != std::string::npos) {
    return "GPU work failed because it ran too long, and the watchdog of macOS ended it: " + text;
  }
  if (error.code == MTLCommandBufferErrorOutOfMemory) {
    return "GPU work failed because the process holds more memory than the GPU's working set: " +
           text;
  }
  return "GPU work failed: " + text;
}

}  // namespace

Stream::Stream(id<MTLDevice> device, uint64_t maxWork)
    : maxWork_(maxWork), queue_([device newCommandQueue]), order_(device) {
  if (queue_ == nil) throw Error("ERR_DEVICE", "Metal could not make a command queue");
}

Stream::~Stream() {
  endEncoder();  // Metal aborts if an encoder is released while open
  waitForEnd(latest_);
}

Ticket Stream::open() {
  if (open_ != nil) return latest_;
  if (latest_ >= kMaxInFlight) waitForEnd(latest_ - kMaxInFlight);
  open_ = [queue_ commandBuffer];
  if (open_ == nil) throw Error("ERR_DEVICE", "Metal could not make a command buffer");
  ++stats_.commandBuffers;
  return ++latest_;
}

id<MTLCommandBuffer> Stream::commandBuffer() {
  open();
  endEncoder();
  order_.beforePass(open_);
  return open_;
}

id<MTLComputeCommandEncoder> Stream::computeEncoder() {
  if (encoder_ == nil) {
    encoder_ = [commandBuffer() computeCommandEncoder];
    if (encoder_ == nil) throw Error("ERR_DEVICE", "Metal could not make a compute encoder");
    bound_.fill({});
  }
  return encoder_;
}

void Stream::bindBuffer(uint32_t index, void* buffer, uint64_t offset) {
  if (bound_[index].buffer != buffer) {
    [encoder_ setBuffer:(__bridge id<MTLBuffer>)buffer offset:offset atIndex:index];
  } else if (bound_[index].offset != offset) {
    [encoder_ setBufferOffset:offset atIndex:index];
  }
  bound_[index] = {buffer, offset};
}

void Stream::bindBytes(uint32_t index, std::span<const std::byte> bytes) {
  [encoder_ setBytes:bytes.data() length:bytes.size() atIndex:index];
  bound_[index] = {};
}

void Stream::admit(uint64_t commands, uint64_t work) {
  if (commands_ > 0 && (commands_ >= kMaxCommands || work_ + work > maxWork_)) flush();
  stats_.dispatches += commands;
  commands_ += commands;
  work_ += work;
}

void Stream::endEncoder() {
  if (encoder_ == nil) return;
  [encoder_ endEncoding];
  encoder_ = nil;
}

void Stream::orderPasses() {
  if (order_.isEnforced()) return;
  waitForEnd(latest_);  // what is committed already will send no signal
  order_.enforce();
}

void Stream::flush() {
  if (open_ == nil) return;
  endEncoder();
  order_.beforeCommit(open_);
  [open_ commit];
  {
    const std::lock_guard lock(mutex_);
    inFlight_.push_back({latest_, open_});
  }
  open_ = nil;
  commands_ = 0;
  work_ = 0;
}

Ticket Stream::completed() {
  const std::lock_guard lock(mutex_);
  retireEnded();
  return completed_;
}

void Stream::wait(Ticket ticket) {
  waitForEnd(ticket);
  checkHealth();
  if (completed() < ticket) throw Error("ERR_STATE", "Cannot wait for work that was not flushed");
}

void Stream::finish(Ticket ticket) {
  if (ticket == latest_) flush();
  wait(ticket);
}

void Stream::checkHealth() {
  const std::lock_guard lock(mutex_);
  if (!failure_.empty()) throw Error("ERR_DEVICE", failure_);
}

// Waits for each command buffer in turn, because Metal does not promise that they end in order.
void Stream::waitForEnd(Ticket ticket) {
  std::unique_lock lock(mutex_);
  for (retireEnded(); !inFlight_.empty() && inFlight_.front().ticket <= ticket; retireEnded()) {
    id<MTLCommandBuffer> oldest = inFlight_.front().commands;
    lock.unlock();
    [oldest waitUntilCompleted];
    lock.lock();
  }
}

// The caller holds the mutex.
void Stream::retireEnded() {
  while (!inFlight_.empty()) {
    const Committed& oldest = inFlight_.front();
    const MTLCommandBufferStatus status = oldest.commands.status;
    if (status != MTLCommandBufferStatusCompleted && status != MTLCommandBufferStatusError) return;
    if (status == MTLCommandBufferStatusError && failure_.empty()) {
      failure_ = describeFailure(oldest.commands.error);
      order_.abandon();
    }
    if (failure_.empty()) completed_ = oldest.ticket;
    inFlight_.pop_front();
  }
}

}  // namespace metalkv::mtl
