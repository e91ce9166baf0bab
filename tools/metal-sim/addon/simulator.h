#pragma once

#include <napi.h>

namespace metalsim {

// The object that simulator.ts declares as `Simulator`.
Napi::Object makeSimulator(Napi::Env env);

}  // namespace metalsim
