// What tests can set and see. It is one state for the whole process, safe to use from any thread.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <sstream>
#include <string>
#include <vector>

namespace metalsim {

// simulator.ts describes each of these.
struct Settings {
  std::string name = "Metal simulator";
  uint64_t maxBufferLength = uint64_t{8} << 30;
  uint64_t recommendedMaxWorkingSetSize = uint64_t{12} << 30;
  bool hasUnifiedMemory = true;
  uint64_t maxThreadsPerPipeline = 1024;
  uint64_t simdWidth = 32;
  bool scatteredLanes = false;

  bool eager = false;
  bool trace = false;
  bool quiet = false;

  bool noDefaultDevice = false;
  bool noDevice = false;
  std::string compileError;
  std::string pipelineError;
  std::string wrongKernel;
  bool brokenSimd = false;
  uint64_t failCommandBuffer = 0;
  uint64_t failAllocation = 0;
  std::string nilFrom;
};

struct KernelCounters {
  uint64_t dispatches = 0;
  uint64_t threadgroups = 0;
};

struct Counters {
  uint64_t commandBuffers = 0;
  uint64_t commits = 0;
  uint64_t waits = 0;
  uint64_t dispatches = 0;
  uint64_t blits = 0;
  uint64_t libraries = 0;
  uint64_t pipelines = 0;
  uint64_t buffersAllocated = 0;
  std::map<std::string, KernelCounters> kernels;
};

// What one dispatch loaded from one buffer.
struct Loads {
  std::string kernel;
  std::vector<std::string> arguments;
  uint64_t threadgroups = 0;
  uint64_t bytes = 0;
  uint64_t distinctBytes = 0;
  uint64_t simdLoads = 0;
  uint64_t contiguousSimdLoads = 0;
  uint64_t runs = 0;
  std::map<uint64_t, uint64_t> bytesByWidth;
};

struct State {
  Settings settings;
  Counters counters;
  uint64_t liveBuffers = 0;
  uint64_t liveBytes = 0;
  std::vector<std::string> violations;
  std::vector<Loads> trace;
};

// Calls `use` with the state locked.
void withState(const std::function<void(State&)>& use);

Settings currentSettings();
void count(uint64_t Counters::* counter);

// Steps one of the settings that count down to a fault. True if this is the time to fail.
bool countDown(uint64_t Settings::* countdown);

// Whether the test wants this selector to return nil.
bool returnsNil(const char* selector);

// Records something that real Metal refuses or leaves undefined.
void reportViolation(const std::string& message);

// Runs every command buffer that has been committed.
void drainQueues();

// Objective-C objects and copied blocks that have not been freed.
int64_t liveObjects();

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

// The one T of the process. It is never destroyed, since other threads may use it during exit.
template <class T>
T& immortal() {
  static T* const instance = new T();
  return *instance;
}

}  // namespace metalsim
