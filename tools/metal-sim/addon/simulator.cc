#include "addon/simulator.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <mutex>
#include <regex>
#include <string_view>
#include <utility>
#include <variant>

#include "control/control.h"

namespace metalsim {
namespace {

using Field = std::variant<bool Settings::*, uint64_t Settings::*, std::string Settings::*>;

constexpr std::pair<std::string_view, Field> kSettings[] = {
    {"name", &Settings::name},
    {"maxBufferLength", &Settings::maxBufferLength},
    {"recommendedMaxWorkingSetSize", &Settings::recommendedMaxWorkingSetSize},
    {"allocatedByOthers", &Settings::allocatedByOthers},
    {"hasUnifiedMemory", &Settings::hasUnifiedMemory},
    {"macOS", &Settings::macOS},
    {"gpuFamily", &Settings::gpuFamily},
    {"maxThreadsPerPipeline", &Settings::maxThreadsPerPipeline},
    {"simdWidth", &Settings::simdWidth},
    {"scatteredLanes", &Settings::scatteredLanes},
    {"matrices", &Settings::matrices},
    {"watchdogMultiplyAdds", &Settings::watchdogMultiplyAdds},
    {"watchdogBytes", &Settings::watchdogBytes},
    {"watchdogError", &Settings::watchdogError},
    {"eventTimeoutMs", &Settings::eventTimeoutMs},
    {"pipelineMs", &Settings::pipelineMs},
    {"eager", &Settings::eager},
    {"trace", &Settings::trace},
    {"quiet", &Settings::quiet},
    {"noDefaultDevice", &Settings::noDefaultDevice},
    {"noDevice", &Settings::noDevice},
    {"compileError", &Settings::compileError},
    {"pipelineError", &Settings::pipelineError},
    {"failingKernel", &Settings::failingKernel},
    {"wrongKernel", &Settings::wrongKernel},
    {"brokenSimd", &Settings::brokenSimd},
    {"failCommandBuffer", &Settings::failCommandBuffer},
    {"failAllocation", &Settings::failAllocation},
    {"nilFrom", &Settings::nilFrom},
};

void read(Napi::Value value, bool& field) { field = value.As<Napi::Boolean>(); }
void read(Napi::Value value, uint64_t& field) { field = value.As<Napi::Number>().Int64Value(); }
void read(Napi::Value value, std::string& field) { field = value.As<Napi::String>(); }

void set(Settings& settings, const std::string& key, Napi::Value value) {
  const std::string profile = key == "profile" ? value.ToString().Utf8Value() : "";
  if (profile == "standard") {
    settings = {};
    return;
  }
  if (profile == "paravirtual") {
    settings.name = "Apple Paravirtual device";
    settings.recommendedMaxWorkingSetSize = 5'010'800'640;
    settings.maxBufferLength = uint64_t{3584} << 20;
    settings.gpuFamily = 5;
    settings.matrices = "absent";
    return;
  }
  for (const auto& [name, field] : kSettings) {
    if (name == key) return std::visit([&](auto member) { read(value, settings.*member); }, field);
  }
  throw Napi::TypeError::New(value.Env(), concat("The simulator has no such setting: ", key));
}

// Returns what is wrong with them, or an empty string.
std::string check(const Settings& settings) {
  const auto isOneOf = [](std::string_view value, std::initializer_list<std::string_view> all) {
    return std::ranges::find(all, value) != all.end();
  };
  if (!std::has_single_bit(settings.simdWidth) || settings.simdWidth < 8 ||
      settings.simdWidth > 64) {
    return "simdWidth is 8, 16, 32 or 64";
  }
  if (!isOneOf(settings.matrices, {"right", "absent", "wrong", "reordered"})) {
    return "matrices is 'right', 'absent', 'wrong' or 'reordered'";
  }
  if (!isOneOf(settings.watchdogError, {"interactivity", "timeout"})) {
    return "watchdogError is 'interactivity' or 'timeout'";
  }
  for (const std::string& pattern : {settings.failingKernel, settings.wrongKernel}) {
    try {
      chooses(pattern, "");
    } catch (const std::regex_error&) {
      return concat(pattern, " is not a regular expression");
    }
  }
  return {};
}

void configure(Napi::Object changes) {
  Settings settings = currentSettings();
  const Napi::Array keys = changes.GetPropertyNames();
  for (uint32_t i = 0; i < keys.Length(); i++) {
    const std::string key = keys.Get(i).ToString();
    set(settings, key, changes.Get(key));
  }
  const std::string fault = check(settings);
  if (!fault.empty()) throw Napi::RangeError::New(changes.Env(), fault);
  withState([&](State& state) { state.settings = settings; });
}

// METAL_SIM holds the default settings as JSON, which is how a test reaches a child process.
void configureFromEnvironment(Napi::Env env) {
  const char* json = std::getenv("METAL_SIM");
  if (json == nullptr || *json == '\0') return;
  const auto parse = env.Global().Get("JSON").As<Napi::Object>().Get("parse").As<Napi::Function>();
  configure(parse.Call({Napi::String::New(env, json)}).As<Napi::Object>());
}

Napi::Object numbers(Napi::Env env,
                     std::initializer_list<std::pair<const char*, uint64_t>> fields) {
  Napi::Object object = Napi::Object::New(env);
  for (const auto& [name, value] : fields) object.Set(name, static_cast<double>(value));
  return object;
}

Napi::Value toJs(Napi::Env env, const std::string& text) { return Napi::String::New(env, text); }
Napi::Value toJs(Napi::Env env, const Loads& loads);

Napi::Value toJs(Napi::Env env, const Work& work) {
  Napi::Object object = Napi::Object::New(env);
  for (const auto& [name, field] : kWorkFields) object.Set(name, static_cast<double>(work.*field));
  return object;
}

Napi::Value toJs(Napi::Env env, const BuiltPipeline& pipeline) {
  Napi::Object object = Napi::Object::New(env);
  object.Set("label", pipeline.label);
  object.Set("onJsThread", pipeline.onJsThread);
  return object;
}

// There may be millions, so they are four numbers each in one array.
Napi::Value toJs(Napi::Env env, const std::vector<Loads::Spot>& spots) {
  Napi::Float64Array array = Napi::Float64Array::New(env, 4 * spots.size());
  double* next = array.Data();
  for (const Loads::Spot& spot : spots) {
    for (const uint64_t number : {spot.offset, spot.width, spot.laneLoads, spot.simdLoads}) {
      *next++ = static_cast<double>(number);
    }
  }
  return array;
}

template <class T>
Napi::Value toJs(Napi::Env env, const std::vector<T>& items) {
  Napi::Array array = Napi::Array::New(env);
  for (uint32_t i = 0; i < items.size(); i++) array.Set(i, toJs(env, items[i]));
  return array;
}

Napi::Value toJs(Napi::Env env, const Loads& loads) {
  Napi::Object object = numbers(env, {{"threadgroups", loads.threadgroups},
                                      {"bytes", loads.bytes},
                                      {"distinctBytes", loads.distinctBytes},
                                      {"laneLoads", loads.laneLoads},
                                      {"simdLoads", loads.simdLoads},
                                      {"contiguousSimdLoads", loads.contiguousSimdLoads},
                                      {"runs", loads.runs}});
  Napi::Object widths = Napi::Object::New(env);
  for (const auto& [width, bytes] : loads.bytesByWidth) {
    widths.Set(std::to_string(width), static_cast<double>(bytes));
  }
  object.Set("kernel", loads.kernel);
  object.Set("arguments", toJs(env, loads.arguments));
  object.Set("bytesByWidth", widths);
  object.Set("spots", toJs(env, loads.spots));
  return object;
}

// Hands over a list of the state, and leaves it empty.
template <auto kList>
Napi::Value take(const Napi::CallbackInfo& info) {
  State taken;
  withState([&](State& state) { std::swap(taken.*kList, state.*kList); });
  return toJs(info.Env(), taken.*kList);
}

Napi::Value counters(const Napi::CallbackInfo& info) {
  Counters counters;
  withState([&](State& state) { counters = state.counters; });
  Napi::Object object = numbers(info.Env(), {{"commandBuffers", counters.commandBuffers},
                                             {"commits", counters.commits},
                                             {"waits", counters.waits},
                                             {"roundTrips", counters.roundTrips},
                                             {"dispatches", counters.dispatches},
                                             {"blits", counters.blits},
                                             {"libraries", counters.libraries},
                                             {"pipelines", counters.built.size()},
                                             {"residencyCommits", counters.residencyCommits},
                                             {"buffersAllocated", counters.buffersAllocated}});
  Napi::Object kernels = Napi::Object::New(info.Env());
  for (const auto& [name, kernel] : counters.kernels) {
    Napi::Object entry = numbers(info.Env(), {{"dispatches", kernel.dispatches},
                                              {"threadgroups", kernel.threadgroups},
                                              {"simdgroups", kernel.simdgroups},
                                              {"threadgroupMemory", kernel.threadgroupMemory}});
    entry.Set("work", toJs(info.Env(), kernel.work));
    entry.Set("peakThreadgroup", toJs(info.Env(), kernel.peakThreadgroup));
    kernels.Set(name, entry);
  }
  object.Set("kernels", kernels);
  object.Set("work", toJs(info.Env(), counters.work));
  object.Set("peakCommandBuffer", toJs(info.Env(), counters.peakCommandBuffer));
  object.Set("built", toJs(info.Env(), counters.built));
  return object;
}

Napi::Value live(const Napi::CallbackInfo& info) {
  uint64_t buffers = 0;
  uint64_t bytes = 0;
  uint64_t residentBytes = 0;
  withState([&](State& state) {
    buffers = state.liveBuffers;
    bytes = state.liveBytes;
    residentBytes = state.residentBytes;
  });
  return numbers(info.Env(), {{"buffers", buffers},
                              {"bytes", bytes},
                              {"residentBytes", residentBytes},
                              {"objects", liveObjects()}});
}

void resetCounters(const Napi::CallbackInfo& /*info*/) {
  withState([](State& state) { state.counters = {}; });
}

void reset(const Napi::CallbackInfo& info) {
  withState([](State& state) {
    state.settings = {};
    state.counters = {};
    state.trace.clear();
  });
  configureFromEnvironment(info.Env());
}

}  // namespace

Napi::Object makeSimulator(Napi::Env env) {
  // A worker that loads the addon must not undo what a test has set.
  static std::once_flag once;
  std::call_once(once, configureFromEnvironment, env);
  isJsThread() = true;

  Napi::Object simulator = Napi::Object::New(env);
  const auto add = [&](const char* name, auto function) {
    simulator.Set(name, Napi::Function::New(env, function, name));
  };
  add("configure", [](const Napi::CallbackInfo& info) { configure(info[0].ToObject()); });
  add("reset", reset);
  add("counters", counters);
  add("resetCounters", resetCounters);
  add("live", live);
  add("violations", take<&State::violations>);
  add("trace", take<&State::trace>);
  add("drain", [](const Napi::CallbackInfo&) { drainQueues(); });
  return simulator;
}

}  // namespace metalsim
