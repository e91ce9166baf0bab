// Libraries, functions and pipelines. Shaders were compiled with the addon, and are found by
// source.
#include <algorithm>
#include <chrono>
#include <cstring>
#include <mutex>
#include <string_view>
#include <thread>

#include "metal/objects.h"

using namespace metalsim;

namespace {

struct Registry {
  std::mutex mutex;
  std::map<std::string_view, const Shader*> bySource;
};

std::string_view textOf(NSString* string) {
  const char* text = string.UTF8String;
  return text != nullptr ? text : "";
}

const Shader* findShader(std::string_view source) {
  auto& registry = immortal<Registry>();
  const std::lock_guard lock(registry.mutex);
  const auto found = registry.bySource.find(source);
  return found == registry.bySource.end() ? nullptr : found->second;
}

struct ConstantValue {
  std::string_view type;  // as clang spells it
  uint32_t bits = 0;
};

std::pair<std::string_view, size_t> describe(MTLDataType type) {
  switch (type) {
    case MTLDataTypeFloat:
      return {"float", 4};
    case MTLDataTypeInt:
      return {"int", 4};
    case MTLDataTypeUInt:
      return {"unsigned int", 4};
    case MTLDataTypeShort:
      return {"short", 2};
    case MTLDataTypeUShort:
      return {"unsigned short", 2};
    case MTLDataTypeBool:
      return {"bool", 1};
  }
  return {"unknown", 0};
}

std::nullptr_t fail(NSError** error, MTLLibraryError code, const std::string& message) {
  if (error != nullptr) *error = makeError(static_cast<NSInteger>(code), message);
  return nil;
}

// For a failure that is the caller's fault, not an injected one.
std::nullptr_t refuse(NSError** error, const std::string& violation) {
  reportViolation(violation);
  return fail(error, MTLLibraryErrorCompileFailure, violation);
}

}  // namespace

bool metalsim::registerShader(const Shader* shader) {
  auto& registry = immortal<Registry>();
  const std::lock_guard lock(registry.mutex);
  return registry.bySource.emplace(shader->source, shader).second;
}

@implementation MTLCompileOptions

- (instancetype)init {
  self = [super init];
  _fastMathEnabled = YES;
  return self;
}

@end

@implementation MTLFunctionConstantValues {
 @public
  std::map<NSUInteger, ConstantValue> _values;
}

- (void)setConstantValue:(const void*)value type:(MTLDataType)type atIndex:(NSUInteger)index {
  const auto [name, bytes] = describe(type);
  _values[index] = {name};
  std::memcpy(&_values[index].bits, value, bytes);
}

@end

@interface SimFunction : SimObject <MTLFunction> {
 @public
  Specialization _specialization;
  bool _specialized;
}
@end

@implementation SimFunction

@end

@implementation SimLibrary {
  const Shader* _shader;
}

- (instancetype)initWithSource:(NSString*)source
                       options:(MTLCompileOptions*)options
                         error:(NSError**)error {
  self = [super init];
  if (source == nil) return refuse(error, "the shader source is nil");
  if (options == nil || options.fastMathEnabled) {
    return refuse(error, "fast math is on, so Metal may assume that there is no NaN or infinity");
  }
  if (static_cast<NSUInteger>(options.languageVersion) == 0) {
    return refuse(error, "the language version is not set, so it depends on how Node was linked");
  }
  const std::string injected = currentSettings().compileError;
  if (!injected.empty()) return fail(error, MTLLibraryErrorCompileFailure, injected);
  _shader = findShader(textOf(source));
  if (_shader == nullptr) return refuse(error, "no addon was built with this shader source");
  count(&Counters::libraries);
  return self;
}

- (id<MTLFunction>)newFunctionWithName:(NSString*)name {
  if (name == nil) return refuse(nullptr, "the function name is nil");
  for (const Kernel& kernel : _shader->kernels) {
    if (kernel.name != textOf(name)) continue;
    SimFunction* function = [SimFunction new];
    function->_specialization.kernel = &kernel;
    function->_specialized = kernel.constants.count == 0;
    return function;
  }
  return nil;
}

- (id<MTLFunction>)newFunctionWithName:(NSString*)name
                        constantValues:(MTLFunctionConstantValues*)values
                                 error:(NSError**)error {
  if (name == nil || values == nil)
    return refuse(error, "the function name or its constants are nil");
  auto* function = static_cast<SimFunction*>([self newFunctionWithName:name]);
  if (function == nil) {
    return fail(error, MTLLibraryErrorFunctionNotFound,
                concat("there is no function ", textOf(name)));
  }
  for (const FunctionConstant& constant : function->_specialization.kernel->constants) {
    const auto found = values->_values.find(constant.index);
    const std::string subject = concat(textOf(name), ": function constant ", constant.name);
    if (found == values->_values.end()) {
      if (constant.optional) continue;
      return refuse(error, concat(subject, " has no value"));
    }
    if (found->second.type != constant.type) {
      return refuse(error, concat(subject, " is ", constant.type, ", not ", found->second.type));
    }
    function->_specialization.constants[constant.index] = found->second.bits;
  }
  function->_specialized = true;
  return function;
}

@end

@implementation SimPipeline {
  NSUInteger _maxThreads;
  NSUInteger _simdWidth;
}

- (instancetype)initWithFunction:(id<MTLFunction>)function error:(NSError**)error {
  self = [super init];
  if (function == nil) return refuse(error, "a pipeline's function is nil");
  auto* source = static_cast<SimFunction*>(function);
  const Kernel& kernel = *source->_specialization.kernel;
  if (!source->_specialized) {
    return refuse(error,
                  concat(kernel.name, " uses function constants, and was made without them"));
  }
  if (kernel.threadgroupBytes > kMaxThreadgroupBytes) {
    return refuse(error, concat(kernel.name, " declares ", kernel.threadgroupBytes,
                                " bytes of threadgroup memory, over the limit of 32 KB"));
  }
  const Settings settings = currentSettings();
  const std::string label = source->_specialization.label();
  std::this_thread::sleep_for(std::chrono::milliseconds(settings.pipelineMs));
  if (kernel.usesMatrices && (settings.matrices == "absent" || settings.simdWidth != 32)) {
    return fail(error, MTLLibraryErrorCompileFailure, "this GPU has no SIMD-group matrices");
  }
  if (!settings.pipelineError.empty() && chooses(settings.failingKernel, label)) {
    return fail(error, MTLLibraryErrorCompileFailure, settings.pipelineError);
  }
  _specialization = source->_specialization;
  _maxThreads =
      std::min<NSUInteger>({kernel.maxThreads, settings.maxThreadsPerPipeline, kMaxThreads});
  _simdWidth = settings.simdWidth;
  withState([&](State& state) { state.counters.built.push_back({label, isJsThread()}); });
  return self;
}

- (NSUInteger)maxTotalThreadsPerThreadgroup {
  return _maxThreads;
}

- (NSUInteger)threadExecutionWidth {
  return _simdWidth;
}

@end
