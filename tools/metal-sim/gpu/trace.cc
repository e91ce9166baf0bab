#include "gpu/trace.h"

#include <algorithm>
#include <tuple>
#include <utility>

namespace metalsim {
namespace {

using Load = Trace::Load;

// Counts the bytes and the gapless runs of ranges that come in the order of their starts.
struct Coverage {
  uint64_t bytes = 0;
  uint64_t runs = 0;
  uint64_t reached = 0;

  void add(uint64_t start, uint64_t end) {
    if (runs == 0 || start > reached) {
      runs++;
      reached = start;
    }
    bytes += std::max(end, reached) - reached;
    reached = std::max(end, reached);
  }
};

// Turns each load's place in the threadgroup into its place among its thread's loads at that site.
void numberRepeats(std::vector<Load>& loads) {
  const auto key = [](const Load& load) { return std::pair(load.thread, load.site); };
  std::ranges::sort(loads, {}, [&](const Load& load) { return std::pair(key(load), load.repeat); });
  for (size_t i = 0; i < loads.size(); i++) {
    loads[i].repeat = i > 0 && key(loads[i]) == key(loads[i - 1]) ? loads[i - 1].repeat + 1 : 0;
  }
}

}  // namespace

void Trace::begin(const Dispatch& dispatch) {
  simdWidth_ = dispatch.simdWidth;
  for (const Binding& binding : dispatch.bindings) {
    if (binding.argument->space != Space::Device) continue;
    Buffer& buffer = buffers_[binding.end()];
    buffer.start = binding.data - binding.offset;
    buffer.summary.kernel = dispatch.kernel->name;
    buffer.summary.threadgroups = dispatch.threadgroupCount();
    buffer.summary.arguments.emplace_back(binding.argument->name);
  }
}

void Trace::record(const Site& site, unsigned thread, const std::byte* address, size_t bytes) {
  loads_.push_back({&site, thread, unsigned(loads_.size()), address, address + bytes});
}

// The lanes of a SIMD group that pass a site for the same time make one SIMD load of each buffer.
void Trace::endThreadgroup() {
  numberRepeats(loads_);
  const auto key = [this](const Load& load) {
    return std::tuple(load.thread / simdWidth_, load.site, load.repeat);
  };
  std::ranges::sort(loads_, {}, [&](const Load& load) { return std::pair(key(load), load.start); });
  for (auto first = loads_.begin(); first != loads_.end();) {
    const std::byte* end = buffers_.upper_bound(first->start)->first;
    const auto last = std::find_if(first, loads_.end(), [&](const Load& load) {
      return key(load) != key(*first) || load.start >= end;
    });
    addSimdLoad({first, last});
    first = last;
  }
  loads_.clear();
}

void Trace::addSimdLoad(std::span<const Load> lanes) {
  Buffer& buffer = bufferOf(lanes[0]);
  Coverage coverage;
  for (const Load& load : lanes) {
    const uint64_t offset = load.start - buffer.start;
    const uint64_t width = load.end - load.start;
    Loads::Spot& spot =
        buffer.spots.try_emplace(offset << 16 | width, Loads::Spot{offset, width}).first->second;
    spot.laneLoads++;
    spot.simdLoads += coverage.reached < offset + width ? 1 : 0;
    coverage.add(offset, offset + width);
  }
  Loads& summary = buffer.summary;
  summary.bytes += coverage.bytes;
  summary.runs += coverage.runs;
  summary.laneLoads += lanes.size();
  summary.simdLoads++;
  summary.contiguousSimdLoads += coverage.runs == 1 ? 1 : 0;
  summary.bytesByWidth[lanes[0].end - lanes[0].start] += coverage.bytes;
}

void Trace::publish() {
  endThreadgroup();  // one that a violation has cut short
  for (auto& [end, buffer] : std::exchange(buffers_, {})) {
    if (buffer.spots.empty()) continue;
    Loads& summary = buffer.summary;
    for (const auto& [key, spot] : buffer.spots) summary.spots.push_back(spot);
    std::ranges::sort(summary.spots);
    Coverage coverage;
    for (const Loads::Spot& spot : summary.spots)
      coverage.add(spot.offset, spot.offset + spot.width);
    summary.distinctBytes = coverage.bytes;
    withState([&](State& state) { state.trace.push_back(std::move(summary)); });
  }
}

}  // namespace metalsim
