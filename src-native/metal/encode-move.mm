// Writes and fetches: all planes of all segments in one dispatch, where their buffers fit.

#include <algorithm>
#include <vector>

#include "metal/encode.h"
#include "metal/sizes.h"

namespace metalkv::mtl {
namespace {

constexpr uint32_t kMaxThreads = 256;

// Finding its token costs a thread about as much as moving a few quads.
constexpr uint32_t kValuesPerLane = 32;

// How many threads share a token: enough for its widest plane.
uint64_t lanesFor(const std::vector<PlaneMove>& planes, bool quantizes) {
  uint64_t lanes = 1;
  for (const PlaneMove& plane : planes) {
    const Format& format = plane.format;
    const bool byGroup = quantizes && isQuantized(format.dtype);
    lanes = std::max(lanes, ceilDiv(format.width(), byGroup ? format.groupSize : kValuesPerLane));
  }
  return lanes;
}

// The tokens of a segment from the `done`th on. A segment without a buffer is padding.
gpu::MoveSegment entryOf(const Segment& segment, uint32_t done, const gpu::MoveParams& params,
                         Bindings& bindings) {
  gpu::MoveSegment entry{{gpu::kNoAddress, gpu::kNoAddress, gpu::kNoAddress},
                         params.tokens,
                         segment.row,
                         segment.column + done,
                         segment.position + done};
  const uint64_t slot = params.ringCapacity > 0 ? 0 : done;
  for (size_t plane = 0; plane < kMaxPlanes && segment.buffer != nullptr; ++plane) {
    const uint64_t offset = segment.offsets[plane] + slot * params.planes[plane].tokenBytes;
    entry.planes[plane] = bindings.addressOf(*segment.buffer, offset);
  }
  return entry;
}

uint64_t workPerToken(const std::vector<PlaneMove>& planes) {
  uint64_t bytes = 0;
  for (const auto& [format, dense] : planes) {
    bytes += format.tokenBytes() + format.width() * bytesOf(dense.dtype);
  }
  return std::max<uint64_t>(1, workOf(0, bytes));
}

void encodeMove(Context& context, const char* kernel, const std::vector<PlaneMove>& planes,
                const std::vector<Segment>& segments, uint64_t lanes, Ring ring = {}) {
  if (segments.empty()) return;
  const Pipeline& pipeline = context.pipelines.get(kernel);
  const uint32_t maxThreads = std::min(kMaxThreads, pipeline.maxThreads);
  const uint32_t across = powerOfTwoFor(lanes, 1, maxThreads);

  Bindings tensors;
  gpu::MoveParams params{};
  for (size_t plane = 0; plane < planes.size(); ++plane) {
    params.planes[plane] = describe(planes[plane].format);
    params.tensors[plane] = tensors.describe(planes[plane].dense);
  }
  params.lanes = static_cast<uint32_t>(roundUp(lanes, across));
  params.ringCapacity = ring.capacity;
  params.ringSinks = ring.sinks;

  const size_t maxSegments = context.workspace.maxEntries<gpu::MoveSegment>();
  const uint64_t tokenWork = workPerToken(planes);
  const auto maxTokens = static_cast<uint32_t>(
      std::clamp<uint64_t>(context.stream.maxWork() / tokenWork, 1, kMaxPosition));
  for (const Pass& pass : splitIntoPasses(segments, tensors.freeSlots(), maxSegments)) {
    // A pass is one dispatch, unless that would be too long for a command buffer.
    uint32_t done = 0;  // of the next segment
    for (auto next = pass.begin(); next != pass.end();) {
      Bindings bindings = tensors;
      std::vector<gpu::MoveSegment> table;
      params.tokens = 0;
      while (next != pass.end() && params.tokens < maxTokens) {
        const Segment& segment = **next;
        const uint32_t count = std::min(segment.count - done, maxTokens - params.tokens);
        table.push_back(entryOf(segment, done, params, bindings));
        params.tokens += count;
        done = (done + count) % segment.count;
        if (done == 0) ++next;
      }
      params.segmentCount = static_cast<uint32_t>(table.size());

      const uint32_t down = std::min(params.tokens, maxThreads / across);
      context.launch({
          .pipeline = &pipeline,
          .bindings = &bindings,
          .params = asBytes(params),
          .segments = asBytes(table),
          .groups = MTLSizeMake(params.lanes / across, ceilDiv(params.tokens, down), planes.size()),
          .threads = MTLSizeMake(across, down, 1),
          .work = params.tokens * tokenWork,
      });
    }
  }
}

const char* kernelFor(const WriteOp& op) {
  if (op.ring) return "kv_ring";
  const bool tokenMajor = std::all_of(op.planes.begin(), op.planes.end(), [](const auto& plane) {
    return plane.dense.indexOf(0, 0, 1) == plane.dense.dim || plane.dense.heads == 1;
  });
  uint64_t tokens = 0;
  for (const Segment& segment : op.segments) tokens += segment.count;
  const Dense& dense = op.planes.front().dense;
  return tokenMajor && tokens == uint64_t{dense.rows} * dense.columns ? "kv_store" : "kv_shift_in";
}

}  // namespace

void encode(Context& context, const WriteOp& op) {
  encodeMove(context, kernelFor(op), op.planes, op.segments, lanesFor(op.planes, true),
             op.ring.value_or(Ring{}));
}

void encode(Context& context, const FetchOp& op) {
  std::vector<Segment> segments = op.segments;
  for (uint32_t row = 0; row < op.leftPad.size(); ++row) {
    if (op.leftPad[row] > 0) segments.push_back({.count = op.leftPad[row], .row = row});
  }
  encodeMove(context, "kv_shift_out", op.planes, segments, lanesFor(op.planes, false));
}

}  // namespace metalkv::mtl
