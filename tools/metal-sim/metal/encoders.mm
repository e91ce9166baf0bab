// Encoders check what they are given at once, as Metal's validation layer does.
#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <span>

#include "metal/objects.h"

using namespace metalsim;

namespace {

constexpr size_t kMaxInlineBytes = 4096;
constexpr size_t kConstantAlignment = 32;
constexpr size_t kThreadgroupAlignment = 16;
constexpr size_t kBlitAlignment = 4;

// What setBuffer or setBytes has put at an index.
struct Slot {
  SimBuffer* buffer = nil;
  std::shared_ptr<std::vector<std::byte>> inlineBytes;
  size_t offset = 0;
  std::byte* data = nullptr;
  size_t bytes = 0;
};

// These return the violation, or an empty string.

std::string checkRange(const char* role, id<MTLBuffer> buffer, size_t offset, size_t bytes) {
  if (buffer == nil) return concat("the ", role, " is nil");
  if (offset < buffer.length && bytes <= buffer.length - offset) return {};
  return concat(bytes, " bytes at offset ", offset, " are beyond the ", role, " of ", buffer.length,
                " bytes");
}

std::string checkBlitRange(const char* role, id<MTLBuffer> buffer, size_t offset, size_t bytes) {
  if (bytes == 0) return "a blit of 0 bytes";
  if (offset % kBlitAlignment == 0 && bytes % kBlitAlignment == 0) {
    return checkRange(role, buffer, offset, bytes);
  }
  return concat("a blit of ", bytes, " bytes at offset ", offset, ": both must be multiples of 4");
}

std::string checkSlot(const Argument& argument, const Slot& slot) {
  const Element& element = argument.element;
  if (slot.data == nullptr) return concat("has no buffer at index ", argument.index);
  if (slot.bytes < element.bytes)
    return concat("needs ", element.bytes, " bytes, and has ", slot.bytes);
  if (slot.buffer == nil && element.writable) return "is writable, and was bound with setBytes";
  const size_t alignment =
      argument.space == Space::Constant ? kConstantAlignment : element.alignment;
  if (slot.offset % alignment == 0) return {};
  return concat("is at offset ", slot.offset, ", which is not a multiple of ", alignment);
}

// A binding has no length, so any two of one buffer overlap. Only readers may share one.
std::string checkAliases(const std::vector<Binding>& bindings) {
  for (const Binding& writer : bindings) {
    if (writer.data == nullptr || !writer.argument->element.writable) continue;
    for (const Binding& other : bindings) {
      if (&other == &writer || other.end() != writer.end()) continue;
      return concat(writer.argument->name, " is writable, and shares its buffer with ",
                    other.argument->name);
    }
  }
  return {};
}

std::string checkGrid(MTLSize groups, MTLSize threads, NSUInteger maxThreads) {
  const std::array<std::pair<NSUInteger, NSUInteger>, 3> axes = {{{groups.width, threads.width},
                                                                  {groups.height, threads.height},
                                                                  {groups.depth, threads.depth}}};
  NSUInteger total = 1;
  for (const auto& [groupCount, threadCount] : axes) {
    if (groupCount == 0 || threadCount == 0) return "the grid or the threadgroup is empty";
    if (groupCount > UINT32_MAX / threadCount) return "a thread's position does not fit 32 bits";
    total *= std::min<NSUInteger>(threadCount, kMaxThreads + 1);
  }
  if (total <= maxThreads) return {};
  return concat("a threadgroup of ", threads.width, " x ", threads.height, " x ", threads.depth,
                " threads is over the pipeline's limit of ", maxThreads);
}

std::array<unsigned, 3> toArray(MTLSize size) {
  return {unsigned(size.width), unsigned(size.height), unsigned(size.depth)};
}

std::byte* memoryOf(id<MTLBuffer> buffer) { return [static_cast<SimBuffer*>(buffer) memory]; }

using Range = std::span<const std::byte>;

bool overlapsAny(Range range, const std::vector<Range>& others) {
  return std::ranges::any_of(others, [&](Range other) {
    return range.data() < other.data() + other.size() && other.data() < range.data() + range.size();
  });
}

std::string runDispatch(Dispatch& dispatch, const std::vector<Slot>& slots, const Run& run) {
  for (size_t i = 0; i < slots.size(); i++) {
    if (slots[i].buffer != nil) dispatch.bindings[i].footprint = [slots[i].buffer history].watch();
  }
  std::string violation = execute(dispatch, run.settings, run.spent);
  for (size_t i = 0; i < slots.size(); i++) {
    if (slots[i].buffer == nil) continue;
    const std::string race = [slots[i].buffer history].settle(run.timeline, run.past);
    if (violation.empty() && !race.empty()) {
      violation = concat(dispatch.bindings[i].argument->name, " ", race);
    }
  }
  return violation;
}

// Counts one side of a blit, and returns the violation if it races.
std::string touch(id<MTLBuffer> buffer, size_t offset, size_t bytes, bool isStore, const Run& run) {
  (isStore ? run.spent.deviceBytesWritten : run.spent.deviceBytesRead) += bytes;
  History& history = [static_cast<SimBuffer*>(buffer) history];
  if (Footprint* noted = history.watch()) noted->add(memoryOf(buffer) + offset, bytes, isStore);
  const std::string race = history.settle(run.timeline, run.past);
  return race.empty() ? race : concat("a blit's ", isStore ? "destination " : "source ", race);
}

}  // namespace

@interface SimEncoder () {
 @protected
  SimCommandBuffer* _commandBuffer;
  bool _ended;
}
// True if the encoder is open and there is no violation. Otherwise the command buffer fails.
- (bool)accept:(const std::string&)violation;
@end

@implementation SimEncoder

- (instancetype)initWithCommandBuffer:(SimCommandBuffer*)commandBuffer {
  self = [super init];
  _commandBuffer = commandBuffer;
  return self;
}

- (void)dealloc {
  if (!_ended) [_commandBuffer refuse:"an encoder was released without endEncoding"];
}

- (bool)accept:(const std::string&)violation {
  if (!_ended && violation.empty()) return true;
  [_commandBuffer refuse:_ended ? "an encoder was used after endEncoding" : violation];
  return false;
}

- (void)endEncoding {
  if (![self accept:""]) return;
  _ended = true;
  [_commandBuffer encoderEnded];
}

@end

@implementation SimComputeEncoder {
  SimPipeline* _pipeline;
  std::array<Slot, kSlots> _slots;
  std::array<size_t, kSlots> _threadgroupBytes;
}

- (bool)acceptIndex:(NSUInteger)index {
  return [self accept:index < kSlots ? "" : concat("index ", index, " is beyond the 31 slots")];
}

- (void)setComputePipelineState:(id<MTLComputePipelineState>)state {
  if ([self accept:state == nil ? "the pipeline is nil" : ""])
    _pipeline = static_cast<SimPipeline*>(state);
}

- (void)setBuffer:(id<MTLBuffer>)buffer offset:(NSUInteger)offset atIndex:(NSUInteger)index {
  if ([self acceptIndex:index]) [self place:buffer offset:offset atIndex:index];
}

- (void)setBufferOffset:(NSUInteger)offset atIndex:(NSUInteger)index {
  if (![self acceptIndex:index]) return;
  SimBuffer* buffer = _slots[index].buffer;
  if ([self accept:buffer == nil ? concat("an offset for no buffer at index ", index) : ""]) {
    [self place:buffer offset:offset atIndex:index];
  }
}

- (void)place:(id<MTLBuffer>)buffer offset:(NSUInteger)offset atIndex:(NSUInteger)index {
  _slots[index] = {};
  if (buffer == nil || ![self accept:checkRange("buffer", buffer, offset, 0)]) return;
  _slots[index] = {static_cast<SimBuffer*>(buffer), nullptr, offset, memoryOf(buffer) + offset,
                   buffer.length - offset};
}

- (void)setBytes:(const void*)bytes length:(NSUInteger)length atIndex:(NSUInteger)index {
  const bool fits = length > 0 && length <= kMaxInlineBytes;
  if (![self acceptIndex:index] ||
      ![self accept:fits ? "" : concat("setBytes takes 1 to 4096 bytes, not ", length)]) {
    return;
  }
  const auto* start = static_cast<const std::byte*>(bytes);
  const auto copy = std::make_shared<std::vector<std::byte>>(start, start + length);
  _slots[index] = {nil, copy, 0, copy->data(), length};
}

- (void)setThreadgroupMemoryLength:(NSUInteger)length atIndex:(NSUInteger)index {
  const bool isValid = length % kThreadgroupAlignment == 0 && length <= kMaxThreadgroupBytes;
  if ([self acceptIndex:index] &&
      [self accept:isValid ? ""
                           : concat("threadgroup memory of ", length,
                                    " bytes is not a multiple of 16 up to 32 KB")]) {
    _threadgroupBytes[index] = length;
  }
}

// Adds the kernel's arguments to `dispatch` and for each what holds its memory to `held`.
- (std::string)bind:(Dispatch&)dispatch holding:(std::vector<Slot>&)held {
  for (const Argument& argument : dispatch.kernel->arguments) {
    if (argument.condition >= 0) {
      const auto found = dispatch.constants.find(argument.condition);
      if (found == dispatch.constants.end() || found->second == 0) continue;
    }
    if (argument.space == Space::Threadgroup) {
      const size_t bytes = _threadgroupBytes[argument.index];
      if (bytes < argument.element.bytes) {
        return concat(argument.name, " has no threadgroup memory at index ", argument.index);
      }
      dispatch.bindings.push_back({&argument, nullptr, bytes});
      held.emplace_back();
      continue;
    }
    const Slot& slot = _slots[argument.index];
    const std::string violation = checkSlot(argument, slot);
    if (!violation.empty()) return concat(argument.name, " ", violation);
    dispatch.bindings.push_back({&argument, slot.data, slot.bytes, slot.offset});
    held.push_back(slot);
  }
  const size_t total = [self threadgroupBytesOf:*dispatch.kernel];
  return total <= kMaxThreadgroupBytes
             ? ""
             : concat(total, " bytes of threadgroup memory are over 32 KB");
}

// Lengths that were set for an earlier kernel still count.
- (size_t)threadgroupBytesOf:(const Kernel&)kernel {
  size_t total = kernel.threadgroupBytes;
  for (const size_t bytes : _threadgroupBytes) total += bytes;
  return total;
}

- (void)dispatchThreadgroups:(MTLSize)threadgroups threadsPerThreadgroup:(MTLSize)threads {
  if (_pipeline == nil) return [_commandBuffer refuse:"a dispatch with no pipeline"];
  Dispatch dispatch = {_pipeline->_specialization,
                       {},
                       toArray(threadgroups),
                       toArray(threads),
                       unsigned(_pipeline.threadExecutionWidth)};
  const char* name = dispatch.kernel->name;
  const auto named = [name](const std::string& violation) {
    return violation.empty() ? violation : concat(name, ": ", violation);
  };
  std::vector<Slot> held;
  if (![self accept:named(checkGrid(threadgroups, threads,
                                    _pipeline.maxTotalThreadsPerThreadgroup))] ||
      ![self accept:named([self bind:dispatch holding:held])] ||
      ![self accept:named(checkAliases(dispatch.bindings))]) {
    return;
  }
  const uint64_t threadgroupBytes = [self threadgroupBytesOf:*dispatch.kernel];
  withState([&](State& state) {
    state.counters.dispatches++;
    KernelCounters& counters = state.counters.kernels[name];
    counters.dispatches++;
    counters.threadgroups += dispatch.threadgroupCount();
    counters.simdgroups += dispatch.threadgroupCount() * dispatch.simdgroupCount();
    counters.threadgroupMemory = std::max(counters.threadgroupMemory, threadgroupBytes);
  });
  Command command = [named, dispatch = std::move(dispatch), held = std::move(held)](
                        const Run& run) mutable { return named(runDispatch(dispatch, held, run)); };
  [_commandBuffer append:std::move(command)];
}

@end

@implementation SimBlitEncoder {
  std::vector<Range> _read;
  std::vector<Range> _written;
}

// Metal orders encoders. It promises no order among the blits of one.
- (bool)acceptReading:(Range)source writing:(Range)target {
  const bool depends =
      overlapsAny(source, _written) || overlapsAny(target, _written) || overlapsAny(target, _read);
  if (![self
          accept:overlapsAny(source, {target}) ? "a blit's source and destination overlap" : ""] ||
      ![self accept:depends ? "a blit depends on another of the same encoder" : ""]) {
    return false;
  }
  _read.push_back(source);
  _written.push_back(target);
  count(&Counters::blits);
  return true;
}

- (void)copyFromBuffer:(id<MTLBuffer>)source
          sourceOffset:(NSUInteger)sourceOffset
              toBuffer:(id<MTLBuffer>)destination
     destinationOffset:(NSUInteger)destinationOffset
                  size:(NSUInteger)size {
  if (![self accept:checkBlitRange("source", source, sourceOffset, size)] ||
      ![self accept:checkBlitRange("destination", destination, destinationOffset, size)] ||
      ![self acceptReading:{memoryOf(source) + sourceOffset, size}
                   writing:{memoryOf(destination) + destinationOffset, size}]) {
    return;
  }
  const Command command = [=](const Run& run) {
    std::memcpy(memoryOf(destination) + destinationOffset, memoryOf(source) + sourceOffset, size);
    const std::string race = touch(source, sourceOffset, size, false, run);
    return race.empty() ? touch(destination, destinationOffset, size, true, run) : race;
  };
  [_commandBuffer append:command];
}

- (void)fillBuffer:(id<MTLBuffer>)buffer range:(NSRange)range value:(uint8_t)value {
  if (![self accept:checkBlitRange("buffer", buffer, range.location, range.length)] ||
      ![self acceptReading:{} writing:{memoryOf(buffer) + range.location, range.length}]) {
    return;
  }
  const Command command = [=](const Run& run) {
    std::memset(memoryOf(buffer) + range.location, value, range.length);
    return touch(buffer, range.location, range.length, true, run);
  };
  [_commandBuffer append:command];
}

@end
