#include "binding/device.h"

#include <algorithm>
#include <cstring>
#include <string>
#include <utility>

#include "core/error.h"
#include "cpu/host.h"

namespace metalkv {
namespace {

// Converts the next part of the caller's array into `bytes` bytes at `target`.
const std::byte* convertIn(const Transfer& transfer, const std::byte* host, std::byte* target,
                           uint64_t bytes) {
  const uint64_t count = bytes / bytesOf(transfer.deviceType);
  cpu::convert(host, transfer.hostType, target, transfer.deviceType, count);
  return host + count * bytesOf(transfer.hostType);
}

}  // namespace

Device::Device(std::unique_ptr<Backend> backend, uint64_t stagingBytes)
    : staging_(*backend, stagingBytes), backend_(std::move(backend)) {}

Device::~Device() {
  try {
    // The backend's destructor stops its work, unless a waiting thread keeps it alive.
    const Ticket ticket = flush();
    if (backend_.use_count() > 1) backend_->wait(ticket);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): failed work has ended too
  }
}

uint32_t Device::add(std::shared_ptr<Allocation> allocation) {
  if (freeIds_.empty()) {
    allocations_.push_back(std::move(allocation));
    return static_cast<uint32_t>(allocations_.size() - 1);
  }
  const uint32_t id = freeIds_.back();
  freeIds_.pop_back();
  allocations_[id] = std::move(allocation);
  return id;
}

const std::shared_ptr<Allocation>& Device::find(uint64_t id) const {
  if (id < allocations_.size() && allocations_[id]) return allocations_[id];
  throw Error("ERR_INVALID_ARGUMENT", "The device has no buffer " + std::to_string(id));
}

void Device::release(uint64_t id) {
  backend_->finish(lastUseOf(id));
  freeIds_.push_back(static_cast<uint32_t>(id));
  allocations_[id].reset();
}

void Device::run(Request& request) {
  if (request.hostInputs.empty()) {
    submit(std::move(request.op), request.touches);
    return;
  }
  uint64_t bytes = 0;
  for (const Dense* input : request.hostInputs) bytes += Staging::padded(input->bytes());
  const bool fits = bytes <= staging_.capacity();

  // A write needs no kernel if its pages are quiet: the host converts straight into them.
  if (const auto* write = std::get_if<WriteOp>(&request.op)) {
    const Ticket ticket = blocker(request.touches);
    if (!fits || ticket <= backend_->completed()) {
      backend_->finish(ticket);
      cpu::write(*write);
      return;
    }
  }
  if (!fits) throw Error("ERR_OUT_OF_RANGE", "Host inputs are too large to stage");
  if (!backend_->runAtOnce(request.op)) stageAndSubmit(request, bytes);
}

void Device::stageAndSubmit(Request& request, uint64_t bytes) {
  uint64_t offset = staging_.reserve(bytes);
  for (Dense* input : request.hostInputs) {
    std::memcpy(staging_.buffer().data() + offset, input->data(), input->bytes());
    input->buffer = &staging_.buffer();
    input->offset = offset;
    offset += Staging::padded(input->bytes());
  }
  staging_.claim(submit(std::move(request.op), request.touches));
}

bool Device::upload(const Transfer& transfer, bool wait) {
  uint64_t bytes = 0;
  for (const Touch& range : transfer.ranges) bytes += Staging::padded(range.bytes);
  const Ticket ticket = blocker(transfer.ranges);
  const bool busy = ticket > backend_->completed();
  if (busy && !wait) return false;
  if (busy && bytes <= staging_.capacity()) {
    stageUpload(transfer, bytes);
    return true;
  }
  backend_->finish(ticket);
  const std::byte* host = transfer.host;
  for (const Touch& range : transfer.ranges) {
    host = convertIn(transfer, host, range.data(), range.bytes);
  }
  return true;
}

void Device::stageUpload(const Transfer& transfer, uint64_t bytes) {
  CopyOp op;
  uint64_t offset = staging_.reserve(bytes);
  const std::byte* host = transfer.host;
  for (const Touch& range : transfer.ranges) {
    host = convertIn(transfer, host, staging_.buffer().data() + offset, range.bytes);
    op.copies.push_back(
        {&staging_.buffer(), offset, &range.allocation->buffer(), range.offset, range.bytes});
    offset += Staging::padded(range.bytes);
  }
  staging_.claim(submit(std::move(op), transfer.ranges));
}

bool Device::download(const Transfer& transfer, bool wait) {
  const Ticket ticket = blocker(transfer.ranges);
  if (!wait && ticket > backend_->completed()) return false;
  backend_->finish(ticket);
  backend_->wait(0);  // throws if any work has failed, whatever memory it was for
  std::byte* host = transfer.host;
  for (const Touch& range : transfer.ranges) {
    const uint64_t count = range.bytes / bytesOf(transfer.deviceType);
    cpu::convert(range.data(), transfer.deviceType, host, transfer.hostType, count);
    host += count * bytesOf(transfer.hostType);
  }
  return true;
}

Ticket Device::flush() {
  if (lastTicket_ <= backend_->completed()) return 0;
  backend_->flush();
  return lastTicket_;
}

void Device::synchronize() { backend_->wait(flush()); }

void* Device::yieldTurn() {
  const Backend::Turn turn = backend_->yieldTurn();
  engineTicket_ = std::max(engineTicket_, turn.ticket);
  lastTicket_ = std::max(lastTicket_, turn.ticket);
  return turn.commandBuffer;
}

Ticket Device::submit(Op op, std::span<const Touch> touches) {
  const Ticket ticket = backend_->submit(std::move(op));
  if (ticket == 0) return ticket;
  lastTicket_ = std::max(lastTicket_, ticket);
  for (const Touch& touch : touches) {
    touch.allocation->mark(touch.offset, touch.bytes, touch.access, ticket);
  }
  return ticket;
}

Ticket Device::blocker(std::span<const Touch> touches) const {
  Ticket ticket = engineTicket_;
  for (const Touch& touch : touches) {
    ticket = std::max(ticket, touch.allocation->blocker(touch.offset, touch.bytes, touch.access));
  }
  return ticket;
}

}  // namespace metalkv
