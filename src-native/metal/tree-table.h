// The trees of drafts that one dispatch can reach.
#pragma once

#include <cstddef>
#include <vector>

#include "core/ops.h"
#include "metal/context.h"

namespace metalkv::mtl {

class TreeTable {
 public:
  // Throws ERR_OUT_OF_MEMORY if the tree of one of the runs would not fit a table by itself.
  TreeTable(const std::vector<QueryRun>& runs, const Workspace& workspace);

  bool hasRoomFor(const QueryRun& run) const {
    return &run == last_ || hasRoomFor(run.tree.size());
  }

  bool hasRoomFor(size_t nodes) const { return nodes_.size() + nodes <= maxNodes_; }

  // Adds the run's tree, unless it was the last to be added.
  gpu::TreePlace add(const QueryRun& run);

  void clear();
  Bytes bytes() const;

 private:
  size_t maxNodes_;
  std::vector<gpu::TreeNode> nodes_;
  const QueryRun* last_ = nullptr;
};

}  // namespace metalkv::mtl
