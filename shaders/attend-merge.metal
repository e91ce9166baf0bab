#include "softmax.h"

// Joins the partitions of each task that was split. A thread has one quad of one query vector.
kernel void kv_attend_merge(SLOT_ARGUMENTS,  // out [rows, columns, heads, dim]; sink logits [heads]
                            constant AttendParams& params [[buffer(kParamsIndex)]],
                            const device AttendTask* tasks [[buffer(kTasksIndex)]],  // [tasks]
                            const device Query* allQueries
                            [[buffer(kQueriesIndex)]],  // [queries of all tasks]
                            device float* scratch
                            [[buffer(kScratchIndex)]],  // [partitions, queries, heads, 2 + dim]
                            uint3 at
                            [[thread_position_in_grid]]) {  // (query, head and quad; task; 0)
  const device AttendTask& task = tasks[at.y];
  const uint dim = params.out.dim;
  const uint quads = ceilDiv(dim, 4);
  const uint members = task.queries * params.heads;
  Result result = {at.x / quads, at.x % quads * 4, -FLT_MAX, 0.0f, float4(0.0f)};
  if (result.member >= members) return;

  const device float* partials = scratch + task.partial + result.member * (kSoftmaxFloats + dim);
  const uint stride = members * (kSoftmaxFloats + dim);
  for (uint i = 0; i < task.partitions; ++i) result.peak = max(result.peak, partials[i * stride]);
  for (uint i = 0; i < task.partitions; ++i) {
    const device float* partial = partials + i * stride;
    const device uchar* sum = reinterpret_cast<const device uchar*>(partial + kSoftmaxFloats);
    const float factor = exp(partial[0] - result.peak);
    result.total += partial[1] * factor;
    result.sum += as_type<float4>(loadQuad(sum, kF32, result.index, dim)) * factor;
  }

  const Slots slots = {{SLOT_POINTERS}};
  finishResult(slots, params, allQueries + task.firstQuery, scratch, result);
}
