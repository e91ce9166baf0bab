// run(name, faulty) runs a scenario, or else the kernel of that name, and gives { words, error }.
#include <napi.h>

#include <algorithm>

#include "addon/simulator.h"
#include "rig.h"

static Napi::Value run(const Napi::CallbackInfo& info) {
  const std::string name = info[0].As<Napi::String>();
  const bool faulty = info[1].ToBoolean();
  Napi::Object result = Napi::Object::New(info.Env());
  @autoreleasepool {
    try {
      Rig rig;
      if (const Scenario* scenario = findScenario(name)) {
        (*scenario)(rig, faulty);
      } else {
        rig.begin(name.c_str(), faulty);
        rig.run();
      }
      Napi::Uint32Array words = Napi::Uint32Array::New(info.Env(), Rig::kWords);
      std::copy_n(rig.words(), Rig::kWords, words.Data());
      result.Set("words", words);
    } catch (const std::runtime_error& error) {
      result.Set("error", error.what());
    }
  }
  return result;
}

static Napi::Object registerSeeded(Napi::Env env, Napi::Object exports) {
  exports.Set("simulator", metalsim::makeSimulator(env));
  exports.Set("run", Napi::Function::New(env, run));
  return exports;
}

NODE_API_MODULE(seeded, registerSeeded)
