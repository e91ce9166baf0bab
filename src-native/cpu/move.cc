// Writes, fetches and copies.
#include <algorithm>
#include <cstring>

#include "cpu/codec.h"
#include "cpu/host.h"
#include "cpu/operations.h"
#include "cpu/share.h"

namespace metalkv::cpu {
namespace {

// Inlined by force, because GCC drops calls to a function that only prefetches.
inline __attribute__((always_inline)) void prefetchBeyond(const std::byte* start, uint64_t bytes,
                                                          uint64_t distance) {
  for (uint64_t at = 0; at < bytes; at += 64) {
    prefetch(reinterpret_cast<uintptr_t>(start) + distance + at);
  }
}

// Pairs `count` stored tokens with the columns of a tensor from `column`, in the longest runs that
// are unbroken in both. Calls visit(token, first value, count of values, address in the tensor).
template <class Visit>
void forEachRun(const PlaneMove& plane, std::byte* tokens, uint64_t row, uint64_t column,
                uint64_t count, Visit visit) {
  const Format& format = plane.format;
  const Dense& dense = plane.dense;
  const auto addressOf = [&](uint64_t token, uint64_t head) {
    return dense.data() + dense.indexOf(row, column + token, head) * bytesOf(dense.dtype);
  };
  const uint64_t tokenBytes = format.tokenBytes();
  if (dense.layout == Layout::BHTD && dense.heads > 1 && dense.columns > 1) {
    const uint64_t storedBytes = format.codeBytes() / format.heads;
    const uint64_t denseBytes = uint64_t{dense.dim} * bytesOf(dense.dtype);
    for (uint64_t token = 0; token < count; token++) {
      std::byte* start = tokens + token * tokenBytes;
      for (uint64_t head = 0; head < format.heads; head++) {
        // With a stream for each head, the processor's own prefetching falls behind.
        prefetchBeyond(start + head * storedBytes, storedBytes, 4096);
        prefetchBeyond(addressOf(token, head), denseBytes, 1024);
        visit(start, head * format.dim, format.dim, addressOf(token, head));
      }
    }
  } else if (isQuantized(format.dtype)) {
    for (uint64_t token = 0; token < count; token++) {
      visit(tokens + token * tokenBytes, 0, format.width(), addressOf(token, 0));
    }
  } else {
    visit(tokens, 0, count * format.width(), addressOf(0, 0));
  }
}

void writeTokens(const Kernels& kernels, const WriteOp& op, const Segment& segment, uint64_t first,
                 uint64_t slot, uint64_t count) {
  for (size_t index = 0; index < op.planes.size(); index++) {
    const PlaneMove& plane = op.planes[index];
    const Codec codec(kernels, plane.format);
    std::byte* tokens =
        segment.buffer->data() + segment.offsets[index] + slot * plane.format.tokenBytes();
    forEachRun(plane, tokens, segment.row, segment.column + first, count,
               [&](std::byte* token, uint64_t start, uint64_t values, const std::byte* source) {
                 codec.encode(source, plane.dense.dtype, token, start, values);
               });
  }
}

// A decode step writes a little to many cold places. Asked for together, their misses overlap.
inline __attribute__((always_inline)) void prefetchSingleTokens(const WriteOp& op) {
  constexpr uint64_t kMostBytes = 65536;
  uint64_t asked = 0;
  for (const Segment& segment : op.segments) {
    if (segment.count > 1) return;
    const uint64_t slot = op.ring ? op.ring->slotOf(segment.position) : 0;
    for (size_t index = 0; index < op.planes.size(); index++) {
      const uint64_t bytes = op.planes[index].format.tokenBytes();
      asked += bytes;
      if (asked > kMostBytes) return;
      prefetchBeyond(segment.buffer->data(), bytes, segment.offsets[index] + slot * bytes);
    }
  }
}

void writeShare(const Kernels& kernels, const WriteOp& op, Share share) {
  if (share.count == 1) prefetchSingleTokens(op);
  share.forEach(
      op.segments, &Segment::count, [&](const Segment& segment, uint64_t first, uint64_t count) {
        while (count > 0) {
          const uint64_t slot = op.ring ? op.ring->slotOf(segment.position + first) : first;
          const uint64_t unbroken = op.ring ? std::min(count, op.ring->capacity - slot) : count;
          writeTokens(kernels, op, segment, first, slot, unbroken);
          first += unbroken;
          count -= unbroken;
        }
      });
}

void fetchShare(const Kernels& kernels, const FetchOp& op, Share share) {
  share.forEach(
      op.segments, &Segment::count, [&](const Segment& segment, uint64_t first, uint64_t count) {
        for (size_t index = 0; index < op.planes.size(); index++) {
          const PlaneMove& plane = op.planes[index];
          const Codec codec(kernels, plane.format);
          std::byte* tokens =
              segment.buffer->data() + segment.offsets[index] + first * plane.format.tokenBytes();
          forEachRun(
              plane, tokens, segment.row, segment.column + first, count,
              [&](const std::byte* token, uint64_t start, uint64_t values, std::byte* target) {
                codec.decode(token, start, values, target, plane.dense.dtype);
              });
        }
      });
}

void zeroColumns(const Dense& dense, uint64_t row, uint64_t columns) {
  const uint64_t runs = dense.layout == Layout::BHTD ? dense.heads : 1;
  const uint64_t size = bytesOf(dense.dtype);
  for (uint64_t head = 0; head < runs; head++) {
    std::memset(dense.data() + dense.indexOf(row, 0, head) * size, 0,
                columns * (dense.heads / runs) * dense.dim * size);
  }
}

double estimateTokens(const std::vector<PlaneMove>& planes, const std::vector<Segment>& segments,
                      double tokens) {
  for (const Segment& segment : segments) tokens += segment.count;
  uint64_t bytes = 0;
  for (const PlaneMove& plane : planes) {
    bytes +=
        plane.format.width() * (isQuantized(plane.format.dtype) ? 8 : bytesOf(plane.dense.dtype));
  }
  return tokens * static_cast<double>(bytes) / kBytesPerNanosecond;
}

}  // namespace

double estimate(const WriteOp& op) { return estimateTokens(op.planes, op.segments, 0); }

double estimate(const FetchOp& op) {
  double padding = 0;
  for (const uint32_t columns : op.leftPad) padding += columns;
  return estimateTokens(op.planes, op.segments, padding);
}

double estimate(const CopyOp& op) {
  double bytes = 0;
  for (const Copy& copy : op.copies) bytes += static_cast<double>(copy.bytes);
  return bytes / kBytesPerNanosecond;
}

void run(const WriteOp& op, const Context& context) {
  runShares(context, [&](Share share) { writeShare(context.kernels, op, share); });
}

void run(const FetchOp& op, const Context& context) {
  for (size_t row = 0; row < op.leftPad.size(); row++) {
    for (const PlaneMove& plane : op.planes) zeroColumns(plane.dense, row, op.leftPad[row]);
  }
  runShares(context, [&](Share share) { fetchShare(context.kernels, op, share); });
}

void run(const CopyOp& op, const Context& context) {
  runShares(context, [&](Share share) {
    share.forEach(op.copies, &Copy::bytes, [](const Copy& copy, uint64_t first, uint64_t bytes) {
      std::memcpy(copy.target->data() + copy.targetOffset + first,
                  copy.source->data() + copy.sourceOffset + first, bytes);
    });
  });
}

// Every table gives the same bits here, so the choice need not follow any backend's.
void convert(const std::byte* source, DType from, std::byte* target, DType to, uint64_t count) {
  if (count > 0) fastestKernels().convert(source, from, target, to, count);
}

void write(const WriteOp& op) { writeShare(fastestKernels(), op, Share{}); }

}  // namespace metalkv::cpu
