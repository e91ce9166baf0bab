#include "metal/hazards.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "control/control.h"

namespace metalsim {
namespace {

struct Host {
  std::mutex mutex;
  Clock clock;  // has an entry for each queue that is alive, and no other
  uint64_t queuesMade = 0;
};

template <class Use>
auto withHost(Use use) {
  auto& host = immortal<Host>();
  const std::lock_guard lock(host.mutex);
  return use(host);
}

bool covers(const Clock& clock, uint64_t queue, uint64_t pass) {
  const auto found = clock.find(queue);
  return found != clock.end() && found->second >= pass;
}

}  // namespace

void join(Clock& clock, const Clock& other) {
  for (const auto& [queue, passes] : other) clock[queue] = std::max(clock[queue], passes);
}

Clock hostClock() {
  return withHost([](Host& host) { return host.clock; });
}

void tellHost(const Clock& clock) {
  withHost([&](Host& host) {
    for (auto& [queue, passes] : host.clock) {
      if (covers(clock, queue, passes)) passes = clock.at(queue);
    }
  });
}

Timeline::Timeline()
    : queue_(withHost(
          [](Host& host) { return host.clock.emplace(host.queuesMade++, 0).first->first; })) {}

Timeline::~Timeline() {
  withHost([this](Host& host) { host.clock.erase(queue_); });
}

Clock Timeline::afterwards() const {
  Clock clock = ended_;
  clock[queue_] = pass_;
  return clock;
}

Footprint* History::watch() {
  const bool canRace = !tracked_ || withHost([](Host& host) { return host.clock.size() > 1; });
  return canRace ? &noted_ : nullptr;
}

std::string History::settle(const Timeline& timeline, const Clock& past) {
  if (noted_.isEmpty()) return {};
  Footprint touched = std::exchange(noted_, {});
  const Clock alive = hostClock();
  std::erase_if(uses_, [&](const Use& use) {
    return covers(past, use.queue, use.pass) || !alive.contains(use.queue);
  });

  for (const Use& use : uses_) {
    const bool isOwn = use.queue == timeline.queue_;
    if (isOwn && (tracked_ || use.pass == timeline.pass_)) continue;
    if (covers(timeline.ended_, use.queue, use.pass)) continue;
    if (!touched.conflictsWith(use.footprint)) continue;
    return isOwn ? "is untracked, and races with an earlier encoder of its queue"
                 : "races with work on another queue";
  }

  if (!uses_.empty() && uses_.back().queue == timeline.queue_ &&
      uses_.back().pass == timeline.pass_) {
    uses_.back().footprint.add(touched);
  } else {
    uses_.push_back({timeline.queue_, timeline.pass_, std::move(touched)});
  }
  return {};
}

}  // namespace metalsim
