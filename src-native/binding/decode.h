// Turns packets into operations, and establishes all that core/ops.h promises a backend.
#pragma once

#include "binding/device.h"
#include "binding/packet.h"

namespace metalkv {

// Fills `request` in place, because its list of host inputs points into its operation.
void decodeRequest(PacketReader& packet, Request& request);

Transfer decodeTransfer(PacketReader& packet, Access access);

}  // namespace metalkv
