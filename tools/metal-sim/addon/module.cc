// Takes the place of src-native/module.cc: the same addon, with the simulator's controls added.
#include "addon/simulator.h"
#include "binding/addon.h"

static Napi::Object registerWithSimulator(Napi::Env env, Napi::Object exports) {
  exports.Set("simulator", metalsim::makeSimulator(env));
  return metalkv::registerAddon(env, exports);
}

NODE_API_MODULE(metal_kv, registerWithSimulator)
