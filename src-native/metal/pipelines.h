// Compiles the embedded shaders, and makes each pipeline when it is first needed.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "metal/objc.h"
#include "params.h"

namespace metalkv::mtl {

// Indexed by gpu::ConstantIndex. A kernel ignores those that it does not use.
using Constants = std::array<uint32_t, gpu::kConstantCount>;

struct Pipeline {
  id<MTLComputePipelineState> state;
  uint32_t threadLimit = 0;  // at least gpu::kShuffleWidth; with many registers, often 384 or 448
  uint32_t maxThreads = 0;   // that, rounded down to a power of two
  uint32_t simdWidth = 0;
};

// Any thread may ask for a pipeline.
class Pipelines {
 public:
  // Throws ERR_DEVICE with the compiler's message.
  explicit Pipelines(id<MTLDevice> device);

  // `kernel` is a string literal. The result lives as long as this does.
  const Pipeline& get(const char* kernel, const Constants& constants = {});

  // For a kernel that reduces across threads: it shuffles where it safely can.
  const Pipeline& getReducing(const char* kernel, Constants constants);

  // For a fast kernel, which needs SIMD groups of 32 and so many threads. Null, with a warning, if
  // it cannot be built, or if `check` throws. That runs only once for a pipeline.
  const Pipeline* getChecked(const char* kernel, const Constants& constants, uint32_t threads,
                             const std::function<void(const Pipeline&)>& check);

  // One for each fast kernel that was found unfit since the last call.
  std::vector<std::string> takeWarnings();

  id<MTLDevice> device() const { return device_; }

  // Before other threads use this.
  void allowShuffles() { shuffles_ = true; }

 private:
  using Key = std::pair<std::string_view, Constants>;

  void warn(const char* kernel, const std::string& reason);
  Pipeline make(const char* kernel, const Constants& constants) const;

  id<MTLDevice> device_;
  id<MTLLibrary> library_;
  bool shuffles_ = false;

  // It guards what follows, and is not held while a pipeline is built or checked. Two threads may
  // thus do the same work, and the first to finish wins.
  std::mutex mutex_;
  std::map<Key, Pipeline> made_;
  std::map<Key, bool> isFit_;
  std::set<std::string_view> warnedOf_;
  std::vector<std::string> warnings_;
};

}  // namespace metalkv::mtl
