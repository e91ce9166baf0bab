// For each byte that a dispatch touches, who last wrote it and who has read it.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <deque>
#include <unordered_map>

#include "gpu/order.h"

namespace metalsim {

struct ShadowPage {
  static constexpr uintptr_t kBytes = 1024;

  std::array<Stamp, kBytes> writers;
  std::array<Stamp, kBytes> readers;
};

class Shadow {
 public:
  explicit Shadow(size_t maxPages) : maxPages_(maxPages) {}

  void clear() {
    byNumber_.clear();
    recent_.fill({});
  }

  // Null for an address that is first touched after all pages are in use.
  ShadowPage* pageAt(uintptr_t address) {
    const uintptr_t number = address / ShadowPage::kBytes;
    Recent& recent = recent_[number % recent_.size()];
    if (recent.number != number) recent = {number, find(number)};
    return recent.page;
  }

 private:
  struct Recent {
    uintptr_t number = 0;
    ShadowPage* page = nullptr;
  };

  [[gnu::noinline]] ShadowPage* find(uintptr_t number) {
    if (const auto found = byNumber_.find(number); found != byNumber_.end()) return found->second;
    const size_t used = byNumber_.size();
    if (used == maxPages_) return nullptr;
    ShadowPage& page = used < pages_.size() ? (pages_[used] = {}) : pages_.emplace_back();
    return byNumber_[number] = &page;
  }

  size_t maxPages_;
  std::deque<ShadowPage> pages_;
  std::unordered_map<uintptr_t, ShadowPage*> byNumber_;
  std::array<Recent, 128> recent_;
};

}  // namespace metalsim
