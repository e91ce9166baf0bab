// The operations that a backend runs. They speak of buffers and segments, never of caches.
//
// The binding has checked an operation before a backend sees it: every range lies in its buffer,
// every offset is a multiple of its element size (4 for quantized planes) and of nothing larger,
// every count is at least 1, shapes agree, and what it writes overlaps nothing else of it (but
// see RelocateOp). Its buffers stay alive until its ticket completes.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "core/format.h"

namespace metalkv {

constexpr size_t kMaxPlanes = 3;
constexpr uint32_t kMaxPosition = 0x7fffffff;  // positions, rows and columns fit an int32
constexpr uint32_t kMaxWidth = 1U << 28;       // values in one token
constexpr uint32_t kMaxHeadDim = 4096;         // values in one head that is attended or scored

// Bytes that the host can address. Backends subclass it to own them.
class Buffer {
 public:
  Buffer(std::byte* data, uint64_t size) : data_(data), size_(size) {}
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  virtual ~Buffer() = default;

  std::byte* data() const { return data_; }
  uint64_t size() const { return size_; }

 private:
  std::byte* data_;
  uint64_t size_;
};

enum class Layout : uint8_t { BTHD = 0, BHTD = 1 };

// A tensor of [rows, columns, heads, dim], or for BHTD of [rows, heads, columns, dim].
struct Dense {
  Buffer* buffer = nullptr;
  uint64_t offset = 0;
  DType dtype = DType::F32;  // never quantized
  Layout layout = Layout::BTHD;
  uint32_t rows = 0;
  uint32_t columns = 0;
  uint32_t heads = 0;
  uint32_t dim = 0;

  uint64_t bytes() const { return uint64_t{rows} * columns * heads * dim * bytesOf(dtype); }
  std::byte* data() const { return buffer->data() + offset; }

  // The index, in elements, of the first value of one head's vector.
  uint64_t indexOf(uint64_t row, uint64_t column, uint64_t head) const {
    return dim * (layout == Layout::BTHD ? (row * columns + column) * heads + head
                                         : (row * heads + head) * columns + column);
  }
};

// `count` tokens of one sequence at consecutive positions. In each plane they lie one after
// another.
//
// In a write or a fetch, `row` and `column` are the first token's place in the dense tensors, and
// segments are in that order. With queries, `row` is the index of the run that sees the segment,
// and segments are in order of run and position. Either way they do not overlap.
struct Segment {
  Buffer* buffer = nullptr;
  std::array<uint64_t, kMaxPlanes> offsets{};  // of the first token, in bytes, for each plane
  uint32_t count = 0;
  uint32_t row = 0;
  uint32_t position = 0;  // of the first token
  uint32_t column = 0;
};

// The segments of an operation with queries that one of its runs sees.
inline std::span<const Segment> segmentsOfRun(std::span<const Segment> segments, uint32_t run) {
  const auto first = std::partition_point(
      segments.begin(), segments.end(), [&](const Segment& segment) { return segment.row < run; });
  const auto end = std::partition_point(first, segments.end(),
                                        [&](const Segment& segment) { return segment.row == run; });
  return segments.subspan(first - segments.begin(), end - first);
}

// A plane of the cache, and the float tensor that feeds it or is filled from it. Both have the same
// heads and dim. The planes of one operation agree in rows and columns, but in nothing else.
struct PlaneMove {
  Format format;
  Dense dense;
};

// Slots that wrap. Position p has slot p below `sinks`, and from there on goes round the others.
struct Ring {
  uint32_t capacity = 0;
  uint32_t sinks = 0;  // less than `capacity`

  uint32_t slotOf(uint32_t position) const {
    return position < sinks ? position : sinks + (position - sinks) % (capacity - sinks);
  }
};

// Stores columns of dense tensors in segments, converting or quantizing them. Columns that no
// segment names are padding, and are skipped.
struct WriteOp {
  std::vector<PlaneMove> planes;
  std::vector<Segment> segments;
  // If set, a segment's offsets are those of slot 0, and each token goes to the slot of its
  // position. No segment laps itself.
  std::optional<Ring> ring;
};

// Copies segments into columns of dense tensors, converting or dequantizing them, and zeroes the
// first `leftPad[row]` columns of each row. There may be no segments.
struct FetchOp {
  std::vector<PlaneMove> planes;
  std::vector<Segment> segments;
  std::vector<uint32_t> leftPad;
};

// Offsets and size are even.
struct Copy {
  Buffer* source = nullptr;
  uint64_t sourceOffset = 0;
  Buffer* target = nullptr;
  uint64_t targetOffset = 0;
  uint64_t bytes = 0;
};

struct CopyOp {
  std::vector<Copy> copies;
};

// One token of a tree of drafts. core/visibility.h makes these from a list of parents.
struct TreeNode {
  uint32_t parent = 0;  // an earlier index, except at depth 0
  uint32_t depth = 0;
  // In a depth-first walk, the node has the number `enter`, and its descendants the others below
  // `exit`.
  uint32_t enter = 0;
  uint32_t exit = 0;
};

// The queries of a run from `first` to before `end`, whose tokens all see each other.
struct QuerySpan {
  uint32_t first = 0;
  uint32_t end = 0;
};

// The queries of one sequence: `count` (maybe 0) cells of a tensor's row, whose own tokens are
// stored from `position` on. Runs are in order of row and column, and do not overlap. Cells that no
// run covers are padding, whose values must not reach any result.
struct QueryRun {
  uint32_t row = 0;
  uint32_t column = 0;
  uint32_t count = 0;
  uint32_t position = 0;
  std::vector<TreeNode> tree{};    // empty, or a node for each query
  std::vector<QuerySpan> spans{};  // in order and disjoint; empty if there is a tree
  uint32_t exactFrom = 0;          // the first position in the exact planes, if there are any
};

// Rotary position embedding. Pair i of a head turns by position * frequencies[i]: its values (a, b)
// become (a cos - b sin, a sin + b cos). The other values of the head stay as they are.
struct Rope {
  std::vector<double> frequencies;  // at least one, in radians; an f32 angle is too coarse
  bool interleaved = false;
  uint32_t offset = 0;

  uint32_t pairs() const { return static_cast<uint32_t>(frequencies.size()); }
  uint32_t firstOf(uint32_t pair) const { return offset + (interleaved ? 2 * pair : pair); }
  uint32_t secondOf(uint32_t pair) const { return firstOf(pair) + (interleaved ? 1 : pairs()); }
};

constexpr uint32_t kMaxTurnedPairs = 512;  // so that their angles need no workspace on Metal

// Makes the heads of a plane stand `by` positions later: pair i turns by `by` * frequencies[i].
struct Turning {
  uint32_t plane = 0;
  Rope rope;  // of at most kMaxTurnedPairs
  int32_t by = 0;
};

// Copies the tokens of each segment of `from` to the segment of `to` with the same index and count,
// as if one after another. Only buffers, offsets and counts matter. Targets do not overlap each
// other, but a target may be the very memory of the same or an earlier source token of its plane.
struct RelocateOp {
  std::vector<Format> planes;
  std::vector<Segment> from;
  std::vector<Segment> to;
  // Of any so many consecutive tokens, none overwrites the source of another. It is kMaxPosition
  // if no token at all does.
  uint32_t distance = kMaxPosition;
  std::optional<Turning> turning;  // all else is copied as bits
};

// Unquantized copies of the latest tokens. A query reads its last `tokens` positions from these, as
// far back as its run's `exactFrom`, and so too any later ones that it sees.
struct ExactPlanes {
  uint32_t tokens = 0;         // at least 1, and at most the window
  std::vector<Format> planes;  // floats, in the shapes of the operation's own
  std::vector<Segment> segments;
};

// Which of the tokens that a query sees are attended by one part of an operation (core/parts.h).
struct Portion {
  bool sinks = true;  // the sinks of a window, in the operation's own planes
  bool body = true;   // the other tokens in those planes
  bool exact = true;  // the tokens that it reads from the exact planes
  uint32_t exactTokens = 0;
};

// Attention, accumulated in f32 and rounded once. The query at p sees those tokens j <= p of its
// run's segments with j > p - window or j < sinks; core/visibility.h adds strides, trees and spans.
// Padding, and a query that sees nothing, give zeros.
//
// A logit is scale * (the sum over i of queries[i] . planes[i]), then softcap * tanh(x / softcap),
// and then plus alibiSlopes[h] * (j - p), in logical positions.
// Query head h reads KV head h / (query heads / KV heads). There are two forms:
//   keys and values: one tensor of queries, planes {keys, values}, valuePlane 1
//   latent (MLA):    two tensors of queries, float planes {latent, rope} of one head and one dtype,
//                    valuePlane 0
struct AttendOp {
  std::vector<Format> planes;  // two, with equal heads; dtypes and dims may differ
  std::vector<Dense> queries;  // floats, in either layout
  uint32_t valuePlane = 0;
  std::vector<Segment> segments;
  std::vector<QueryRun> runs;
  Dense out;  // floats, BTHD
  float scale = 1;
  float softcap = 0;    // 0: none
  uint32_t window = 0;  // 0: none
  uint32_t sinks = 0;
  uint32_t stride = 1;  // a window begins at a multiple of this, which is at most its size
  // F32 [1, 1, 1, query heads]. Each joins its head's softmax as it is, with a value of zero.
  std::optional<Dense> sinkLogits;
  // I32 [rows, columns, 1, k], only in the latent form. A query sees just these logical positions.
  // One that it could not see anyway (negative, later, in no segment) is skipped; a repeat counts
  // again.
  std::optional<Dense> indices;

  // The rest are only for keys and values.
  std::optional<Dense> alibiSlopes;  // F32 [1, 1, 1, query heads]
  // A query sees the sinks as if they stood right before its window. For that it is turned back by
  // Visibility::sinkShiftOf.
  std::optional<Rope> sinkRope;
  std::optional<ExactPlanes> exact;
  Portion portion;
};

// What decides the kernels of an attention, apart from the number of its queries.
struct AttendGeometry {
  std::array<Format, 2> planes;
  bool latent = false;
  uint32_t groupSize = 1;  // query heads for each KV head
};

// For each query, the k best logical positions that it sees, best first, by the sum over
// heads of weight * max(0, query . key). Ties go to the earlier position, -0 equals 0, and NaN
// ranks last. Unused places, and all places of padding, get -1.
struct TopKOp {
  Format keys;    // floats, one head; plane 0 of the segments
  Dense queries;  // floats [rows, columns, heads, keys.dim], in either layout
  Dense weights;  // floats [rows, columns, 1, heads]
  std::vector<Segment> segments;
  std::vector<QueryRun> runs;
  Dense out;  // I32 [rows, columns, 1, k]
};

using Op = std::variant<WriteOp, FetchOp, CopyOp, AttendOp, TopKOp, RelocateOp>;

}  // namespace metalkv
