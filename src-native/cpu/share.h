// Divides the work of moving memory among threads.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "cpu/operations.h"

namespace metalkv::cpu {

// A task's share of a move: large enough for full speed, small enough to cancel and to balance.
constexpr double kTaskNanoseconds = 100'000;

// One of `count` equal shares of a list of items.
struct Share {
  uint64_t index = 0;
  uint64_t count = 1;

  // Calls visit(item, first, size) for the units of each item that fall in this share.
  template <class Item, class Size, class Visit>
  void forEach(const std::vector<Item>& items, Size Item::* units, Visit visit) const {
    if (count == 1) {
      for (const Item& item : items) visit(item, 0, item.*units);
      return;
    }
    uint64_t total = 0;
    for (const Item& item : items) total += item.*units;
    const uint64_t size = divideUp(total, count);
    uint64_t start = 0;
    for (const Item& item : items) {
      const uint64_t first = std::max(start, index * size);
      const uint64_t end = std::min(start + item.*units, (index + 1) * size);
      if (first < end) visit(item, first - start, end - first);
      start += item.*units;
    }
  }
};

template <class Work>
void runShares(const Context& context, Work work) {
  if (context.threads == 1 && context.nanoseconds < kTaskNanoseconds) {
    work(Share{});
    return;
  }
  // Each share walks the whole list, so their number is bounded.
  const auto wanted = static_cast<uint64_t>(std::min(context.nanoseconds / kTaskNanoseconds, 64.0));
  const uint64_t count = roundUp(wanted + 1, context.threads);
  context.pool.run(count, context.threads,
                   [&](size_t index, Scratch&) { work(Share{index, count}); });
}

}  // namespace metalkv::cpu
