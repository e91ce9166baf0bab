// Takes the place of src-native/metal on systems that have no Metal.

#include "core/backend.h"
#include "core/error.h"

namespace metalkv {

std::unique_ptr<Backend> openMetalBackend(const BackendOptions& /*options*/) {
  throw Error("ERR_UNSUPPORTED", "Metal needs macOS; use the backend 'cpu' or 'auto' here");
}

}  // namespace metalkv
