#include "gpu/trace.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <span>
#include <tuple>
#include <utility>

namespace metalsim {
namespace {

using Load = Trace::Load;

struct Coverage {
  uint64_t bytes = 0;
  uint64_t runs = 0;
};

// For loads in the order of their addresses.
Coverage coverageOf(std::span<const Load> loads) {
  Coverage coverage;
  const std::byte* reached = nullptr;
  for (const Load& load : loads) {
    if (reached == nullptr || load.start > reached) {
      coverage.runs++;
      reached = load.start;
    }
    coverage.bytes += std::max(load.end, reached) - reached;
    reached = std::max(load.end, reached);
  }
  return coverage;
}

// Turns each load's place in the dispatch into its place among its thread's loads at that site.
void numberRepeats(std::vector<Load>& loads) {
  const auto key = [](const Load& load) {
    return std::tuple(load.threadgroup, load.thread, load.site);
  };
  std::ranges::sort(loads, {}, [&](const Load& load) { return std::pair(key(load), load.repeat); });
  for (size_t i = 0; i < loads.size(); i++) {
    loads[i].repeat = i > 0 && key(loads[i]) == key(loads[i - 1]) ? loads[i - 1].repeat + 1 : 0;
  }
}

// The lanes of a SIMD group that pass a site for the same time make one SIMD load.
void summarize(std::vector<Load> loads, Loads& summary) {
  const auto key = [](const Load& load) {
    return std::tuple(load.threadgroup, load.simdgroup, load.site, load.repeat);
  };
  std::ranges::sort(loads, {}, &Load::start);
  summary.distinctBytes = coverageOf(loads).bytes;
  std::ranges::sort(loads, {}, [&](const Load& load) { return std::pair(key(load), load.start); });
  for (auto first = loads.begin(); first != loads.end();) {
    const auto last = std::find_if(first, loads.end(),
                                   [&](const Load& load) { return key(load) != key(*first); });
    const Coverage coverage = coverageOf({first, last});
    summary.bytes += coverage.bytes;
    summary.runs += coverage.runs;
    summary.simdLoads++;
    summary.contiguousSimdLoads += coverage.runs == 1 ? 1 : 0;
    summary.bytesByWidth[first->end - first->start] += coverage.bytes;
    first = last;
  }
}

}  // namespace

void Trace::record(const Site& site, const std::byte* address, size_t bytes, const Order& order) {
  const unsigned thread = order.thread();
  loads_.push_back({order.threadgroupStart(), order.simdgroupOf(thread), &site, thread,
                    loads_.size(), address, address + bytes});
}

void Trace::publish(const Dispatch& dispatch) {
  std::vector<Load> loads = std::exchange(loads_, {});
  numberRepeats(loads);

  std::map<const std::byte*, std::vector<Load>> byBuffer;
  for (const Binding& binding : dispatch.bindings) {
    if (binding.argument->space == Space::Device) byBuffer[binding.end()];
  }
  for (const Load& load : loads) byBuffer.upper_bound(load.start)->second.push_back(load);

  for (auto& [end, ofBuffer] : byBuffer) {
    if (ofBuffer.empty()) continue;
    Loads summary;
    summary.kernel = dispatch.kernel->name;
    summary.threadgroups = dispatch.threadgroupCount();
    for (const Binding& binding : dispatch.bindings) {
      if (binding.end() == end) summary.arguments.emplace_back(binding.argument->name);
    }
    summarize(std::move(ofBuffer), summary);
    withState([&](State& state) { state.trace.push_back(summary); });
  }
}

}  // namespace metalsim
