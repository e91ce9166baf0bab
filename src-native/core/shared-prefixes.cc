#include "metal/shared-prefixes.h"

#include <algorithm>
#include <span>
#include <tuple>

namespace metalkv::mtl {
namespace {

// A run with more query vectors than this fills most of a tile by itself.
constexpr uint64_t kMaxVectors = 16;

// Reading a prefix apart costs a dispatch or two, so it has to spare this many loads of a token.
constexpr uint64_t kMinSaving = 1024;

struct Candidate {
  uint32_t run;
  std::span<const Segment> held;  // those that end before its first query
};

auto keyOf(const Segment& segment) {
  return std::tuple(segment.position, reinterpret_cast<uintptr_t>(segment.buffer),
                    segment.offsets[0], segment.offsets[1], segment.count);
}

bool comesBefore(const Candidate& a, const Candidate& b) {
  return std::lexicographical_compare(
      a.held.begin(), a.held.end(), b.held.begin(), b.held.end(),
      [](const Segment& x, const Segment& y) { return keyOf(x) < keyOf(y); });
}

uint32_t sharedEndOf(const Candidate& a, const Candidate& b) {
  uint32_t end = 0;
  for (size_t i = 0; i < std::min(a.held.size(), b.held.size()); ++i) {
    if (keyOf(a.held[i]) != keyOf(b.held[i])) break;
    end = a.held[i].position + a.held[i].count;
  }
  return end;
}

// With a window or indices, queries would not see the whole of a prefix.
bool mayShare(const AttendOp& op, const QueryRun& run) {
  const uint64_t vectors = uint64_t{run.count} * (op.out.heads / op.planes[0].heads);
  return op.window == 0 && !op.indices && run.tree.empty() && vectors <= kMaxVectors;
}

}  // namespace

std::vector<Family> findFamilies(const AttendOp& op) {
  std::vector<Family> families(1);
  std::vector<Candidate> candidates;
  for (uint32_t index = 0; index < op.runs.size(); ++index) {
    const QueryRun& run = op.runs[index];
    if (run.count == 0) continue;
    if (!mayShare(op, run)) {
      families.front().runs.push_back(index);
      continue;
    }
    const std::span<const Segment> all = segmentsOfRun(op.segments, index);
    const auto end = std::partition_point(all.begin(), all.end(), [&](const Segment& segment) {
      return segment.position + segment.count <= run.position;
    });
    candidates.push_back({index, all.first(end - all.begin())});
  }

  // In this order, runs lie beside those with which they share the most. A family takes in the
  // next run unless that would shorten its prefix by more than it gains.
  std::sort(candidates.begin(), candidates.end(), comesBefore);
  for (size_t next = 0; next < candidates.size();) {
    Family family{{candidates[next].run}, kMaxPosition};
    uint64_t saving = 0;
    for (++next; next < candidates.size(); ++next) {
      const uint32_t end =
          std::min(family.sharedEnd, sharedEndOf(candidates[next - 1], candidates[next]));
      if (uint64_t{end} * family.runs.size() <= saving) break;
      saving = uint64_t{end} * family.runs.size();
      family.sharedEnd = end;
      family.runs.push_back(candidates[next].run);
    }
    if (saving >= kMinSaving) {
      families.push_back(std::move(family));
    } else {
      std::vector<uint32_t>& alone = families.front().runs;
      alone.insert(alone.end(), family.runs.begin(), family.runs.end());
    }
  }
  return families;
}

}  // namespace metalkv::mtl
