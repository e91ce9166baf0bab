// Attention: chooses the kernel and its shape, then dispatches the rounds of the plan.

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
  return op.valuePlane == 1 && mostQueries(op) == 1 && params.groupSize <= 4 * gpu::kMaxHeadQuads &&
         fitsLanes(op.planes[0]) && fitsLanes(op.planes[1]);
}

Kernel decodeKernel(Pipelines& pipelines, const gpu::AttendParams& params) {
  const uint32_t quads = std::max(params.planes[0].dim, params.planes[1].dim) / 4;
  const uint32_t team = powerOfTwoFor(quads, 4, gpu::kShuffleWidth);
  const auto laneQuads = static_cast<uint32_t>(ceilDiv(quads, team));
  const auto headQuads = static_cast<uint32_t>(ceilDiv(params.groupSize, 4));

  Constants constants = formatConstants(params);
  constants[gpu::kTeamIndex] = team;
  constants[gpu::kLaneQuadsIndex] = laneQuads;
  constants[gpu::kHeadQuadsIndex] = headQuads;

  Kernel kernel;
  kernel.pipeline = &pipelines.getReducing("kv_attend_decode", constants);
  kernel.shape = {1, params.planes[0].heads, kMaxDecodePartition};
  kernel.threadgroupBytes = uint64_t{4} * headQuads * team * laneQuads * 4 * sizeof(float);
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
  params.window = op.window > 0 ? op.window : gpu::kNone;
  params.sinks = op.sinks;
  params.scale = op.scale;
  params.softcap = op.softcap;
  return params;
}

void encodeMerge(Context& context, const gpu::AttendParams& params, const Round& round,
                 uint32_t queries) {
  const Pipeline& pipeline = context.pipelines.get("kv_attend_merge");
  const uint64_t quads = uint64_t{queries} * params.heads * ceilDiv(params.out.dim, 4);
  const uint32_t threads = powerOfTwoFor(quads, 1, std::min(kMaxMergeThreads, pipeline.maxThreads));
  context.launch({
      .pipeline = &pipeline,
      .bindings = &round.table->bindings(),
      .params = asBytes(params),
      .tasks = asBytes(round.merges),
      .groups = MTLSizeMake(ceilDiv(quads, threads), round.merges.size(), 1),
      .threads = MTLSizeMake(threads, 1, 1),
  });
}

}  // namespace

void encode(Context& context, const AttendOp& op) {
  Bindings tensors;
  gpu::AttendParams params = paramsOf(op, tensors);
  const Kernel kernel = suitsDecode(op, params) ? decodeKernel(context.pipelines, params)
                                                : tileKernel(context.pipelines, op, params);
  params.blocks = kernel.blocks;
  const uint32_t maxThreads = std::min(gpu::kMaxLanes, kernel.pipeline->maxThreads);

  const std::vector<KeyTable> tables = KeyTable::split(op.segments, tensors, context.workspace);
  for (const Round& round : planAttention(op, tables, kernel.shape, context.workspace)) {
    context.launch({
        .pipeline = kernel.pipeline,
        .bindings = &round.table->bindings(),
        .params = asBytes(params),
        .spans = round.table->bytes(),
        .tasks = asBytes(round.tasks),
        .groups = MTLSizeMake(uint64_t{params.planes[0].heads} * kernel.blocks, round.tasks.size(),
                              kernel.slices),
        .threads = MTLSizeMake(powerOfTwoFor(round.longest, kernel.minThreads, maxThreads), 1, 1),
        .threadgroupBytes = kernel.threadgroupBytes,
        .multiplyAdds = round.multiplyAdds,
    });
    if (!round.merges.empty()) encodeMerge(context, params, round, kernel.shape.queries);
  }
}

}  // namespace metalkv::mtl
