#include "metal/pipelines.h"

#include <bit>
#include <string>

#include "core/error.h"
#include "shader-source.h"

namespace metalkv::mtl {
namespace {

NSString* toNSString(const char* utf8) {
  NSString* text = [NSString stringWithUTF8String:utf8];
  if (text == nil) throw Error("ERR_DEVICE", "The embedded shaders are not valid UTF-8");
  return text;
}

}  // namespace

Pipelines::Pipelines(id<MTLDevice> device) : device_(device) {
  MTLCompileOptions* options = [[MTLCompileOptions alloc] init];
  options.languageVersion = MTLLanguageVersion2_4;
  // Its successor, mathMode, needs macOS 15. There, this selects safe math and precise functions.
  options.fastMathEnabled = NO;

  NSError* error = nil;
  library_ = [device newLibraryWithSource:toNSString(kShaderSource) options:options error:&error];
  if (library_ == nil) {
    throw Error("ERR_DEVICE", "Metal could not compile the shaders: " + describe(error));
  }
}

const Pipeline& Pipelines::get(const char* kernel, const Constants& constants) {
  const Key key{kernel, constants};
  std::unique_lock lock(mutex_);
  if (const auto found = made_.find(key); found != made_.end()) return found->second;
  lock.unlock();
  Pipeline made = make(kernel, constants);
  lock.lock();
  return made_.emplace(key, std::move(made)).first->second;
}

const Pipeline* Pipelines::getChecked(const char* kernel, const Constants& constants,
                                      uint32_t threads,
                                      const std::function<void(const Pipeline&)>& check) {
  const Key key{kernel, constants};
  std::unique_lock lock(mutex_);
  const auto verdict = isFit_.find(key);
  const bool isKnown = verdict != isFit_.end();
  if (isKnown && !verdict->second) return nullptr;
  lock.unlock();

  const Pipeline* pipeline = nullptr;
  try {
    pipeline = &get(kernel, constants);
    if (pipeline->simdWidth != gpu::kShuffleWidth || pipeline->threadLimit < threads) {
      // Smaller heads may need fewer threads of the same pipeline, so this is no verdict on it.
      warn(kernel, "it runs at most " + std::to_string(pipeline->threadLimit) +
                       " threads, in SIMD groups of " + std::to_string(pipeline->simdWidth));
      return nullptr;
    }
    if (!isKnown) check(*pipeline);
  } catch (const Error& error) {
    warn(kernel, error.what());
    pipeline = nullptr;
  }
  lock.lock();
  isFit_.emplace(key, pipeline != nullptr);
  return pipeline;
}

void Pipelines::warn(const char* kernel, const std::string& reason) {
  const std::lock_guard lock(mutex_);
  if (!warnedOf_.insert(kernel).second) return;
  warnings_.push_back(toString(device_.name) + " cannot use " + kernel +
                      ", so a slower kernel takes its place: " + reason);
}

std::vector<std::string> Pipelines::takeWarnings() {
  const std::lock_guard lock(mutex_);
  return std::exchange(warnings_, {});
}

const Pipeline& Pipelines::getReducing(const char* kernel, Constants constants) {
  if (shuffles_) {
    constants[gpu::kShuffleIndex] = 1;
    const Pipeline& shuffling = get(kernel, constants);
    if (shuffling.simdWidth % gpu::kShuffleWidth == 0) return shuffling;
  }
  constants[gpu::kShuffleIndex] = 0;
  return get(kernel, constants);
}

Pipeline Pipelines::make(const char* kernel, const Constants& constants) const {
  const auto refusal = [kernel](const std::string& reason) {
    return Error("ERR_DEVICE", "Metal could not build " + std::string(kernel) + ": " + reason);
  };

  MTLFunctionConstantValues* values = [[MTLFunctionConstantValues alloc] init];
  for (size_t index = 0; index < constants.size(); ++index) {
    [values setConstantValue:&constants[index] type:MTLDataTypeUInt atIndex:index];
  }

  NSError* error = nil;
  NSString* name = toNSString(kernel);
  id<MTLFunction> function = [library_ newFunctionWithName:name constantValues:values error:&error];
  if (function == nil) throw refusal(describe(error));

  id<MTLComputePipelineState> state = [device_ newComputePipelineStateWithFunction:function
                                                                             error:&error];
  if (state == nil) throw refusal(describe(error));

  const auto limit = static_cast<uint32_t>(state.maxTotalThreadsPerThreadgroup);
  if (limit < gpu::kShuffleWidth) {
    throw refusal("it may run only " + std::to_string(limit) + " threads in a threadgroup");
  }
  return {state, limit, std::bit_floor(limit), static_cast<uint32_t>(state.threadExecutionWidth)};
}

}  // namespace metalkv::mtl
