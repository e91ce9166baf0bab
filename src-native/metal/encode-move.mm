// Writes and fetches: all planes of all segments in one dispatch, where their buffers fit. Rotated
// planes have kernels of their own, so the others need no threadgroup memory and no barrier.

#include <algorithm>
#include <vector>

#include "metal/encode.h"
#include "metal/sizes.h"
#include "metal/token-batches.h"

namespace metalkv::mtl {
namespace {

static_assert(gpu::kRotatedValues % kMaxRotationBlock == 0);

// Finding its token costs a thread about as much as moving a few quads.
constexpr uint32_t kValuesPerLane = 32;

// What rotating a value takes, counted as multiply-adds: one for each stage of butterflies.
constexpr uint64_t kRotationWork = 8;

// One direction of moving, for the planes that are rotated or for those that are not.
struct Mover {
  const char* kernel;
  bool writes = false;
  bool rotated = false;
};

void encodeMove(Context& context, const Mover& mover, const std::vector<PlaneMove>& planes,
                const std::vector<Segment>& segments, Ring ring = {}) {
  Bindings tensors;
  gpu::MoveParams params{};
  params.ringCapacity = ring.capacity;
  params.ringSinks = ring.sinks;
  std::vector<BatchPlane> moved;
  uint64_t tokenWork = 0;
  uint64_t width = 0;  // of the widest plane
  uint64_t lanes = 1;  // enough for any plane
  for (size_t index = 0; index < planes.size(); ++index) {
    const auto& [format, dense] = planes[index];
    if (format.rotated != mover.rotated) continue;
    params.planes[moved.size()] = describe(format);
    params.tensors[moved.size()] = tensors.describe(dense);
    moved.push_back({index, ring.capacity > 0 ? 0 : format.tokenBytes()});
    tokenWork += workOf(format.rotated ? format.width() * kRotationWork : 0,
                        format.tokenBytes() + format.width() * bytesOf(dense.dtype));
    const bool byGroup = mover.writes && isQuantized(format.dtype);
    lanes = std::max(lanes, ceilDiv(format.width(), byGroup ? format.groupSize : kValuesPerLane));
    width = std::max(width, format.width());
  }
  if (moved.empty() || segments.empty()) return;

  const Pipeline& pipeline = context.pipelines.get(mover.kernel);
  forEachBatch(context, segments, moved, tensors, tokenWork, [&](const TokenBatch& batch) {
    const uint64_t held = std::min<uint64_t>(width, gpu::kRotatedValues);
    const Grid grid = mover.rotated ? gridOfParts(pipeline, ceilDiv(width, gpu::kRotatedValues),
                                                  held, batch.tokens, moved.size())
                                    : gridOfLanes(pipeline, lanes, batch.tokens, moved.size());
    params.segmentCount = static_cast<uint32_t>(batch.table.size());
    params.tokens = batch.tokens;
    params.lanes = grid.lanes;
    context.launch(launchOf(pipeline, batch, grid, asBytes(params)));
  });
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
  const Ring ring = op.ring.value_or(Ring{});
  encodeMove(context, {.kernel = kernelFor(op), .writes = true}, op.planes, op.segments, ring);
  encodeMove(context, {.kernel = "kv_rotate_in", .writes = true, .rotated = true}, op.planes,
             op.segments, ring);
}

void encode(Context& context, const FetchOp& op) {
  std::vector<Segment> segments = op.segments;
  for (uint32_t row = 0; row < op.leftPad.size(); ++row) {
    if (op.leftPad[row] > 0) segments.push_back({.count = op.leftPad[row], .row = row});
  }
  encodeMove(context, {.kernel = "kv_shift_out"}, op.planes, segments);
  encodeMove(context, {.kernel = "kv_rotate_out", .rotated = true}, op.planes, segments);
}

void prepareMoves(Pipelines& pipelines, std::span<const Format> planes) {
  for (const char* kernel : {"kv_store", "kv_shift_in", "kv_shift_out", "kv_ring", "kv_copy"}) {
    pipelines.get(kernel);
  }
  if (std::any_of(planes.begin(), planes.end(), [](const Format& any) { return any.rotated; })) {
    for (const char* kernel : {"kv_rotate_in", "kv_rotate_out"}) pipelines.get(kernel);
  }
}

}  // namespace metalkv::mtl
