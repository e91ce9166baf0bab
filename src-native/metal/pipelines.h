// Compiles the embedded shaders, and makes each pipeline when it is first needed.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string_view>
#include <utility>

#include "metal/objc.h"
#include "params.h"

namespace metalkv::mtl {

// Indexed by gpu::ConstantIndex. A kernel ignores those that it does not use.
using Constants = std::array<uint32_t, gpu::kConstantCount>;

struct Pipeline {
  id<MTLComputePipelineState> state;
  uint32_t maxThreads = 0;  // a power of two, and at least gpu::kShuffleWidth
  uint32_t simdWidth = 0;
};

class Pipelines {
 public:
  // Throws ERR_DEVICE with the compiler's message.
  explicit Pipelines(id<MTLDevice> device);

  // `kernel` is a string literal. The result lives as long as this does.
  const Pipeline& get(const char* kernel, const Constants& constants = {});

  // For a kernel that reduces across threads: it shuffles where it safely can.
  const Pipeline& getReducing(const char* kernel, Constants constants);

  void allowShuffles() { shuffles_ = true; }

 private:
  Pipeline make(const char* kernel, const Constants& constants) const;

  id<MTLDevice> device_;
  id<MTLLibrary> library_;
  std::map<std::pair<std::string_view, Constants>, Pipeline> made_;
  bool shuffles_ = false;
};

}  // namespace metalkv::mtl
