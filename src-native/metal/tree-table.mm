#include "metal/tree-table.h"

#include <string>

#include "core/error.h"

namespace metalkv::mtl {

TreeTable::TreeTable(const std::vector<QueryRun>& runs, const Workspace& workspace)
    : maxNodes_(workspace.maxEntries<gpu::TreeNode>()) {
  for (const QueryRun& run : runs) {
    if (run.tree.size() <= maxNodes_) continue;
    throw Error("ERR_OUT_OF_MEMORY", "A tree has " + std::to_string(run.tree.size()) +
                                         " tokens, but the memory limit leaves room for " +
                                         std::to_string(maxNodes_));
  }
}

gpu::TreePlace TreeTable::add(const QueryRun& run) {
  if (run.tree.empty()) return {gpu::kNone, 0};
  if (&run != last_) {
    for (const TreeNode& node : run.tree) {
      nodes_.push_back({node.parent, node.depth, node.enter, node.exit});
    }
    last_ = &run;
  }
  return {run.position, static_cast<uint32_t>(nodes_.size() - run.tree.size())};
}

void TreeTable::clear() {
  nodes_.clear();
  last_ = nullptr;
}

Bytes TreeTable::bytes() const {
  // The argument must be bound, even if no run has a tree.
  static constexpr gpu::TreeNode kPlaceholder{};
  return nodes_.empty() ? asBytes(kPlaceholder) : asBytes(nodes_);
}

}  // namespace metalkv::mtl
