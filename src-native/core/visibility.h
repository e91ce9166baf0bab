// Which tokens a query sees. Every backend and every operation asks here, and nowhere else.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "core/ops.h"

namespace metalkv {

// The positions below `end` that are sinks, or at least `first`.
struct Sight {
  uint32_t sinks = 0;
  uint32_t first = 0;
  uint32_t end = 0;

  bool contains(uint32_t position) const {
    return position < end && (position >= first || position < sinks);
  }

  uint32_t size() const {
    const uint32_t start = std::min(first, end);
    return end - start + std::min(sinks, start);
  }
};

// What some queries see together, in stored positions.
struct JointSight {
  Sight any;  // none of them sees a token outside this
  Sight all;  // each of them sees every token in this
};

// Numbers the nodes of a forest. Each parent is an earlier index, or -1.
inline std::vector<TreeNode> makeTree(std::span<const int32_t> parents) {
  std::vector<uint32_t> sizes(parents.size(), 1);
  for (size_t i = parents.size(); i-- > 0;) {
    if (parents[i] >= 0) sizes[parents[i]] += sizes[i];
  }
  // A node's `exit` grows as its children take their places, and ends past the last of them.
  std::vector<TreeNode> nodes(parents.size());
  TreeNode top;
  for (size_t i = 0; i < nodes.size(); i++) {
    const bool isRoot = parents[i] < 0;
    TreeNode& parent = isRoot ? top : nodes[parents[i]];
    nodes[i] = {static_cast<uint32_t>(parents[i]), isRoot ? 0 : parent.depth + 1, parent.exit,
                parent.exit + 1};
    parent.exit += sizes[i];
  }
  return nodes;
}

// The rules for one run, whose queries it names by their index in the run.
//
// A token has a stored position, which is that of its segment, and a logical one, which RoPE and
// windows go by. They differ only in a tree, where siblings share a logical position.
class Visibility {
 public:
  // The position of a token on another branch. No sight contains it.
  static constexpr uint32_t kHidden = 0xffffffff;

  // Causal, with no window.
  explicit Visibility(const QueryRun& run) : run_(run) {}

  Visibility(const QueryRun& run, const AttendOp& op)
      : run_(run),
        window_(op.window),
        sinks_(op.window == 0 ? 0 : op.sinks),
        stride_(op.stride),
        portion_(op.portion) {}

  // The `sinks` of every sight. Sinks that are a portion of their own are a plain range.
  uint32_t sinks() const { return portion_.sinks && portion_.body ? sinks_ : 0; }

  // The logical position of a query's own token.
  uint32_t positionOf(uint32_t query) const {
    return run_.position + (run_.tree.empty() ? query : run_.tree[query].depth);
  }

  // How many positions lie between the sinks and a query's window.
  uint32_t sinkShiftOf(uint32_t query) const {
    return std::max(wholeSightOf(query).first, sinks_) - sinks_;
  }

  // The stored position from which queries differ by branch; kHidden if there is no tree.
  uint32_t treeStart() const { return run_.tree.empty() ? kHidden : run_.position; }

  // In logical positions, and only of the operation's portion. If empty, `first` is `end`.
  Sight sightOf(uint32_t query) const {
    Sight sight = wholeSightOf(query);
    const uint32_t end = positionOf(query) + 1;
    const uint32_t exactFrom = std::max(run_.exactFrom, end - std::min(end, portion_.exactTokens));
    if (!portion_.exact) sight.end = std::min(sight.end, exactFrom);
    if (portion_.sinks && !portion_.body) return {0, 0, std::min(sight.end, sinks_)};
    if (!portion_.sinks) sight.first = std::max(sight.first, portion_.body ? sinks_ : exactFrom);
    return {sinks(), std::min(sight.first, sight.end), sight.end};
  }

  // Of the queries from `first` to before `end`, which are at least one.
  JointSight jointSightOf(uint32_t first, uint32_t end) const {
    JointSight joint{{sinks(), treeStart(), 0}, {sinks(), 0, treeStart()}};
    for (uint32_t query = first; query < end; query++) {
      const Sight sight = sightOf(query);
      // What a query sees of a tree is stored anywhere up to its own token.
      const uint32_t storedEnd = sight.end > treeStart() ? run_.position + query + 1 : sight.end;
      joint.any = {sinks(), std::min(joint.any.first, sight.first),
                   std::max(joint.any.end, storedEnd)};
      joint.all = {sinks(), std::max(joint.all.first, sight.first),
                   std::min(joint.all.end, sight.end)};
    }
    return joint;
  }

  // The logical position of a token that is stored before the run's end, or kHidden.
  uint32_t logicalFor(uint32_t query, uint32_t stored) const {
    if (stored < treeStart()) return stored;
    const TreeNode& token = run_.tree[stored - run_.position];
    const uint32_t own = run_.tree[query].enter;
    return token.enter <= own && own < token.exit ? run_.position + token.depth : kHidden;
  }

  // Where the token lies that a query sees at a logical position.
  uint32_t storedFor(uint32_t query, uint32_t logical) const {
    if (logical < treeStart()) return logical;
    while (run_.position + run_.tree[query].depth > logical) query = run_.tree[query].parent;
    return run_.position + query;
  }

 private:
  Sight wholeSightOf(uint32_t query) const {
    const uint32_t own = positionOf(query);
    Sight sight{sinks_, 0, own + 1};
    if (window_ != 0 && own >= window_) sight.first = (own - window_ + stride_) / stride_ * stride_;
    const auto span = std::partition_point(run_.spans.begin(), run_.spans.end(),
                                           [&](const QuerySpan& any) { return any.end <= query; });
    if (span != run_.spans.end() && span->first <= query) {
      sight.first = std::min(sight.first, run_.position + span->first);
      sight.end = run_.position + span->end;
    }
    return sight;
  }

  const QueryRun& run_;
  uint32_t window_ = 0;
  uint32_t sinks_ = 0;
  uint32_t stride_ = 1;
  Portion portion_;
};

// Calls visit(row, column, count) for each stretch of a row of `grid` that no run covers.
template <class Visit>
void forEachPadding(const std::vector<QueryRun>& runs, const Dense& grid, Visit visit) {
  uint32_t row = 0;
  uint32_t column = 0;
  const auto padUpTo = [&](uint32_t endRow, uint32_t endColumn) {
    for (; row < endRow; row++, column = 0) {
      if (column < grid.columns) visit(row, column, grid.columns - column);
    }
    if (column < endColumn) visit(row, column, endColumn - column);
  };
  for (const QueryRun& run : runs) {
    if (run.count == 0) continue;
    padUpTo(run.row, run.column);
    column = run.column + run.count;
  }
  padUpTo(grid.rows, 0);
}

}  // namespace metalkv
