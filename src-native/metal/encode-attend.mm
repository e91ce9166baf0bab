// Attention: takes each batch of queries through the rounds of each part.

#include <algorithm>
#include <optional>
#include <span>
#include <vector>

#include "core/parts.h"
#include "metal/attend-rounds.h"
#include "metal/attend-turns.h"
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
  const auto optional = [&](const std::optional<Dense>& dense) {
    gpu::Tensor none{};
    none.start = gpu::kNoAddress;
    return dense ? tensors.describe(*dense) : none;
  };
  params.sinkLogits = optional(op.sinkLogits);
  params.slopes = optional(op.alibiSlopes);
  params.indices = optional(op.indices);
  params.heads = op.out.heads;
  params.groupSize = op.out.heads / op.planes[0].heads;
  params.sinks = Visibility(QueryRun{}, op).sinks();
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

void encodeRound(Context& context, const gpu::AttendParams& params, const AttendKernels& kernels,
                 const Batch& batch, const Round& round) {
  for (size_t index = 0; index < AttendKernels::kCount; ++index) {
    const Dispatch& dispatch = round.dispatches[index];
    if (dispatch.tasks.empty()) continue;
    encodeDispatch(context, params, kernels[index], batch, round, dispatch);
  }
  if (!round.merge.tasks.empty()) encodeMerge(context, params, batch, round);
}

template <typename KernelsFor>
void encodeParts(Context& context, std::span<const AttendOp> ops, KernelsFor kernelsFor) {
  std::vector<gpu::AttendParams> params;
  std::vector<Part> parts;
  for (const AttendOp& op : ops) {
    Bindings tensors;
    params.push_back(paramsOf(op, tensors));
    parts.push_back({op, kernelsFor(op), KeyTable::split(op.segments, tensors, context.workspace)});
  }
  planBatches(parts, context, [&](Batch& batch) {
    for (size_t index = 0; index < ops.size(); ++index) {
      const AttendOp& op = ops[index];
      batch.aimAt(op);
      if (turnsQueries(op)) encodeTurnOfQueries(context, op, batch);
      planRounds(parts[index], batch.stages[index], batch, context, [&](const Round& round) {
        encodeRound(context, params[index], parts[index].kernels, batch, round);
      });
      // The parts with rotated values come first, so their joint result is rotated back only once.
      const bool staysRotated = index + 1 < ops.size() && ops[index + 1].planes[1].rotated;
      if (op.planes[1].rotated && !staysRotated) encodeTurnOfResults(context, op, batch);
    }
  });
}

}  // namespace

void encode(Context& context, const AttendOp& op, AttendKernels& kernels) {
  encodeParts(context, {&op, 1}, [&](const AttendOp& /*part*/) { return kernels; });
}

void encode(Context& context, const AttendOp& op) {
  const auto kernelsFor = [&](const AttendOp& part) {
    const bool aligned =
        std::all_of(part.segments.begin(), part.segments.end(),
                    [](const Segment& any) { return (any.offsets[0] | any.offsets[1]) % 4 == 0; });
    const AttendGeometry geometry{{part.planes[0], part.planes[1]},
                                  part.valuePlane == 0,
                                  part.out.heads / part.planes[0].heads};
    return AttendKernels(context.pipelines, geometry, aligned);
  };
  if (hasParts(op)) {
    encodeParts(context, partsOf(op), kernelsFor);
  } else {
    encodeParts(context, {&op, 1}, kernelsFor);
  }
}

}  // namespace metalkv::mtl
