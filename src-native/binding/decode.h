// Turns packets into operations, and establishes all that core/ops.h promises a backend.
#pragma once

#include "binding/device.h"
#include "binding/packet.h"

namespace metalkv {

// Fills `request` in place, because its list of host inputs points into its operation.
void decodeRequest(PacketReader& packet, Request& request);

Transfer decodeTransfer(PacketReader& packet, Access access);

Workload decodeWorkload(PacketReader& packet);

// Bytes that stay mapped, whatever becomes of their device.
struct HeldRange {
  std::shared_ptr<Allocation> owner;
  std::span<std::byte> bytes;
};

std::vector<HeldRange> decodeHeldRanges(PacketReader& packet);

}  // namespace metalkv
