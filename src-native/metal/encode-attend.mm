// Attention: chooses a kernel for each run, then dispatches the rounds of the plan.

#include <algorithm>
#include <vector>

#include "metal/attend-plan.h"
#include "metal/encode.h"
#include "metal/key-table.h"
#include "metal/sizes.h"

namespace metalkv::mtl {
namespace {

// Short enough that long and short rows of a batch keep the GPU evenly busy.
constexpr uint32_t kMaxDecodePartition = 512;

constexpr uint32_t kMaxMergeThreads = 128;

struct Kernel {
  const Pipeline* pipeline = nullptr;
  TileShape shape;
  uint32_t blocks = 1;  // see gpu::AttendParams
  uint32_t slices = 1;  // threadgroups that share the length of a value
  uint32_t minThreads = gpu::kShuffleWidth;
  uint64_t threadgroupBytes = 0;
};

Constants formatConstants(const gpu::AttendParams& params) {
  Constants constants{};
  constants[gpu::kFirstTypeIndex] = params.planes[0].type;
  constants[gpu::kFirstScaleTypeIndex] = params.planes[0].scaleType;
  constants[gpu::kSecondTypeIndex] = params.planes[1].type;
  constants[gpu::kSecondScaleTypeIndex] = params.planes[1].scaleType;
  return constants;
}

uint32_t mostQueries(const AttendOp& op) {
  uint32_t most = 1;
  for (const QueryRun& run : op.runs) most = std::max(most, run.count);
  return most;
}

bool suitsDecode(const AttendOp& op, const gpu::AttendParams& params) {
  const auto fitsLanes = [](const Format& plane) {
    return plane.dim % 4 == 0 && plane.dim <= 4 * gpu::kShuffleWidth * gpu::kMaxLaneQuads;
  };
  return op.valuePlane == 1 && params.groupSize <= 4 * gpu::kMaxHeadQuads &&
         fitsLanes(op.planes[0]) && fitsLanes(op.planes[1]);
}

Kernel decodeKernel(Pipelines& pipelines, const gpu::AttendParams& params) {
  const uint32_t quads = std::max(params.planes[0].dim, params.planes[1].dim) / 4;
  const uint32_t cluster = powerOfTwoFor(quads, 4, gpu::kShuffleWidth);
  const auto laneQuads = static_cast<uint32_t>(ceilDiv(quads, cluster));
  const auto headQuads = static_cast<uint32_t>(ceilDiv(params.groupSize, 4));

  Constants constants = formatConstants(params);
  constants[gpu::kClusterIndex] = cluster;
  constants[gpu::kLaneQuadsIndex] = laneQuads;
  constants[gpu::kHeadQuadsIndex] = headQuads;

  Kernel kernel;
  kernel.pipeline = &pipelines.getReducing("kv_attend_decode", constants);
  kernel.shape = {1, params.planes[0].heads, kMaxDecodePartition};
  kernel.threadgroupBytes = uint64_t{4} * headQuads * cluster * laneQuads * 4 * sizeof(float);
  return kernel;
}

Kernel tileKernel(Pipelines& pipelines, const AttendOp& op, const gpu::AttendParams& params) {
  const uint64_t chunks = ceilDiv(op.out.dim, gpu::kTileChunk);
  Kernel kernel;
  kernel.slices = static_cast<uint32_t>(ceilDiv(chunks, gpu::kMaxValueChunks));

  Constants constants = formatConstants(params);
  constants[gpu::kLatentIndex] = op.valuePlane == 0 ? 1 : 0;
  constants[gpu::kValueChunksIndex] = static_cast<uint32_t>(ceilDiv(chunks, kernel.slices));
  kernel.pipeline = &pipelines.getReducing("kv_attend_tile", constants);

  // A vector takes four threads. With indices, no two queries share their tokens.
  const uint32_t capacity = std::min(gpu::kTileVectors, kernel.pipeline->maxThreads / 4);
  const uint32_t queries =
      op.indices ? 1 : std::clamp(capacity / params.groupSize, 1U, mostQueries(op));
  const uint32_t vectors = queries * params.groupSize;
  kernel.blocks = static_cast<uint32_t>(ceilDiv(vectors, capacity));
  kernel.minThreads = powerOfTwoFor(uint64_t{4} * vectors, gpu::kShuffleWidth, 4 * capacity);
  kernel.shape = {queries, uint64_t{params.planes[0].heads} * kernel.blocks * kernel.slices,
                  kMaxPosition};
  return kernel;
}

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
  return params;
}

void encodeMerge(Context& context, const gpu::AttendParams& params, const Round& round) {
  uint32_t queries = 1;
  for (const gpu::AttendTask& merge : round.merges) queries = std::max(queries, merge.queries);
  const Pipeline& pipeline = context.pipelines.get("kv_attend_merge");
  const uint64_t quads = uint64_t{queries} * params.heads * ceilDiv(params.out.dim, 4);
  const uint32_t threads = powerOfTwoFor(quads, 1, std::min(kMaxMergeThreads, pipeline.maxThreads));
  context.launch({
      .pipeline = &pipeline,
      .bindings = &round.keys->bindings(),
      .params = asBytes(params),
      .tasks = asBytes(round.merges),
      .queries = asBytes(round.queries),
      .groups = MTLSizeMake(ceilDiv(quads, threads), round.merges.size(), 1),
      .threads = MTLSizeMake(threads, 1, 1),
  });
}

void encodeDispatch(Context& context, gpu::AttendParams params, const Kernel& kernel,
                    const Round& round, const Dispatch& dispatch) {
  params.blocks = kernel.blocks;
  const uint32_t maxThreads = std::min(gpu::kMaxLanes, kernel.pipeline->maxThreads);
  context.launch({
      .pipeline = kernel.pipeline,
      .bindings = &round.keys->bindings(),
      .params = asBytes(params),
      .segments = round.keys->bytes(),
      .tasks = asBytes(dispatch.tasks),
      .queries = asBytes(round.queries),
      .nodes = round.nodes,
      .groups = MTLSizeMake(uint64_t{params.planes[0].heads} * kernel.blocks, dispatch.tasks.size(),
                            kernel.slices),
      .threads = MTLSizeMake(powerOfTwoFor(dispatch.longest, kernel.minThreads, maxThreads), 1, 1),
      .threadgroupBytes = kernel.threadgroupBytes,
      .multiplyAdds = dispatch.multiplyAdds,
  });
}

}  // namespace

void encode(Context& context, const AttendOp& op) {
  Bindings tensors;
  const gpu::AttendParams params = paramsOf(op, tensors);
  const bool decodes = suitsDecode(op, params);
  std::vector<Kernel> kernels;
  if (decodes) kernels.push_back(decodeKernel(context.pipelines, params));
  if (!decodes || mostQueries(op) > 1) kernels.push_back(tileKernel(context.pipelines, op, params));

  KernelChoice choice;
  for (const Kernel& kernel : kernels) choice.shapes.push_back(kernel.shape);
  for (const QueryRun& run : op.runs)
    choice.ofRun.push_back(run.count > 1 ? kernels.size() - 1 : 0);

  const std::vector<KeyTable> tables = KeyTable::split(op.segments, tensors, context.workspace);
  planAttention(op, tables, choice, context.workspace, [&](const Round& round) {
    for (size_t index = 0; index < kernels.size(); ++index) {
      if (round.dispatches[index].tasks.empty()) continue;
      encodeDispatch(context, params, kernels[index], round, round.dispatches[index]);
    }
    if (!round.merges.empty()) encodeMerge(context, params, round);
  });
}

}  // namespace metalkv::mtl
