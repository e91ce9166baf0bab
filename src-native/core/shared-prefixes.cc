#include "core/shared-prefixes.h"

#include <algorithm>
#include <span>
#include <tuple>
#include <utility>

#include "core/visibility.h"

namespace metalkv {
namespace {

// A run with so many query vectors fills a tile by itself.
constexpr uint64_t kMaxVectors = 32;

// Reading a prefix apart costs a dispatch or two, so it has to spare this many loads of a token.
constexpr uint64_t kMinSaving = 1024;

struct Candidate {
  uint32_t run;
  uint32_t queries;
  std::span<const Segment> held;  // those before its queries that all of them see
  uint32_t link = 0;              // where it parts from the candidate before it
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
  return op.window == 0 && op.portion.body && !op.indices && vectors < kMaxVectors;
}

// Cuts the candidates into groups of at most `maxQueries`, or of one. A link that is cut is a
// prefix that is read once more, so it finds the cuts whose links add up to the least.
std::vector<std::span<const Candidate>> groupsOf(std::span<const Candidate> all,
                                                 uint32_t maxQueries) {
  // For the candidates from each on: the least sum, and where its first group ends.
  std::vector<std::pair<uint64_t, size_t>> best(all.size() + 1);
  for (size_t first = all.size(); first-- > 0;) {
    best[first] = {best[first + 1].first, first + 1};
    uint32_t queries = all[first].queries;
    for (size_t last = first + 1; last < all.size(); ++last) {
      queries += all[last].queries;
      if (queries > maxQueries) break;
      if (best[last + 1].first <= best[first].first) best[first] = {best[last + 1].first, last + 1};
    }
    best[first].first += all[first].link;
  }
  std::vector<std::span<const Candidate>> groups;
  for (size_t first = 0; first < all.size(); first = best[first].second) {
    groups.push_back(all.subspan(first, best[first].second - first));
  }
  return groups;
}

// Adds the families of a group whose tokens below `from` are read together already.
void addFamilies(std::span<const Candidate> group, uint32_t from, std::vector<Family>& families) {
  if (group.size() == 1) {
    families.push_back({{group.front().run}, group.front().queries});
    return;
  }
  Family family{.runs = {}, .sharedEnd = kMaxPosition};
  for (const Candidate& any : group) {
    family.runs.push_back(any.run);
    family.queries += any.queries;
    if (&any != &group.front()) family.sharedEnd = std::min(family.sharedEnd, any.link);
  }
  const bool pays = uint64_t{family.sharedEnd - from} * (group.size() - 1) >= kMinSaving;
  size_t first = 0;
  for (size_t end = 1; end <= group.size(); ++end) {
    if (end < group.size() && group[end].link > family.sharedEnd) continue;
    addFamilies(group.subspan(first, end - first), pays ? family.sharedEnd : from,
                pays ? family.branches : families);
    first = end;
  }
  if (pays) families.push_back(std::move(family));
}

}  // namespace

std::vector<Family> findFamilies(const AttendOp& op, const std::function<uint32_t()>& maxQueries) {
  std::vector<Family> families;
  std::vector<Candidate> candidates;
  for (uint32_t index = 0; index < op.runs.size(); ++index) {
    const QueryRun& run = op.runs[index];
    if (run.count == 0) continue;
    if (!mayShare(op, run)) {
      families.push_back({{index}, run.count});
      continue;
    }
    const std::span<const Segment> all = segmentsOfRun(op.segments, index);
    const uint32_t seenEnd =
        std::min(run.position, Visibility(run, op).jointSightOf(0, run.count).all.end);
    const auto end = std::partition_point(all.begin(), all.end(), [&](const Segment& segment) {
      return segment.position + segment.count <= seenEnd;
    });
    candidates.push_back({index, run.count, all.first(end - all.begin())});
  }

  // In this order, runs lie beside those with which they share the most.
  std::sort(candidates.begin(), candidates.end(), comesBefore);
  uint64_t saving = 0;
  for (size_t i = 1; i < candidates.size(); ++i) {
    candidates[i].link = sharedEndOf(candidates[i - 1], candidates[i]);
    saving += candidates[i].link;
  }
  for (const auto group : groupsOf(candidates, saving >= kMinSaving ? maxQueries() : 0)) {
    addFamilies(group, 0, families);
  }
  return families;
}

}  // namespace metalkv
