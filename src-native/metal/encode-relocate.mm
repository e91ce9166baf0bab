// Relocation: all planes are copied, and then one is turned where it has landed.

#include <algorithm>
#include <vector>

#include "core/segment-walk.h"
#include "core/turning.h"
#include "metal/buffer.h"
#include "metal/encode.h"
#include "metal/sizes.h"
#include "metal/token-batches.h"

namespace metalkv::mtl {
namespace {

static_assert(sizeof(Angle) == sizeof(gpu::Angle));
static_assert(kMaxTurnedPairs * sizeof(Angle) <= Workspace::kMaxInlineBytes);

constexpr uint32_t kPairsPerLane = 8;

// The copies of the next `tokens` tokens, but for those that are in their place already.
CopyOp takeRound(const RelocateOp& op, SegmentWalk& sources, SegmentWalk& targets,
                 uint64_t tokens) {
  CopyOp round;
  while (tokens > 0 && sources.leftInSegment() > 0) {
    const auto count = static_cast<uint32_t>(std::min<uint64_t>(tokens, sources.leftInSegment()));
    const Segment from = sources.take(count);
    const Segment to = targets.take(count);
    for (size_t plane = 0; plane < op.planes.size(); ++plane) {
      if (from.buffer->data() + from.offsets[plane] == to.buffer->data() + to.offsets[plane]) {
        continue;
      }
      round.copies.push_back({from.buffer, from.offsets[plane], to.buffer, to.offsets[plane],
                              count * op.planes[plane].tokenBytes()});
    }
    tokens -= count;
  }
  return round;
}

// Reads all the sources before it writes any target.
void encodeThroughScratch(Context& context, const CopyOp& round) {
  MetalBuffer scratch(context.workspace.scratch(), context.workspace.scratchBytes());
  CopyOp there;
  CopyOp back;
  uint64_t offset = 0;
  for (const Copy& copy : round.copies) {
    there.copies.push_back({copy.source, copy.sourceOffset, &scratch, offset, copy.bytes});
    back.copies.push_back({&scratch, offset, copy.target, copy.targetOffset, copy.bytes});
    offset += copy.bytes;
  }
  encode(context, there);
  encode(context, back);
}

// The copies of one dispatch have no order, so tokens go in ascending rounds. A round of up to
// `op.distance` tokens overwrites none of its own sources. A longer one needs scratch memory.
void encodeCopies(Context& context, const RelocateOp& op) {
  uint64_t tokenBytes = 0;
  for (const Format& plane : op.planes) tokenBytes += plane.tokenBytes();
  const uint64_t scratchTokens =
      context.workspace.scratchBytes() / std::max<uint64_t>(tokenBytes, 1);
  const bool direct = op.distance >= scratchTokens / 2;  // the detour takes two dispatches

  SegmentWalk sources(op.from, op.planes);
  SegmentWalk targets(op.to, op.planes);
  while (sources.leftInSegment() > 0) {
    if (direct) {
      encode(context, takeRound(op, sources, targets, op.distance));
    } else {
      encodeThroughScratch(context, takeRound(op, sources, targets, scratchTokens));
    }
  }
}

void encodeTurning(Context& context, const RelocateOp& op, const Turning& turning) {
  const Format& format = op.planes[turning.plane];
  const Rope& rope = turning.rope;
  const bool quantized = isQuantized(format.dtype);
  const Pipeline& pipeline = context.pipelines.get(quantized ? "kv_turn_codes" : "kv_turn_floats");
  const std::vector<Angle> angles = anglesOf(turning);

  gpu::RelocateParams params{};
  params.plane = describe(format);
  params.pairs = rope.pairs();
  params.offset = rope.offset;
  params.interleaved = rope.interleaved ? 1 : 0;
  if (quantized) {
    const HeadPart part = turnedPartOf(format, rope);
    params.partFirst = part.first;
    params.partCount = part.count;
    params.heads = std::min(kMaxTurnedValues / part.count, format.heads);
  }

  // A value takes two multiply-adds to turn, and about as many again for each further step.
  const uint64_t tokenWork = workOf(format.width() * (quantized ? 12 : 2), 2 * format.tokenBytes());
  const auto launch = [&](const TokenBatch& batch) {
    const uint64_t lanes = ceilDiv(uint64_t{format.heads} * params.pairs, kPairsPerLane);
    const Grid grid = quantized
                          ? gridOfParts(pipeline, ceilDiv(format.heads, params.heads),
                                        uint64_t{params.heads} * params.partCount, batch.tokens, 1)
                          : gridOfLanes(pipeline, lanes, batch.tokens, 1);
    params.segmentCount = static_cast<uint32_t>(batch.table.size());
    params.tokens = batch.tokens;
    params.lanes = grid.lanes;
    Launch turn = launchOf(pipeline, batch, grid, asBytes(params));
    turn.tasks = asBytes(angles);
    context.launch(turn);
  };
  forEachBatch(context, op.to, {{turning.plane, format.tokenBytes()}}, {}, tokenWork, launch);
}

}  // namespace

void encode(Context& context, const RelocateOp& op) {
  encodeCopies(context, op);
  if (op.turning) encodeTurning(context, op, *op.turning);
}

}  // namespace metalkv::mtl
