#include "binding/packet.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <sstream>
#include <string>

#include "core/error.h"

namespace metalkv {
namespace {

constexpr double kHostBuffer = -1;

bool overlap(const Touch& a, const Touch& b) {
  return a.allocation == b.allocation && a.offset < b.offset + b.bytes &&
         b.offset < a.offset + a.bytes;
}

// One pass in address order.
bool sortedWritesOverlap(std::vector<Touch> touches) {
  std::sort(touches.begin(), touches.end(), [](const Touch& a, const Touch& b) {
    return a.allocation == b.allocation ? a.offset < b.offset
                                        : std::less<>()(a.allocation, b.allocation);
  });
  const Allocation* allocation = nullptr;
  uint64_t usedEnd = 0;
  uint64_t writtenEnd = 0;
  for (const Touch& touch : touches) {
    if (touch.allocation != allocation) usedEnd = writtenEnd = 0;
    allocation = touch.allocation;
    const bool writes = touch.access == Access::Write;
    if (touch.offset < (writes ? usedEnd : writtenEnd)) return true;
    usedEnd = std::max(usedEnd, touch.offset + touch.bytes);
    if (writes) writtenEnd = usedEnd;
  }
  return false;
}

// Whether a written byte is also touched by another range. Most operations write only a few.
bool writesOverlap(const std::vector<Touch>& touches) {
  const auto isWrite = [](const Touch& touch) { return touch.access == Access::Write; };
  if (std::count_if(touches.begin(), touches.end(), isWrite) > 8) {
    return sortedWritesOverlap(touches);
  }
  for (const Touch& one : touches) {
    if (!isWrite(one)) continue;
    for (const Touch& other : touches) {
      if (&one != &other && overlap(one, other)) return true;
    }
  }
  return false;
}

}  // namespace

void refuseInteger(const char* name, double value, uint64_t min, uint64_t max) {
  std::ostringstream message;
  message.precision(17);
  message << "Expected an integer from " << min << " to " << max << " for " << name << ", received "
          << value;
  throw Error("ERR_OUT_OF_RANGE", message.str());
}

void refuse(const char* what) {
  throw Error("ERR_INVALID_ARGUMENT", std::string("The addon expected ") + what);
}

int32_t PacketReader::indexOrNone(const char* name, uint32_t length) {
  const double value = next();
  if (value == -1) return -1;
  expect(length > 0, "-1 where there is nothing to refer to");
  return static_cast<int32_t>(checkedInteger(name, value, 0, length - 1));
}

int32_t PacketReader::shift(const char* name) {
  const double value = next();
  const auto size = static_cast<int32_t>(checkedInteger(name, std::abs(value), 0, kMaxPosition));
  return value < 0 ? -size : size;
}

float PacketReader::finite(const char* name) {
  const double value = next();
  if (std::abs(value) <= FLT_MAX) return static_cast<float>(value);
  throw Error("ERR_OUT_OF_RANGE", std::string("Expected a finite f32 for ") + name);
}

DType PacketReader::dtype(DType last) {
  return static_cast<DType>(count("dtype", 0, static_cast<uint32_t>(last)));
}

uint32_t PacketReader::listLength(const char* name, size_t fieldsEach, uint32_t min) {
  const uint32_t length = count(name, min);
  expect(length <= fields_.size() / fieldsEach, "a longer packet");
  return length;
}

Format PacketReader::format() {
  Format format;
  format.dtype = dtype(DType::Q4);
  format.scaleType = dtype(DType::BF16);
  format.groupSize = count("groupSize");
  format.heads = count("heads", 1);
  format.dim = count("dim", 1);
  format.rotated = flag("rotated");
  expect(!format.rotated || isQuantized(format.dtype), "rotation only of codes");
  expect(format.dtype != DType::I32, "a plane of floats or codes");
  expect(format.width() <= kMaxWidth, "at most 2^28 values in a token");
  if (isQuantized(format.dtype)) {
    const uint32_t group = format.groupSize;
    expect((group == 32 || group == 64 || group == 128) && format.dim % group == 0,
           "a group of 32, 64 or 128 that divides the head size");
  }
  return format;
}

Rope PacketReader::rope(uint32_t headDim) {
  Rope rope;
  rope.interleaved = flag("interleaved");
  rope.offset = count("offset", 0, headDim);
  rope.frequencies.resize(count("frequencies", 1, (headDim - rope.offset) / 2));
  for (double& frequency : rope.frequencies) {
    frequency = next();
    expect(std::abs(frequency) <= FLT_MAX, "finite frequencies");
  }
  return rope;
}

void PacketReader::dense(Dense& dense, Access access) {
  dense.dtype = dtype(DType::I32);
  dense.layout = flag("layout") ? Layout::BHTD : Layout::BTHD;
  dense.rows = count("rows", 1);
  dense.columns = count("columns", 1);
  dense.heads = count("heads", 1);
  dense.dim = count("dim", 1);
  const uint64_t width = uint64_t{dense.heads} * dense.dim;
  expect(width <= kMaxWidth, "at most 2^28 values in a token");
  expect(uint64_t{dense.rows} * dense.columns <= kMaxSafeInteger / width, "a smaller tensor");

  if (!fields_.empty() && fields_.front() == kHostBuffer) {
    next();
    expect(access == Access::Read && hostInputs.size() < kMaxHostInputs, "a device buffer");
    const std::span<std::byte> array = hostArray();
    expect(array.size() == dense.bytes(), "an array of its tensor's size");
    expect(reinterpret_cast<uintptr_t>(array.data()) % bytesOf(dense.dtype) == 0,
           "an array aligned to its elements");
    dense.buffer = &hostBuffers_[hostInputs.size()].emplace(array.data(), array.size());
    hostInputs.reserve(kMaxHostInputs);
    hostInputs.push_back(&dense);
    return;
  }
  Allocation& owner = allocation();
  dense.buffer = &owner.buffer();
  dense.offset = range(owner, dense.bytes(), bytesOf(dense.dtype), access).offset;
}

Allocation& PacketReader::allocation() { return *device_.find(size("buffer")); }

Touch PacketReader::range(Allocation& allocation, uint64_t bytes, uint32_t alignment,
                          Access access) {
  const uint64_t offset = size("offset");
  const uint64_t limit = allocation.size();
  if (bytes > limit || offset > limit - bytes) {
    throw Error("ERR_OUT_OF_RANGE", std::to_string(bytes) + " bytes at offset " +
                                        std::to_string(offset) + " do not fit a buffer of " +
                                        std::to_string(limit));
  }
  expect(((offset | bytes) & (alignment - 1)) == 0, "a range of whole, aligned elements");
  return touches.emplace_back(Touch{&allocation, allocation.origin() + offset, bytes, access});
}

std::span<std::byte> PacketReader::hostArray() {
  expect(!arrays_.empty(), "another array");
  const std::span<std::byte> array = arrays_.front();
  arrays_ = arrays_.subspan(1);
  return array;
}

void PacketReader::finish() const {
  expect(fields_.empty() && arrays_.empty(), "a shorter packet");
}

void PacketReader::expectSeparateWrites() const {
  expect(!writesOverlap(touches), "outputs that overlap nothing else");
}

}  // namespace metalkv
