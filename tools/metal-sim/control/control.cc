#include "control/control.h"

#include <cstdio>
#include <mutex>
#include <regex>

namespace metalsim {
namespace {

// A fault in a loop must not fill the memory or the terminal.
constexpr size_t kMaxViolations = 100;

struct Shared {
  std::mutex mutex;
  State state;
};

}  // namespace

void withState(const std::function<void(State&)>& use) {
  auto& shared = immortal<Shared>();
  const std::lock_guard lock(shared.mutex);
  use(shared.state);
}

Settings currentSettings() {
  Settings settings;
  withState([&](State& state) { settings = state.settings; });
  return settings;
}

void count(uint64_t Counters::* counter) {
  withState([&](State& state) { ++(state.counters.*counter); });
}

bool countDown(uint64_t Settings::* countdown) {
  bool fails = false;
  withState([&](State& state) {
    uint64_t& left = state.settings.*countdown;
    fails = left == 1;
    if (left > 0) left--;
  });
  return fails;
}

bool returnsNil(const char* selector) {
  bool matches = false;
  withState([&](State& state) { matches = state.settings.nilFrom == selector; });
  return matches;
}

bool chooses(const std::string& pattern, const std::string& label) {
  return pattern == "*" || (!pattern.empty() && std::regex_search(label, std::regex(pattern)));
}

bool& isJsThread() {
  thread_local bool isJs = false;
  return isJs;
}

void reportViolation(const std::string& message) {
  withState([&](State& state) {
    if (state.violations.size() == kMaxViolations) return;
    state.violations.push_back(message);
    if (!state.settings.quiet) std::fprintf(stderr, "Metal simulator: %s\n", message.c_str());
  });
}

}  // namespace metalsim
