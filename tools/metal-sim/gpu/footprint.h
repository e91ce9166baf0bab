// Which bytes of a buffer some work has read, and which it has written.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <unordered_map>

namespace metalsim {

class Footprint {
 public:
  void add(const std::byte* start, size_t bytes, bool isStore) {
    auto address = reinterpret_cast<uintptr_t>(start);
    for (const uintptr_t end = address + bytes; address < end;) {
      const size_t count = std::min(end - address, kWordBytes - address % kWordBytes);
      Word& word = pages_[address / kPageBytes][address % kPageBytes / kWordBytes];
      (isStore ? word.written : word.read) |= ~uint64_t{0} >> (kWordBytes - count)
                                                                  << address % kWordBytes;
      address += count;
    }
  }

  void add(const Footprint& other) {
    for (const auto& [number, theirs] : other.pages_) {
      Page& ours = pages_[number];
      for (size_t i = 0; i < ours.size(); i++) {
        ours[i].read |= theirs[i].read;
        ours[i].written |= theirs[i].written;
      }
    }
  }

  bool isEmpty() const { return pages_.empty(); }

  // Whether one of the two has written a byte that the other has touched.
  bool conflictsWith(const Footprint& other) const {
    const auto areApart = [](const Word& a, const Word& b) {
      return ((a.written & (b.read | b.written)) | (a.read & b.written)) == 0;
    };
    return std::ranges::any_of(pages_, [&](const auto& page) {
      const auto found = other.pages_.find(page.first);
      return found != other.pages_.end() &&
             !std::ranges::equal(page.second, found->second, areApart);
    });
  }

 private:
  static constexpr size_t kWordBytes = 64;
  static constexpr size_t kPageBytes = 4096;

  // A bit for each byte.
  struct Word {
    uint64_t read = 0;
    uint64_t written = 0;
  };
  using Page = std::array<Word, kPageBytes / kWordBytes>;

  std::unordered_map<uintptr_t, Page> pages_;
};

}  // namespace metalsim
