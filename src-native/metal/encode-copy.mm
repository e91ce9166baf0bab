// Copies of bytes: blits where they are allowed and as fast, and a kernel otherwise.

#include <algorithm>
#include <vector>

#include "core/error.h"
#include "metal/buffer.h"
#include "metal/encode.h"
#include "metal/sizes.h"

namespace metalkv::mtl {
namespace {

// Beyond these, one dispatch does better than a list of blits.
constexpr uint64_t kMaxBlitBytes = uint64_t{256} << 10;
constexpr size_t kMaxBlits = 16;

constexpr uint32_t kMaxThreads = 256;

// Each byte is read and written.
constexpr uint64_t workOfCopying(uint64_t bytes) { return workOf(0, 2 * bytes); }

uint64_t bytesOf(const std::vector<Copy>& copies) {
  uint64_t bytes = 0;
  for (const Copy& copy : copies) bytes += copy.bytes;
  return bytes;
}

bool suitsBlits(const std::vector<Copy>& copies) {
  for (const Copy& copy : copies) {
    if ((copy.sourceOffset | copy.targetOffset | copy.bytes) % 4 != 0) return false;
  }
  return copies.size() <= kMaxBlits && bytesOf(copies) <= kMaxBlitBytes;
}

// Each list has an encoder of its own, because Metal orders encoders, not the blits within one.
void encodeBlits(Stream& stream, const std::vector<Copy>& copies) {
  stream.admit(copies.size(), workOfCopying(bytesOf(copies)));
  id<MTLBlitCommandEncoder> encoder = [stream.commandBuffer() blitCommandEncoder];
  if (encoder == nil) throw Error("ERR_DEVICE", "Metal could not make a blit encoder");
  for (const Copy& copy : copies) {
    [encoder copyFromBuffer:(__bridge id<MTLBuffer>)MetalBuffer::handleOf(*copy.source)
               sourceOffset:copy.sourceOffset
                   toBuffer:(__bridge id<MTLBuffer>)MetalBuffer::handleOf(*copy.target)
          destinationOffset:copy.targetOffset
                       size:copy.bytes];
  }
  [encoder endEncoding];
}

void encodeKernel(Context& context, const std::vector<Copy>& copies) {
  const Pipeline& pipeline = context.pipelines.get("kv_copy");
  uint64_t longest = 0;
  for (const Copy& copy : copies) longest = std::max(longest, copy.bytes);
  const uint32_t threads = powerOfTwoFor(ceilDiv(longest, gpu::kCopyBytesPerThread), 1,
                                         std::min(kMaxThreads, pipeline.maxThreads));
  const size_t maxSegments = context.workspace.maxEntries<gpu::CopySegment>();
  const uint64_t maxBytes = context.stream.maxWork() / workOfCopying(4) * 4;

  uint64_t done = 0;  // of the next copy
  for (auto next = copies.begin(); next != copies.end();) {
    Bindings bindings;
    std::vector<gpu::CopySegment> segments;
    uint64_t blocks = 0;
    uint64_t total = 0;
    while (next != copies.end() && segments.size() < maxSegments && bindings.freeSlots() >= 2 &&
           total < maxBytes) {
      const uint64_t bytes = std::min(next->bytes - done, maxBytes - total);
      segments.push_back({bindings.addressOf(*next->source, next->sourceOffset + done),
                          bindings.addressOf(*next->target, next->targetOffset + done), bytes,
                          static_cast<uint32_t>(blocks), 0});
      blocks += ceilDiv(bytes, uint64_t{threads} * gpu::kCopyBytesPerThread);
      total += bytes;
      done = (done + bytes) % next->bytes;
      if (done == 0) ++next;
    }

    const gpu::CopyParams params{static_cast<uint32_t>(segments.size())};
    context.launch({
        .pipeline = &pipeline,
        .bindings = &bindings,
        .params = asBytes(params),
        .segments = asBytes(segments),
        .groups = MTLSizeMake(1, blocks, 1),
        .threads = MTLSizeMake(threads, 1, 1),
        .work = workOfCopying(total),
    });
  }
}

}  // namespace

void encode(Context& context, const CopyOp& op) {
  if (op.copies.empty()) return;
  if (suitsBlits(op.copies)) {
    encodeBlits(context.stream, op.copies);
  } else {
    encodeKernel(context, op.copies);
  }
}

}  // namespace metalkv::mtl
