// Finds the runs that begin with the same pages, so that their queries can read those together.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "core/ops.h"

namespace metalkv {

// Runs whose queries all see the same tokens at the positions below `sharedEnd`. Some of them may
// have more in common, so families nest, down to branches of one run.
struct Family {
  std::vector<uint32_t> runs;  // those of its branches, in their order
  uint32_t queries = 0;
  uint32_t sharedEnd = 0;
  std::vector<Family> branches{};  // none for one run, and else at least two
};

// Puts each run that has queries in one family. `maxQueries` gives the most in a family of several
// runs, and is called only if some could share.
std::vector<Family> findFamilies(const AttendOp& op, const std::function<uint32_t()>& maxQueries);

}  // namespace metalkv
