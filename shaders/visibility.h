// Which tokens a query sees. The host works out the rules (core/visibility.h); these apply them.
#pragma once

#include "pointers.h"

// The tree of a task's run. Without one, `start` is kNone and no node is read.
struct Tree {
  const device TreeNode* nodes;
  uint start;
};

inline Tree treeOf(const device TreeNode* nodes, const device TreePlace& place) {
  const Tree tree = {nodes + place.firstNode, place.start};
  return tree;
}

// The logical position of a stored token for the query at `node`; kNone on another branch.
inline uint logicalFor(thread const Tree& tree, uint node, uint stored) {
  if (stored < tree.start || stored == kNone) return stored;
  const device TreeNode& token = tree.nodes[stored - tree.start];
  const uint own = tree.nodes[node].enter;
  return token.enter <= own && own < token.exit ? tree.start + token.depth : uint(kNone);
}

// Where the token lies that the query at `node` sees at a logical position.
inline uint storedFor(thread const Tree& tree, uint node, uint logical) {
  if (logical < tree.start) return logical;
  while (tree.start + tree.nodes[node].depth > logical) node = tree.nodes[node].parent;
  return tree.start + node;
}

inline bool inSight(const device Query& query, uint sinks, uint logical) {
  return logical < query.end && (logical >= query.first || logical < sinks);
}

// The queries of one task.
struct Viewers {
  const device Query* queries;
  Tree tree;
  uint sinks;
  uint commonFirst;
  uint commonEnd;
  const device float* slopes;   // ALiBi's, for each head; or null
  const device float* scratch;  // where turned queries lie
};

// True for the stored positions from `first` to `last`, except at the edges of the queries' sights.
inline bool allSee(thread const Viewers& viewers, uint first, uint last) {
  return first >= viewers.commonFirst && last < viewers.commonEnd;
}

// Nobody sees the position kNone.
inline bool sees(thread const Viewers& viewers, uint index, uint stored) {
  if (allSee(viewers, stored, stored)) return true;
  const device Query& query = viewers.queries[index];
  return inSight(query, viewers.sinks, logicalFor(viewers.tree, query.node, stored));
}
