// Padding is never stored: each row is shifted left on its way in, and right on its way out.

#include "move.h"

// Writes the real columns of padded or head-major tensors. Padding gets no thread.
kernel void kv_shift_in(SLOT_ARGUMENTS,  // pages [tokens, heads, dim], and tensors in either layout
                        constant MoveParams& params [[buffer(kParamsIndex)]],
                        const device MoveSegment* segments
                        [[buffer(kSegmentsIndex)]],              // [segmentCount]
                        uint3 at [[thread_position_in_grid]]) {  // (lane, token, plane)
  if (at.y >= params.tokens) return;
  const Slots slots = {{SLOT_POINTERS}};
  const Move token = findMove(slots, params, segments, at, false);
  moveIn(token, params.planes[at.z], at.x, params.lanes);
}

// Fills tensors from the cache, with zeros for padding.
kernel void kv_shift_out(
    SLOT_ARGUMENTS,  // pages [tokens, heads, dim], and tensors in either layout
    constant MoveParams& params [[buffer(kParamsIndex)]],
    const device MoveSegment* segments [[buffer(kSegmentsIndex)]],  // [segmentCount]
    uint3 at [[thread_position_in_grid]]) {                         // (lane, token, plane)
  if (at.y >= params.tokens) return;
  const Slots slots = {{SLOT_POINTERS}};
  const Move token = findMove(slots, params, segments, at, false);
  moveOut(token, params.planes[at.z], at.x, params.lanes);
}
