#include "metal/token-batches.h"

#include <algorithm>

#include "metal/sizes.h"

namespace metalkv::mtl {
namespace {

constexpr uint32_t kMaxThreads = 256;

// Adds `count` tokens of a segment, from the `done`th on.
void add(TokenBatch& batch, const Segment& segment, uint32_t done, uint32_t count,
         const std::vector<BatchPlane>& planes) {
  gpu::MoveSegment entry{{gpu::kNoAddress, gpu::kNoAddress, gpu::kNoAddress},
                         batch.tokens,
                         segment.row,
                         segment.column + done,
                         segment.position + done};
  const size_t addressed = segment.buffer == nullptr ? 0 : planes.size();
  for (size_t i = 0; i < addressed && i < kMaxPlanes; ++i) {
    const uint64_t offset = segment.offsets[planes[i].index] + done * planes[i].stride;
    entry.planes[i] = batch.bindings.addressOf(*segment.buffer, offset);
  }
  batch.table.push_back(entry);
  batch.tokens += count;
}

}  // namespace

void forEachBatch(const Context& context, const std::vector<Segment>& segments,
                  const std::vector<BatchPlane>& planes, const Bindings& bound, uint64_t tokenWork,
                  const std::function<void(const TokenBatch&)>& visit) {
  const size_t maxSegments = context.workspace.maxEntries<gpu::MoveSegment>();
  const auto maxTokens = static_cast<uint32_t>(std::clamp<uint64_t>(
      context.stream.maxWork() / std::max<uint64_t>(tokenWork, 1), 1, kMaxPosition));
  for (const Pass& pass : splitIntoPasses(segments, bound.freeSlots(), maxSegments)) {
    // A pass is one batch, unless that would be too long for a command buffer.
    uint32_t done = 0;  // of the next segment
    for (auto next = pass.begin(); next != pass.end();) {
      TokenBatch batch{.bindings = bound, .table = {}};
      while (next != pass.end() && batch.tokens < maxTokens) {
        const Segment& segment = **next;
        const uint32_t count = std::min(segment.count - done, maxTokens - batch.tokens);
        add(batch, segment, done, count, planes);
        done = (done + count) % segment.count;
        if (done == 0) ++next;
      }
      batch.work = batch.tokens * tokenWork;
      visit(batch);
    }
  }
}

Grid gridOfLanes(const Pipeline& pipeline, uint64_t lanes, uint32_t tokens, size_t planes) {
  const uint32_t maxThreads = std::min(kMaxThreads, pipeline.maxThreads);
  const uint32_t across = powerOfTwoFor(lanes, 1, maxThreads);
  const uint32_t down = std::min(tokens, maxThreads / across);
  return {.groups = MTLSizeMake(ceilDiv(lanes, across), ceilDiv(tokens, down), planes),
          .threads = MTLSizeMake(across, down, 1),
          .lanes = static_cast<uint32_t>(roundUp(lanes, across))};
}

Grid gridOfParts(const Pipeline& pipeline, uint64_t parts, uint64_t values, uint32_t tokens,
                 size_t planes) {
  // A butterfly takes two quads.
  const uint32_t threads = powerOfTwoFor(values / 8, 1, std::min(kMaxThreads, pipeline.maxThreads));
  return {.groups = MTLSizeMake(parts, tokens, planes),
          .threads = MTLSizeMake(threads, 1, 1),
          .threadgroupBytes = values * sizeof(float)};
}

Launch launchOf(const Pipeline& pipeline, const TokenBatch& batch, const Grid& grid, Bytes params) {
  return {.pipeline = &pipeline,
          .bindings = &batch.bindings,
          .params = params,
          .segments = asBytes(batch.table),
          .groups = grid.groups,
          .threads = grid.threads,
          .threadgroupBytes = grid.threadgroupBytes,
          .work = batch.work};
}

}  // namespace metalkv::mtl
