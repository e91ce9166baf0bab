// What tests can set and see. It is one state for the whole process, safe to use from any thread.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <sstream>
#include <string>
#include <vector>

#include "control/work.h"

namespace metalsim {

// simulator.ts describes each of these.
struct Settings {
  std::string name = "Metal simulator";
  uint64_t maxBufferLength = uint64_t{8} << 30;
  uint64_t recommendedMaxWorkingSetSize = uint64_t{12} << 30;
  uint64_t allocatedByOthers = 0;
  bool hasUnifiedMemory = true;
  uint64_t macOS = 15;
  uint64_t gpuFamily = 7;
  uint64_t maxThreadsPerPipeline = 1024;
  uint64_t simdWidth = 32;
  bool scatteredLanes = false;
  std::string matrices = "right";

  uint64_t watchdogMultiplyAdds = uint64_t{1} << 36;
  uint64_t watchdogBytes = uint64_t{1} << 36;
  std::string watchdogError = "interactivity";
  uint64_t eventTimeoutMs = 5000;
  uint64_t pipelineMs = 0;

  bool eager = false;
  bool trace = false;
  bool quiet = false;

  bool noDefaultDevice = false;
  bool noDevice = false;
  std::string compileError;
  std::string pipelineError;
  std::string failingKernel = "*";
  std::string wrongKernel;
  bool brokenSimd = false;
  uint64_t failCommandBuffer = 0;
  uint64_t failAllocation = 0;
  std::string nilFrom;

  // Whether the watchdog ends a command buffer that has done this much.
  bool isTooLong(const Work& work) const {
    return work.multiplyAdds + work.matrixMultiplyAdds > watchdogMultiplyAdds ||
           work.deviceBytesRead + work.deviceBytesWritten > watchdogBytes;
  }
};

struct KernelCounters {
  uint64_t dispatches = 0;
  uint64_t threadgroups = 0;
  uint64_t simdgroups = 0;
  uint64_t threadgroupMemory = 0;
  Work work;
  Work peakThreadgroup;
};

struct BuiltPipeline {
  std::string label;
  bool onJsThread = false;
};

struct Counters {
  uint64_t commandBuffers = 0;
  uint64_t commits = 0;
  uint64_t waits = 0;
  uint64_t roundTrips = 0;
  uint64_t dispatches = 0;
  uint64_t blits = 0;
  uint64_t libraries = 0;
  uint64_t buffersAllocated = 0;
  uint64_t residencyCommits = 0;
  Work work;
  Work peakCommandBuffer;
  std::vector<BuiltPipeline> built;
  std::map<std::string, KernelCounters> kernels;
};

// What one dispatch loaded from one buffer.
struct Loads {
  // The loads of one width at one offset.
  struct Spot {
    uint64_t offset = 0;
    uint64_t width = 0;
    uint64_t laneLoads = 0;
    uint64_t simdLoads = 0;

    auto operator<=>(const Spot&) const = default;
  };

  std::string kernel;
  std::vector<std::string> arguments;
  uint64_t threadgroups = 0;
  uint64_t bytes = 0;
  uint64_t distinctBytes = 0;
  uint64_t laneLoads = 0;
  uint64_t simdLoads = 0;
  uint64_t contiguousSimdLoads = 0;
  uint64_t runs = 0;
  std::map<uint64_t, uint64_t> bytesByWidth;
  std::vector<Spot> spots;
};

struct State {
  Settings settings;
  Counters counters;
  uint64_t liveBuffers = 0;
  uint64_t liveBytes = 0;
  uint64_t allocatedBytes = 0;  // in whole pages
  uint64_t residentBytes = 0;
  bool hasCommittedSinceWait = false;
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

// Whether a setting that chooses kernels, such as `wrongKernel`, chooses the pipeline of this
// label.
bool chooses(const std::string& pattern, const std::string& label);

// Whether the calling thread runs JavaScript. Each that loads an addon says so.
bool& isJsThread();

// Records something that real Metal refuses or leaves undefined.
void reportViolation(const std::string& message);

// Runs all committed work, but for what waits for an event that nothing committed signals.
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
