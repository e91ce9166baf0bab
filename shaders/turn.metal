// Changes the basis of query vectors before an attention, and of its results afterwards, so that
// the attention kernels need not know how a cache is turned. A threadgroup has one head of one
// query.

#include "rotation.h"
#include "softmax.h"

inline SharedQuads holdVector(threadgroup float4* quads, const device uchar* from, uint type,
                              uint dim, uint lane, uint lanes) {
  const SharedQuads held = {quads, ceilDiv(dim, 4), lane, lanes};
  for (uint i = lane; i < held.count; i += lanes) {
    quads[i] = floatsOf(loadQuad(from, type, 4 * i, dim), type);
  }
  return held;
}

inline void storeVector(thread const SharedQuads& held, device uchar* to, uint type, uint dim) {
  for (uint i = held.lane; i < held.count; i += held.lanes) {
    storeQuad(to, type, 4 * i, dim, convertQuad(as_type<uint4>(float4(held.quads[i])), kF32, type));
  }
}

// A rate is a fraction of a full turn, in 64 bits. Its product with `shift` drops the whole turns
// exactly, where a float would have lost the angle.
inline void turnBack(thread const SharedQuads& held, constant TurnParams& params,
                     const device ulong* rates, uint shift) {
  threadgroup float* values = reinterpret_cast<threadgroup float*>(held.quads);
  barrier();
  for (uint pair = held.lane; pair < params.pairs; pair += held.lanes) {
    const int turned = as_type<int>(uint(rates[pair] * shift >> 32));
    const float angle = float(turned) * (-M_PI_F / 2147483648.0f);
    const uint first = params.firstValue + pair * params.pairStride;
    const float a = values[first];
    const float b = values[first + params.pairGap];
    values[first] = a * cos(angle) - b * sin(angle);
    values[first + params.pairGap] = a * sin(angle) + b * cos(angle);
  }
  barrier();
}

// Leaves each query vector in the scratch memory, turned back by RoPE and then rotated.
kernel void kv_turn_queries(SLOT_ARGUMENTS,  // queries [rows, columns, heads, dim]
                            constant TurnParams& params [[buffer(kParamsIndex)]],
                            const device ulong* rates [[buffer(kTasksIndex)]],      // [pairs]
                            const device Query* queries [[buffer(kQueriesIndex)]],  // [queries]
                            device float* scratch
                            [[buffer(kScratchIndex)]],  // for each query [heads, dim]
                            threadgroup float4* quads [[threadgroup(0)]],  // [dim / 4]
                            uint3 group [[threadgroup_position_in_grid]],  // (head, query, 0)
                            uint3 local [[thread_position_in_threadgroup]],
                            uint3 size [[threads_per_threadgroup]]) {
  const device Query& query = queries[group.y];
  if (query.carry == kNone) return;  // padding
  const Slots slots = {{SLOT_POINTERS}};
  const uint dim = params.vectors.dim;
  const device uchar* from = pointerTo(slots, params.vectors, query.row, query.column, group.x);
  const SharedQuads held = holdVector(quads, from, params.vectors.type, dim, local.x, size.x);
  if (params.pairs > 0) turnBack(held, params, rates, query.sinkShift);
  if (params.block > 0) rotateQuads(held, params.block);
  device float* to = scratch + query.turned + group.x * dim;
  storeVector(held, reinterpret_cast<device uchar*>(to), kF32, dim);
}

// Rotates the result so far, which is a mean of rotated values.
kernel void kv_turn_results(SLOT_ARGUMENTS,  // out [rows, columns, heads, dim]
                            constant TurnParams& params [[buffer(kParamsIndex)]],
                            const device Query* queries [[buffer(kQueriesIndex)]],  // [queries]
                            device float* scratch
                            [[buffer(kScratchIndex)]],  // means [heads, dim], if `out` is narrow
                            threadgroup float4* quads [[threadgroup(0)]],  // [dim / 4]
                            uint3 group [[threadgroup_position_in_grid]],  // (head, query, 0)
                            uint3 local [[thread_position_in_threadgroup]],
                            uint3 size [[threads_per_threadgroup]]) {
  const device Query& query = queries[group.y];
  if (query.carry == kNone) return;  // padding
  const Slots slots = {{SLOT_POINTERS}};
  const uint dim = params.vectors.dim;
  device uchar* out = pointerTo(slots, params.vectors, query.row, query.column, group.x);
  device uchar* means = meansOf(query, out, scratch, group.x, dim);
  const SharedQuads held = holdVector(quads, means, kF32, dim, local.x, size.x);
  rotateQuads(held, params.block);
  storeVector(held, out, params.vectors.type, dim);
  if (query.means != kNone) storeVector(held, means, kF32, dim);
}
