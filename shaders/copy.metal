#include "convert.h"

// Copies what a blit cannot (ranges aligned only to 2 bytes) or is slow at (large ones).
kernel void kv_copy(SLOT_ARGUMENTS,  // sources and targets [bytes]
                    constant CopyParams& params [[buffer(kParamsIndex)]],
                    const device CopySegment* segments
                    [[buffer(kSegmentsIndex)]],                    // [segmentCount]
                    uint3 group [[threadgroup_position_in_grid]],  // (0, block, 0)
                    uint3 local [[thread_position_in_threadgroup]],
                    uint3 size [[threads_per_threadgroup]]) {
  const Slots slots = {{SLOT_POINTERS}};
  const device CopySegment& segment = segments[findSegment(segments, params.segmentCount, group.y)];
  const uint blockBytes = size.x * kCopyBytesPerThread;
  const ulong offset = ulong(group.y - segment.start) * blockBytes;
  const ulong left = segment.bytes - offset;
  const uint bytes = left < blockBytes ? uint(left) : blockBytes;
  const device uchar* source = pointerTo(slots, segment.source + offset);
  device uchar* target = pointerTo(slots, segment.target + offset);

  // The types only name a width: the bits are not converted.
  const uint type =
      (segment.source | segment.target | segment.bytes) % 4 == 0 ? uint(kF32) : uint(kF16);
  const uint count = bytes / bytesOf(type, 1);
  for (uint index = 4 * local.x; index < count; index += 4 * size.x) {
    storeQuad(target, type, index, count, loadQuad(source, type, index, count));
  }
}
