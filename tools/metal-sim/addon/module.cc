// Takes the place of src-native/module.cc: the same addon, with the simulator's controls added.
#include "addon/simulator.h"
#include "binding/addon.h"
#include "binding/handles.h"

static Napi::Object registerWithSimulator(Napi::Env env, Napi::Object exports) {
  // A worker may be terminated while it loads the addon.
  metalkv::guarded(env, [&] { exports.Set("simulator", metalsim::makeSimulator(env)); });
  return metalkv::registerAddon(env, exports);
}

NODE_API_MODULE(metal_kv, registerWithSimulator)
