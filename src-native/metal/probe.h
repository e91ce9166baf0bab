#pragma once

#include "metal/context.h"

namespace metalkv::mtl {

// Runs a reduction with known answers, and allows SIMD shuffles only if they give them: a virtual
// GPU's reported family does not tell. Throws ERR_DEVICE if the device is wrong without them too.
void probeReductions(Context& context);

}  // namespace metalkv::mtl
