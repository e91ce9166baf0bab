// From addresses, tensors and segment tables to pointers.
#pragma once

#include "params.h"

using namespace metal;
using namespace gpu;

// Unrolling keeps small arrays in registers. A bound that is a function constant is not known
// until the pipeline is made, which is no cause for a warning.
#pragma clang diagnostic ignored "-Wpass-failed"
#define UNROLL _Pragma("clang loop unroll(full)")

// Without argument buffers, Metal has no array of buffers: each is an argument of its own.
#define SLOT(n) device uchar* slot##n [[buffer(n)]]
#define SLOT_ARGUMENTS                                                                          \
  SLOT(0), SLOT(1), SLOT(2), SLOT(3), SLOT(4), SLOT(5), SLOT(6), SLOT(7), SLOT(8), SLOT(9),     \
      SLOT(10), SLOT(11), SLOT(12), SLOT(13), SLOT(14), SLOT(15), SLOT(16), SLOT(17), SLOT(18), \
      SLOT(19), SLOT(20), SLOT(21), SLOT(22), SLOT(23)
#define SLOT_POINTERS                                                                           \
  slot0, slot1, slot2, slot3, slot4, slot5, slot6, slot7, slot8, slot9, slot10, slot11, slot12, \
      slot13, slot14, slot15, slot16, slot17, slot18, slot19, slot20, slot21, slot22, slot23

struct Slots {
  device uchar* buffers[kSlots];
};

// Indexing by a variable would make every thread copy all the pointers to its stack.
inline device uchar* bufferIn(thread const Slots& slots, uint slot) {
  device uchar* found = slots.buffers[0];
  UNROLL for (uint i = 1; i < kSlots; ++i) {
    device uchar* candidate = slots.buffers[i];
    found = slot == i ? candidate : found;
  }
  return found;
}

inline uint slotOf(Address at) { return uint(at >> kSlotShift); }
inline ulong offsetOf(Address at) { return at & ((ulong(1) << kSlotShift) - 1); }

inline device uchar* pointerTo(thread const Slots& slots, Address at) {
  return bufferIn(slots, slotOf(at)) + offsetOf(at);
}

// The first value of one head's vector.
inline device uchar* pointerTo(thread const Slots& slots, constant Tensor& dense, uint row,
                               uint column, uint head) {
  return pointerTo(slots, dense.start + row * dense.rowStride + column * dense.columnStride +
                              head * dense.headStride);
}

// The last of `count` segments that starts at or before `number`.
template <typename Segment>
inline uint findSegment(const device Segment* segments, uint count, uint number) {
  uint low = 0;
  uint high = count;
  while (high - low > 1) {
    const uint middle = (low + high) / 2;
    if (segments[middle].start <= number) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

inline uint ceilDiv(uint value, uint divisor) { return (value + divisor - 1) / divisor; }
