#include "metal/hazards.h"

#include <algorithm>
#include <iterator>
#include <mutex>
#include <utility>

#include "control/control.h"

namespace metalsim {
namespace {

struct Host {
  std::mutex mutex;
  Ended ended;
  std::set<uint64_t> queues;  // those that are alive
  uint64_t queuesMade = 0;
};

template <class Use>
auto withHost(Use use) {
  auto& host = immortal<Host>();
  const std::lock_guard lock(host.mutex);
  return use(host);
}

uint64_t queueOf(Pass pass) { return pass >> 32; }

}  // namespace

void Ended::add(Pass first, Pass end) {
  if (first == end) return;
  auto next = ranges_.upper_bound(first);
  if (next != ranges_.begin() && std::prev(next)->second >= first) --next;
  for (; next != ranges_.end() && next->first <= end; next = ranges_.erase(next)) {
    first = std::min(first, next->first);
    end = std::max(end, next->second);
  }
  ranges_[first] = end;
}

void Ended::add(const Ended& other) {
  for (const auto& [first, end] : other.ranges_) add(first, end);
}

bool Ended::has(Pass pass) const {
  const auto next = ranges_.upper_bound(pass);
  return next != ranges_.begin() && std::prev(next)->second > pass;
}

void Ended::keep(const std::set<uint64_t>& queues) {
  std::erase_if(ranges_, [&](const auto& range) { return !queues.contains(queueOf(range.first)); });
}

Ended knownToHost() {
  return withHost([](Host& host) { return host.ended; });
}

void tellHost(const Ended& ended) {
  withHost([&](Host& host) {
    host.ended.add(ended);
    host.ended.keep(host.queues);
  });
}

Timeline::Timeline()
    : queue_(withHost([](Host& host) { return *host.queues.insert(host.queuesMade++).first; })),
      next_(queue_ << 32) {}

Timeline::~Timeline() {
  withHost([this](Host& host) { host.queues.erase(queue_); });
}

void Timeline::beginCommandBuffer(const Ended& knownAtCommit) {
  firstOfCommandBuffer_ = next_;
  ended_ = knownAtCommit;
}

Ended Timeline::endedSince(Pass first) const {
  Ended ended = ended_;
  ended.add(first, next_);
  return ended;
}

Footprint* History::watch() {
  const bool canRace = !tracked_ || withHost([](Host& host) { return host.queues.size() > 1; });
  return canRace ? &noted_ : nullptr;
}

std::string History::settle(const Timeline& timeline, const Ended& past) {
  if (noted_.isEmpty()) return {};
  Footprint touched = std::exchange(noted_, {});
  const Pass running = timeline.next_ - 1;
  withHost([&](Host& host) {
    std::erase_if(uses_, [&](const Use& use) {
      return past.has(use.pass) || !host.queues.contains(queueOf(use.pass));
    });
  });

  for (const Use& use : uses_) {
    const bool isOwn = queueOf(use.pass) == timeline.queue_;
    if (use.pass == running || (isOwn && tracked_) || timeline.ended_.has(use.pass)) continue;
    if (!touched.conflictsWith(use.footprint)) continue;
    return isOwn ? "is untracked, and races with an earlier encoder of its queue"
                 : "races with work on another queue";
  }

  if (!uses_.empty() && uses_.back().pass == running) {
    uses_.back().footprint.add(touched);
  } else {
    uses_.push_back({running, std::move(touched)});
  }
  return {};
}

}  // namespace metalsim
