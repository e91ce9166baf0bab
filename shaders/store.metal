#include "move.h"

// Appends token-major tensors that have no padding: the write of a decode step.
kernel void kv_store(
    SLOT_ARGUMENTS,  // pages [tokens, heads, dim], and tensors [rows, columns, heads, dim]
    constant MoveParams& params [[buffer(kParamsIndex)]],
    const device MoveSegment* segments [[buffer(kSegmentsIndex)]],  // [segmentCount]
    uint3 at [[thread_position_in_grid]]) {                         // (lane, token, plane)
  if (at.y >= params.tokens) return;
  const Slots slots = {{SLOT_POINTERS}};
  Move token = findMove(slots, params, segments, at, false);
  // The heads are adjacent on both sides, so the token moves as one vector, with no division.
  token.dim *= token.heads;
  token.heads = 1;
  moveIn(token, params.planes[at.z], at.x, params.lanes);
}
