// Working memory that a thread reuses from task to task.
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <type_traits>
#include <vector>

#include "cpu/scalar.h"

namespace metalkv::cpu {

class Scratch {
 public:
  // Room for `count` values with undefined contents, aligned for any vector, valid until `reset`.
  template <class T>
  T* take(size_t count) {
    static_assert(std::is_trivially_destructible_v<T> && alignof(T) <= alignof(Line));
    const size_t lines = divideUp(count * sizeof(T), sizeof(Line));
    const size_t start = used_;
    used_ += lines;
    if (used_ <= capacity_) return reinterpret_cast<T*>(kept_.get() + start);
    return reinterpret_cast<T*>(overflow_.emplace_back(allocate(lines)).get());
  }

  template <class T>
  T* takeFilled(size_t count, const T& value) {
    T* values = take<T>(count);
    std::uninitialized_fill_n(values, count, value);
    return values;
  }

  // Takes everything back, and grows so that the same requests need no allocation next time.
  void reset() {
    const size_t wanted = std::min(used_, kMostKeptLines);
    used_ = 0;
    overflow_.clear();
    if (wanted > capacity_) {
      kept_ = allocate(wanted);
      capacity_ = wanted;
    }
  }

 private:
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  using Memory = std::unique_ptr<Line[]>;

  static constexpr size_t kMostKeptLines = (size_t{4} << 20) / sizeof(Line);

  static Memory allocate(size_t lines) { return Memory(new Line[lines]); }

  Memory kept_;
  size_t capacity_ = 0;
  size_t used_ = 0;
  std::vector<Memory> overflow_;
};

}  // namespace metalkv::cpu
