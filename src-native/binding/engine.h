#pragma once

#include "metal_kv.h"

namespace metalkv {

// The functions that include/metal_kv.h offers to other addons.
const metalkv_api* engineApi();

}  // namespace metalkv
