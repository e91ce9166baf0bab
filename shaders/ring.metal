#include "move.h"

// Writes each token to the slot that its position has in a ring.
kernel void kv_ring(SLOT_ARGUMENTS,  // rings [capacity, heads, dim], and tensors in either layout
                    constant MoveParams& params [[buffer(kParamsIndex)]],
                    const device MoveSegment* segments
                    [[buffer(kSegmentsIndex)]],              // [segmentCount]
                    uint3 at [[thread_position_in_grid]]) {  // (lane, token, plane)
  if (at.y >= params.tokens) return;
  const Slots slots = {{SLOT_POINTERS}};
  const Move token = findMove(slots, params, segments, at, true);
  moveIn(token, params.planes[at.z], at.x, params.lanes);
}
