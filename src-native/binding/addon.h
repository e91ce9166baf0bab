#pragma once

#include <napi.h>

namespace metalkv {

// Adds the functions that lib/device/addon.ts declares to `exports`, and returns it.
Napi::Object registerAddon(Napi::Env env, Napi::Object exports);

}  // namespace metalkv
