#include "binding/decode.h"

#include <utility>

#include "binding/relocation.h"
#include "core/parts.h"
#include "core/visibility.h"

namespace metalkv {
namespace {

// The numbers are shared with lib/device/driver.ts.
enum class OpCode : uint8_t { Write, Fetch, Copy, Attend, TopK, Relocate };

bool sameGrid(const Dense& a, const Dense& b) { return a.rows == b.rows && a.columns == b.columns; }

bool hasShape(const Dense& dense, uint32_t heads, uint32_t dim) {
  return dense.heads == heads && dense.dim == dim;
}

uint32_t alignmentOf(const Format& format) {
  return isQuantized(format.dtype) ? 4 : bytesOf(format.dtype);
}

// What a list of segments is checked against.
struct SegmentRules {
  std::span<const Format> planes;
  Access access = Access::Read;
  size_t rows = 0;       // of the tensors, or the number of runs
  uint32_t columns = 0;  // 0 if the operation does not use the segments' columns
  std::optional<Ring> ring;
};

void checkOrder(const Segment& before, const Segment& after, bool hasColumns) {
  if (before.row < after.row) return;
  const uint32_t Segment::* place = hasColumns ? &Segment::column : &Segment::position;
  expect(before.row == after.row && before.*place + before.count <= after.*place,
         "segments in order, and without overlap");
}

// A write goes round a ring at most once. It may have a second segment only if the first is sinks.
void checkLap(const Ring& ring, const Segment& segment, const Segment* earlierInRing) {
  const uint64_t lapStart = std::max(segment.position, ring.sinks);
  expect(segment.position + segment.count <= lapStart + ring.capacity - ring.sinks,
         "a segment that does not lap its ring");
  expect(earlierInRing == nullptr || earlierInRing->position + earlierInRing->count <=
                                         std::min(ring.sinks, segment.position),
         "only sinks before the last segment of a ring");
}

std::vector<Segment> readSegments(PacketReader& packet, const SegmentRules& rules) {
  const bool hasColumns = rules.columns > 0;
  std::vector<Segment> segments(packet.listLength("segments", 5 + rules.planes.size(), 0));
  packet.touches.reserve(packet.touches.size() + segments.size() * rules.planes.size());
  const Segment* previous = nullptr;
  for (Segment& segment : segments) {
    segment.count = packet.count("count", 1, hasColumns ? rules.columns : kMaxPosition);
    segment.row = packet.count("row", 0, rules.rows - 1);
    segment.position = packet.count("position", 0, kMaxPosition - segment.count);
    segment.column = packet.count("column", 0, hasColumns ? rules.columns - segment.count : 0);
    if (previous != nullptr) checkOrder(*previous, segment, hasColumns);

    Allocation& allocation = packet.allocation();
    segment.buffer = &allocation.buffer();
    const uint64_t slots = rules.ring ? rules.ring->capacity : segment.count;
    for (size_t i = 0; i < rules.planes.size(); i++) {
      const Format& plane = rules.planes[i];
      const uint64_t bytes = slots * plane.tokenBytes();
      segment.offsets[i] = packet.range(allocation, bytes, alignmentOf(plane), rules.access).offset;
    }
    if (rules.ring) {
      const bool sameRing = previous != nullptr && previous->buffer == segment.buffer &&
                            previous->offsets == segment.offsets;
      checkLap(*rules.ring, segment, sameRing ? previous : nullptr);
      // Its ring is on the list already.
      if (sameRing) packet.touches.resize(packet.touches.size() - rules.planes.size());
    }
    previous = &segment;
  }
  return segments;
}

// Reads the planes and segments of a write or a fetch. `access` is what happens to the segments.
template <typename MoveOp>
void readMove(PacketReader& packet, MoveOp& op, Access access, std::optional<Ring> ring) {
  std::array<Format, kMaxPlanes> formats;
  op.planes.resize(packet.count("planes", 1, kMaxPlanes));
  const Dense& first = op.planes.front().dense;
  for (size_t i = 0; i < op.planes.size(); i++) {
    auto& [format, dense] = op.planes[i];
    formats[i] = format = packet.format();
    packet.dense(dense, access == Access::Write ? Access::Read : Access::Write);
    expect(
        isFloat(dense.dtype) && hasShape(dense, format.heads, format.dim) && sameGrid(dense, first),
        "floats in the shape of their plane");
  }
  op.segments = readSegments(
      packet, {{formats.data(), op.planes.size()}, access, first.rows, first.columns, ring});
}

void read(PacketReader& packet, WriteOp& op) {
  if (const uint32_t capacity = packet.count("ring capacity"); capacity > 0) {
    op.ring = Ring{capacity, packet.count("sinks", 0, capacity - 1)};
  }
  readMove(packet, op, Access::Write, op.ring);
  expect(!op.segments.empty(), "something to write");
}

void read(PacketReader& packet, FetchOp& op) {
  readMove(packet, op, Access::Read, std::nullopt);
  const Dense& out = op.planes.front().dense;
  op.leftPad.resize(packet.listLength("rows", 1, 1));
  expect(op.leftPad.size() == out.rows, "padding for each row");
  for (uint32_t& pad : op.leftPad) pad = packet.count("leftPad", 0, out.columns);
  for (const Segment& segment : op.segments) {
    expect(segment.column >= op.leftPad[segment.row], "segments that begin after the padding");
  }
}

void read(PacketReader& packet, CopyOp& op) {
  op.copies.resize(packet.listLength("copies", 5, 1));
  for (Copy& copy : op.copies) {
    const uint64_t bytes = packet.size("bytes", 1);
    const Touch source = packet.range(packet.allocation(), bytes, 2, Access::Read);
    const Touch target = packet.range(packet.allocation(), bytes, 2, Access::Write);
    copy = {&source.allocation->buffer(), source.offset, &target.allocation->buffer(),
            target.offset, bytes};
  }
}

void readTree(PacketReader& packet, QueryRun& run) {
  std::vector<int32_t> parents(packet.listLength("parents", 1, 0));
  if (parents.empty()) return;
  expect(parents.size() == run.count, "a parent for each query");
  for (uint32_t i = 0; i < run.count; i++) {
    parents[i] = packet.indexOrNone("parent", i);
  }
  run.tree = makeTree(parents);
}

void readSpans(PacketReader& packet, QueryRun& run) {
  run.spans.resize(packet.listLength("spans", 2, 0));
  expect(run.spans.empty() || run.tree.empty(), "a tree or spans, but not both");
  uint32_t end = 0;
  for (QuerySpan& span : run.spans) {
    span.first = packet.count("span start", end, run.count);
    span.end = end = packet.count("span end", span.first, run.count);
  }
}

std::vector<QueryRun> readRuns(PacketReader& packet, const Dense& queries) {
  std::vector<QueryRun> runs(packet.listLength("runs", 6, 1));
  uint64_t nextCell = 0;
  for (QueryRun& run : runs) {
    run.row = packet.count("row", 0, queries.rows - 1);
    run.column = packet.count("column", 0, queries.columns);
    run.count = packet.count("count", 0, queries.columns - run.column);
    run.position = packet.count("position", 0, kMaxPosition - run.count);
    readTree(packet, run);
    readSpans(packet, run);
    if (run.count == 0) continue;
    const uint64_t cell = uint64_t{run.row} * queries.columns + run.column;
    expect(cell >= nextCell, "runs in order, and without overlap");
    nextCell = cell + run.count;
  }
  return runs;
}

void readQueries(PacketReader& packet, Dense& queries, const Format& keys) {
  packet.dense(queries, Access::Read);
  expect(isFloat(queries.dtype) && queries.dim == keys.dim && queries.heads % keys.heads == 0,
         "queries of floats that match their keys");
}

void readOutput(PacketReader& packet, Dense& out, const Dense& queries) {
  packet.dense(out, Access::Write);
  expect(out.layout == Layout::BTHD && sameGrid(out, queries),
         "an output that matches the queries");
}

Format readScoredPlane(PacketReader& packet) {
  const Format format = packet.format();
  expect(format.dim <= kMaxHeadDim, "a head size of at most 4096");
  return format;
}

void readPerHead(PacketReader& packet, const char* name, std::optional<Dense>& given,
                 uint32_t heads) {
  if (!packet.flag(name)) return;
  Dense& values = given.emplace();
  packet.dense(values, Access::Read);
  expect(values.dtype == DType::F32 && values.rows == 1 && values.columns == 1 &&
             hasShape(values, 1, heads),
         "an f32 value for each query head");
}

void readExactPlanes(PacketReader& packet, AttendOp& op) {
  const uint32_t tokens = packet.count("exactTokens", 0, op.window == 0 ? kMaxPosition : op.window);
  if (tokens == 0) return;
  ExactPlanes& exact = op.exact.emplace();
  exact.tokens = tokens;
  for (const Format& own : op.planes) {
    const Format plane = exact.planes.emplace_back(packet.format());
    expect(isFloat(plane.dtype) && plane.heads == own.heads && plane.dim == own.dim,
           "exact planes of floats, in the shapes of the others");
  }
  for (QueryRun& run : op.runs) run.exactFrom = packet.count("exactFrom");
  exact.segments =
      readSegments(packet, {exact.planes, Access::Read, op.runs.size(), 0, std::nullopt});
}

void readAttendExtras(PacketReader& packet, AttendOp& op, bool latent) {
  op.scale = packet.finite("scale");
  op.softcap = packet.finite("softcap");
  expect(op.softcap >= 0, "a softcap that is not negative");
  op.window = packet.count("window");
  op.sinks = packet.count("sinks");
  op.stride = packet.count("stride", 1, std::max(op.window, 1U));
  readPerHead(packet, "sinkLogits", op.sinkLogits, op.out.heads);
  readPerHead(packet, "alibiSlopes", op.alibiSlopes, op.out.heads);
  if (packet.flag("rope")) op.sinkRope = packet.rope(op.planes[0].dim);
  if (packet.flag("indices")) {
    Dense& indices = op.indices.emplace();
    packet.dense(indices, Access::Read);
    expect(latent && indices.dtype == DType::I32 && indices.heads == 1 && sameGrid(indices, op.out),
           "i32 indices for each latent query");
  }
}

// All but the number of query heads.
AttendGeometry readPlanes(PacketReader& packet) {
  const bool latent = packet.flag("latent");
  const Format first = readScoredPlane(packet);
  const Format second = readScoredPlane(packet);
  expect(second.heads == first.heads, "planes with equal heads");
  expect(!latent || (first.heads == 1 && isFloat(first.dtype) && second.dtype == first.dtype),
         "latent planes of one head and one float type");
  return {{first, second}, latent};
}

void read(PacketReader& packet, AttendOp& op) {
  const AttendGeometry geometry = readPlanes(packet);
  const bool latent = geometry.latent;
  op.valuePlane = latent ? 0 : 1;
  op.planes = {geometry.planes[0], geometry.planes[1]};

  op.queries.resize(latent ? 2 : 1);
  const Dense& queries = op.queries.front();
  for (size_t i = 0; i < op.queries.size(); i++) {
    readQueries(packet, op.queries[i], op.planes[i]);
    expect(sameGrid(op.queries[i], queries) && op.queries[i].heads == queries.heads,
           "queries that agree in shape");
  }
  readOutput(packet, op.out, queries);
  expect(isFloat(op.out.dtype) && hasShape(op.out, queries.heads, op.planes[op.valuePlane].dim),
         "an output that matches the values");
  readAttendExtras(packet, op, latent);
  op.runs = readRuns(packet, queries);
  op.segments = readSegments(packet, {op.planes, Access::Read, op.runs.size(), 0, std::nullopt});
  readExactPlanes(packet, op);
  expect(!latent || !(op.alibiSlopes || hasParts(op)), "a latent with no slopes and no parts");
}

void read(PacketReader& packet, TopKOp& op) {
  op.keys = readScoredPlane(packet);
  expect(isFloat(op.keys.dtype) && op.keys.heads == 1, "index keys of floats and one head");
  readQueries(packet, op.queries, op.keys);
  packet.dense(op.weights, Access::Read);
  expect(isFloat(op.weights.dtype) && sameGrid(op.weights, op.queries) &&
             hasShape(op.weights, 1, op.queries.heads),
         "a weight for each index query");
  readOutput(packet, op.out, op.queries);
  expect(op.out.dtype == DType::I32 && op.out.heads == 1, "one list of positions for each query");
  op.runs = readRuns(packet, op.queries);
  op.segments =
      readSegments(packet, {{&op.keys, 1}, Access::Read, op.runs.size(), 0, std::nullopt});
}

std::optional<Turning> readTurning(PacketReader& packet, const std::vector<Format>& planes) {
  if (!packet.flag("turn")) return std::nullopt;
  Turning turning;
  turning.plane = packet.count("plane", 0, planes.size() - 1);
  turning.rope = packet.rope(planes[turning.plane].dim);
  expect(turning.rope.pairs() <= kMaxTurnedPairs, "at most 512 pairs to turn");
  turning.by = packet.shift("by");
  if (turning.by == 0) return std::nullopt;  // quantizing again would only lose bits
  return turning;
}

void read(PacketReader& packet, RelocateOp& op) {
  op.planes.resize(packet.count("planes", 1, kMaxPlanes));
  for (Format& plane : op.planes) plane = packet.format();
  const auto from = readSegments(packet, {op.planes, Access::Read, 1, 0, std::nullopt});
  const auto to = readSegments(packet, {op.planes, Access::Write, 1, 0, std::nullopt});
  op.turning = readTurning(packet, op.planes);
  pairSegments(from, to, op);
  op.distance = checkedDistance(op);
}

}  // namespace

void decodeRequest(PacketReader& packet, Request& request) {
  Op& op = request.op;
  switch (static_cast<OpCode>(packet.count("op", 0, static_cast<uint32_t>(OpCode::Relocate)))) {
    case OpCode::Write:
      read(packet, op.emplace<WriteOp>());
      break;
    case OpCode::Fetch:
      read(packet, op.emplace<FetchOp>());
      break;
    case OpCode::Copy:
      read(packet, op.emplace<CopyOp>());
      break;
    case OpCode::Attend:
      read(packet, op.emplace<AttendOp>());
      break;
    case OpCode::TopK:
      read(packet, op.emplace<TopKOp>());
      break;
    case OpCode::Relocate:
      read(packet, op.emplace<RelocateOp>());
      break;
  }
  packet.finish();
  // A relocation has a rule of its own, and has been checked against that.
  if (!std::holds_alternative<RelocateOp>(op)) packet.expectSeparateWrites();
  request.touches = std::move(packet.touches);
  request.hostInputs = std::move(packet.hostInputs);
}

Transfer decodeTransfer(PacketReader& packet, Access access) {
  Transfer transfer;
  transfer.deviceType = packet.dtype(DType::I32);
  transfer.hostType = packet.dtype(DType::I32);
  expect(transfer.deviceType == transfer.hostType ||
             (isFloat(transfer.deviceType) && isFloat(transfer.hostType)),
         "types that convert");
  const std::span<std::byte> array = packet.hostArray();
  const uint32_t elementBytes = bytesOf(transfer.deviceType);
  uint64_t room = array.size() / bytesOf(transfer.hostType);
  for (uint32_t left = packet.listLength("ranges", 3, 1); left > 0; left--) {
    const uint64_t bytes = packet.size("bytes", 1);
    packet.range(packet.allocation(), bytes, elementBytes, access);
    expect(bytes / elementBytes <= room, "an array that covers the ranges");
    room -= bytes / elementBytes;
  }
  packet.finish();
  packet.expectSeparateWrites();
  transfer.host = array.data();
  transfer.ranges = std::move(packet.touches);
  return transfer;
}

Workload decodeWorkload(PacketReader& packet) {
  Workload workload{readPlanes(packet), std::nullopt};
  const uint32_t kvHeads = workload.attention.planes[0].heads;
  const uint32_t queryHeads = packet.count("queryHeads", 1, kMaxWidth);
  expect(queryHeads % kvHeads == 0, "query heads that are a multiple of the KV heads");
  workload.attention.groupSize = queryHeads / kvHeads;
  if (packet.flag("index keys")) workload.indexKeys = packet.dtype(DType::BF16);
  packet.finish();
  return workload;
}

std::vector<HeldRange> decodeHeldRanges(PacketReader& packet) {
  std::vector<HeldRange> ranges(packet.listLength("ranges", 3, 0));
  for (HeldRange& range : ranges) {
    const uint64_t bytes = packet.size("bytes", 1);
    const Touch touch = packet.range(packet.allocation(), bytes, 1, Access::Read);
    range = {touch.allocation->shared_from_this(), {touch.data(), bytes}};
  }
  packet.finish();
  return ranges;
}

}  // namespace metalkv
