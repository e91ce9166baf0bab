#pragma once

#include <napi.h>

#include <memory>

#include "core/backend.h"

namespace metalkv {

// A promise for the end of a flushed ticket's work. The waiting is done on a libuv thread.
napi_value waitAsync(Napi::Env env, std::shared_ptr<Backend> backend, Ticket ticket);

}  // namespace metalkv
