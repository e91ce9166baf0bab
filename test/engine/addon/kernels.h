// The kernels of a tiny engine. cpu.cc has them as loops, and metal.mm encodes engine.metal.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

namespace engine {

// Where the kernels of this call are encoded. Both are null on the CPU backend.
struct Turn {
  void* device = nullptr;
  void* commandBuffer = nullptr;
};

// A place in an id<MTLBuffer>, or on the CPU after a pointer.
struct Place {
  void* native = nullptr;
  uint64_t offset = 0;
};

// An id<MTLBuffer>, or memory of the host.
std::shared_ptr<void> allocate(void* device, uint64_t bytes, bool untracked);

// The engine's own id<MTLCommandQueue>, and the id<MTLSharedEvent> that orders it with metal-kv's.
// Both are null on the CPU backend.
struct Queue {
  std::shared_ptr<void> queue;
  std::shared_ptr<void> event;
  uint64_t lastValue = 0;
};

Queue makeQueue(void* device);

// Commits what `encode` encodes, between a wait for one value of the event and a signal of the
// next.
void submit(void* device, const Queue& queue, uint64_t after,
            const std::function<void(Turn)>& encode);

// Element i becomes (first + i) % 61 - 30, as f32.
void produce(Turn turn, Place target, uint32_t count, uint32_t first);

// Element t of `out` becomes the dot product of the key and the value of token t.
void score(Turn turn, Place keys, Place values, Place out, uint32_t tokens, uint32_t width);

}  // namespace engine
