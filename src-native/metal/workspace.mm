#include "metal/workspace.h"

#include <string>

#include "core/error.h"
#include "metal/sizes.h"

namespace metalkv::mtl {
namespace {

constexpr uint64_t kMaxBytes = uint64_t{1} << 30;  // kernels index scratch memory with 32 bits
constexpr uint64_t kPlaceholderBytes = 16;

}  // namespace

Workspace::Workspace(id<MTLDevice> device, uint64_t bytes)
    : half_(std::min(bytes, kMaxBytes) / kMinBytes * kMinBytes / 2) {
  if (half_ == 0) {
    throw Error("ERR_OUT_OF_MEMORY", "Metal needs a workspace of " + std::to_string(kMinBytes) +
                                         " bytes, but may take only " + std::to_string(bytes));
  }
  const auto allocate = [&](uint64_t length) {
    id<MTLBuffer> buffer = [device newBufferWithLength:length options:MTLResourceStorageModeShared];
    if (buffer != nil) return buffer;
    throw Error("ERR_DEVICE",
                "Metal could not allocate a workspace of " + std::to_string(2 * half_) + " bytes");
  };
  tables_ = allocate(half_);
  scratch_ = allocate(half_);
  for (auto& placeholder : placeholders_) placeholder = allocate(kPlaceholderBytes);
}

uint64_t Workspace::lease(Stream& stream, uint64_t bytes) {
  uint64_t start = roundUp(next_, kAlignment);
  if (start % half_ + bytes > half_) start = roundUp(start, half_);
  while (!leases_.empty() && start + bytes - leases_.front().start > half_) {
    stream.finish(leases_.front().ticket);
    leases_.pop_front();
  }

  const Ticket ticket = stream.open();
  if (leases_.empty() || leases_.back().ticket != ticket) leases_.push_back({ticket, start});
  next_ = start + bytes;
  return start % half_;
}

}  // namespace metalkv::mtl
