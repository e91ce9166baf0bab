// Relocation: tokens are copied a few at a time, and turned where they land while they are still
// in the processor's cache.
#include <algorithm>
#include <cstring>
#include <optional>
#include <vector>

#include "core/turning.h"
#include "cpu/codec.h"
#include "cpu/operations.h"
#include "cpu/share.h"

namespace metalkv::cpu {
namespace {

constexpr uint64_t kBatchBytes = 16384;

// Turns stored tokens in place.
class Turner {
 public:
  Turner(const Kernels& kernels, const Format& format, const Turning& turning)
      : kernels_(kernels), format_(format), rope_(turning.rope) {
    for (const auto& [cosine, sine] : anglesOf(turning)) {
      cosines_.insert(cosines_.end(), rope_.interleaved ? 2 : 1, cosine);
      sines_.push_back(-sine);
      if (rope_.interleaved) sines_.push_back(sine);
    }
    count_ = cosines_.size();
    cosines_.resize(roundUp(count_, kMaxLanes));
    sines_.resize(cosines_.size());
  }

  void turn(std::byte* tokens, uint64_t count) const {
    if (!isQuantized(format_.dtype)) {
      return turnFloats(tokens, format_.dtype, rope_.offset, count * format_.heads, format_.dim);
    }
    for (uint64_t token = 0; token < count; token++) {
      turnCodes(tokens + token * format_.tokenBytes());
    }
  }

 private:
  void turnFloats(std::byte* values, DType dtype, size_t offset, size_t heads, size_t dim) const {
    const TurnFactors factors{cosines_.data(), sines_.data(), count_, rope_.interleaved};
    kernels_.rotation.turn[static_cast<size_t>(dtype)](factors, values + offset * bytesOf(dtype),
                                                       heads, dim * bytesOf(dtype));
  }

  void turnCodes(std::byte* token) const {
    const Codec codec(kernels_, format_);
    const HeadPart part = turnedPartOf(format_, rope_);
    alignas(64) std::byte values[kMaxTurnedValues * sizeof(float)];
    // Whole heads are adjacent, so several go at once.
    const uint64_t step = part.count == format_.dim ? kMaxTurnedValues / part.count : 1;
    for (uint64_t head = 0; head < format_.heads; head += step) {
      const uint64_t heads = std::min(step, format_.heads - head);
      const uint64_t first = head * format_.dim + part.first;
      codec.decode(token, first, heads * part.count, values, DType::F32);
      turnFloats(values, DType::F32, rope_.offset - part.first, heads, part.count);
      codec.encode(values, DType::F32, token, first, heads * part.count);
    }
  }

  const Kernels& kernels_;
  const Format& format_;
  const Rope& rope_;
  std::vector<float> cosines_;
  std::vector<float> sines_;
  size_t count_ = 0;
};

class Relocator {
 public:
  Relocator(const RelocateOp& op, const Context& context) : op_(op), pool_(context.pool) {
    if (!op.turning) return;
    turnedPlane_ = op.turning->plane;
    turner_.emplace(context.kernels, op.planes[turnedPlane_], *op.turning);
  }

  // Moves a share of the tokens of one plane, in order.
  void move(size_t plane, Share share) const {
    const uint64_t tokenBytes = op_.planes[plane].tokenBytes();
    const uint64_t batch = divideUp(kBatchBytes, tokenBytes);
    const Turner* turner = turner_ && plane == turnedPlane_ ? &*turner_ : nullptr;
    share.forEach(op_.to, &Segment::count, [&](const Segment& to, uint64_t first, uint64_t count) {
      const Segment& from = op_.from[&to - op_.to.data()];
      for (const uint64_t end = first + count; first < end && !pool_.cancelled(); first += batch) {
        const uint64_t tokens = std::min(batch, end - first);
        std::byte* target = to.buffer->data() + to.offsets[plane] + first * tokenBytes;
        std::memmove(target, from.buffer->data() + from.offsets[plane] + first * tokenBytes,
                     tokens * tokenBytes);
        if (turner != nullptr) turner->turn(target, tokens);
      }
    });
  }

 private:
  const RelocateOp& op_;
  const Pool& pool_;
  std::optional<Turner> turner_;
  size_t turnedPlane_ = 0;
};

}  // namespace

double estimate(const RelocateOp& op) {
  double tokens = 0;
  for (const Segment& segment : op.to) tokens += segment.count;
  uint64_t bytes = 0;
  for (const Format& plane : op.planes) bytes += plane.tokenBytes();
  if (op.turning) {
    const Format& turned = op.planes[op.turning->plane];
    bytes += turned.width() * (isQuantized(turned.dtype) ? 16 : 2);
  }
  return tokens * static_cast<double>(bytes) / kBytesPerNanosecond;
}

void run(const RelocateOp& op, const Context& context) {
  const Relocator relocator(op, context);
  if (op.distance == kMaxPosition) {
    runShares(context, [&](Share share) {
      for (size_t plane = 0; plane < op.planes.size(); plane++) relocator.move(plane, share);
    });
    return;
  }
  // Tokens overwrite earlier ones, so only the planes can go side by side.
  const auto planes = static_cast<uint32_t>(op.planes.size());
  context.pool.run(planes, std::min(planes, context.threads),
                   [&](size_t plane, Scratch&) { relocator.move(plane, Share{}); });
}

}  // namespace metalkv::cpu
