// Reads the lists of numbers that lib/device/packet.ts writes, and trusts none of them.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "binding/device.h"

namespace metalkv {

// Queries, RoPE queries or slopes, sink logits, and indices.
constexpr size_t kMaxHostInputs = 4;

[[noreturn]] void refuse(const char* what);
[[noreturn]] void refuseInteger(const char* name, double value, uint64_t min, uint64_t max);

// Throws ERR_INVALID_ARGUMENT, saying that `what` was expected, unless it holds.
inline void expect(bool holds, const char* what) {
  if (!holds) refuse(what);
}

// A whole number in [min, max], or ERR_OUT_OF_RANGE.
inline uint64_t checkedInteger(const char* name, double value, uint64_t min, uint64_t max) {
  if (value >= static_cast<double>(min) && value <= static_cast<double>(max)) {
    const auto whole = static_cast<int64_t>(value);
    if (static_cast<double>(whole) == value) return static_cast<uint64_t>(whole);
  }
  refuseInteger(name, value, min, max);
}

constexpr uint64_t kMaxSafeInteger = (uint64_t{1} << 53) - 1;

class PacketReader {
 public:
  // What it reads points into `device`, into `arrays` and into the reader itself.
  PacketReader(const Device& device, std::span<const double> fields,
               std::span<const std::span<std::byte>> arrays)
      : device_(device), fields_(fields), arrays_(arrays) {
    touches.reserve(16);  // enough for a few tokens
  }

  uint32_t count(const char* name, uint32_t min = 0, uint32_t max = kMaxPosition) {
    return static_cast<uint32_t>(checkedInteger(name, next(), min, max));
  }
  uint64_t size(const char* name, uint64_t min = 0) {
    return checkedInteger(name, next(), min, kMaxSafeInteger);
  }
  bool flag(const char* name) { return count(name, 0, 1) == 1; }
  int32_t indexOrNone(const char* name, uint32_t length);  // below `length`, or -1
  int32_t shift(const char* name);                         // positions, in either direction
  float finite(const char* name);
  DType dtype(DType last);

  // The length of a list whose items have `fieldsEach` fields, all of which must be there.
  uint32_t listLength(const char* name, size_t fieldsEach, uint32_t min);

  Format format();
  Rope rope(uint32_t headDim);

  // `dense` must stay where it is, since a host input is later pointed at its staged copy.
  void dense(Dense& dense, Access access);

  Allocation& allocation();

  // Reads an offset, and records `bytes` bytes from there as touched.
  Touch range(Allocation& allocation, uint64_t bytes, uint32_t alignment, Access access);

  std::span<std::byte> hostArray();

  // Checks that nothing is left over.
  void finish() const;

  // Checks that no written byte is touched twice.
  void expectSeparateWrites() const;

  std::vector<Touch> touches;
  std::vector<Dense*> hostInputs;

 private:
  double next() {
    expect(!fields_.empty(), "a longer packet");
    const double value = fields_.front();
    fields_ = fields_.subspan(1);
    return value;
  }

  const Device& device_;
  std::span<const double> fields_;
  std::span<const std::span<std::byte>> arrays_;
  std::array<std::optional<Buffer>, kMaxHostInputs> hostBuffers_;
};

}  // namespace metalkv
