// Attention: dispatches the rounds of each batch.

#include <algorithm>
#include <vector>

#include "metal/attend-rounds.h"
#include "metal/encode.h"
#include "metal/sizes.h"

namespace metalkv::mtl {
namespace {

constexpr uint32_t kMaxMergeThreads = 128;

gpu::AttendParams paramsOf(const AttendOp& op, Bindings& tensors) {
  gpu::AttendParams params{};
  for (size_t plane = 0; plane < 2; ++plane) params.planes[plane] = describe(op.planes[plane]);
  for (size_t plane = 0; plane < op.queries.size(); ++plane) {
    params.queries[plane] = tensors.describe(op.queries[plane]);
  }
  params.out = tensors.describe(op.out);
  params.sinkLogits.start = gpu::kNoAddress;
  params.indices.start = gpu::kNoAddress;
  if (op.sinkLogits) params.sinkLogits = tensors.describe(*op.sinkLogits);
  if (op.indices) params.indices = tensors.describe(*op.indices);
  params.heads = op.out.heads;
  params.groupSize = op.out.heads / op.planes[0].heads;
  params.sinks = op.sinks;
  params.scale = op.scale;
  params.softcap = op.softcap;
  params.cursorTokens =
      UINT32_MAX / std::max(params.planes[0].tokenBytes, params.planes[1].tokenBytes);
  return params;
}

void encodeDispatch(Context& context, gpu::AttendParams params, const AttendKernel& kernel,
                    const Batch& batch, const Round& round, const Dispatch& dispatch) {
  params.blocks = kernel.blocksFor(params.groupSize);
  context.launch({
      .pipeline = kernel.pipeline,
      .bindings = &round.keys->bindings(),
      .params = asBytes(params),
      .segments = round.keys->bytes(),
      .tasks = asBytes(dispatch.tasks),
      .queries = asBytes(batch.queries),
      .nodes = batch.nodes,
      .groups = MTLSizeMake(uint64_t{params.planes[0].heads} * params.blocks, dispatch.tasks.size(),
                            kernel.slices),
      .threads = MTLSizeMake(kernel.threadsFor(dispatch.tokens, dispatch.queries), 1, 1),
      .threadgroupBytes = kernel.threadgroupBytes +
                          kernel.threadgroupBytesPerVector * dispatch.queries * params.groupSize,
      .work = dispatch.work,
  });
}

void encodeMerge(Context& context, const gpu::AttendParams& params, const Batch& batch,
                 const Round& round) {
  const Pipeline& pipeline = context.pipelines.get("kv_attend_merge");
  const uint64_t quads = uint64_t{round.merge.queries} * params.heads * ceilDiv(params.out.dim, 4);
  const uint32_t threads = powerOfTwoFor(quads, 1, std::min(kMaxMergeThreads, pipeline.maxThreads));
  context.launch({
      .pipeline = &pipeline,
      .bindings = &round.keys->bindings(),
      .params = asBytes(params),
      .tasks = asBytes(round.merge.tasks),
      .queries = asBytes(batch.queries),
      .groups = MTLSizeMake(ceilDiv(quads, threads), round.merge.tasks.size(), 1),
      .threads = MTLSizeMake(threads, 1, 1),
      .work = round.merge.work,
  });
}

}  // namespace

void encode(Context& context, const AttendOp& op, AttendKernels& kernels) {
  Bindings tensors;
  const gpu::AttendParams params = paramsOf(op, tensors);
  const std::vector<KeyTable> tables = KeyTable::split(op.segments, tensors, context.workspace);
  planBatches(op, tables.size(), kernels, context, [&](Batch& batch) {
    planRounds(op, batch, tables, kernels, context, [&](const Round& round) {
      for (size_t index = 0; index < AttendKernels::kCount; ++index) {
        const Dispatch& dispatch = round.dispatches[index];
        if (dispatch.tasks.empty()) continue;
        encodeDispatch(context, params, kernels[index], batch, round, dispatch);
      }
      if (!round.merge.tasks.empty()) encodeMerge(context, params, batch, round);
    });
  });
}

void encode(Context& context, const AttendOp& op) {
  const bool aligned = std::all_of(op.segments.begin(), op.segments.end(), [](const Segment& any) {
    return (any.offsets[0] | any.offsets[1]) % 4 == 0;
  });
  const AttendGeometry geometry{
      {op.planes[0], op.planes[1]}, op.valuePlane == 0, op.out.heads / op.planes[0].heads};
  AttendKernels kernels(context.pipelines, geometry, aligned);
  encode(context, op, kernels);
}

}  // namespace metalkv::mtl
