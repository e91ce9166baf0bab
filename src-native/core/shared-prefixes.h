// Finds the runs that begin with the same pages, so that their queries can read those together.
#pragma once

#include <cstdint>
#include <vector>

#include "core/ops.h"

namespace metalkv::mtl {

// Runs whose queries all see the same tokens at the positions below `sharedEnd`.
struct Family {
  std::vector<uint32_t> runs;
  uint32_t sharedEnd = 0;  // 0 if they share too little for it to pay
};

// Puts each run that has queries in one family. The first has all those that share nothing.
std::vector<Family> findFamilies(const AttendOp& op);

}  // namespace metalkv::mtl
