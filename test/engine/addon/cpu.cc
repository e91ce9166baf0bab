#include <cstddef>
#include <cstdlib>
#include <numeric>

#include "kernels.h"

namespace engine {
namespace {

float* floatsAt(Place place) {
  return reinterpret_cast<float*>(static_cast<std::byte*>(place.native) + place.offset);
}

}  // namespace

std::shared_ptr<void> allocate(void* /*device*/, uint64_t bytes, bool /*untracked*/) {
  return {std::calloc(bytes, 1), [](void* memory) { std::free(memory); }};
}

Queue makeQueue(void* /*device*/) { return {}; }

void submit(void* /*device*/, const Queue& /*queue*/, uint64_t /*after*/,
            const std::function<void(Turn)>& encode) {
  encode({});
}

void produce(Turn /*turn*/, Place target, uint32_t count, uint32_t first) {
  for (uint32_t i = 0; i < count; i++) {
    floatsAt(target)[i] = static_cast<float>((first + i) % 61) - 30;
  }
}

void score(Turn /*turn*/, Place keys, Place values, Place out, uint32_t tokens, uint32_t width) {
  for (size_t token = 0; token < tokens; token++) {
    const float* key = floatsAt(keys) + token * width;
    floatsAt(out)[token] =
        std::inner_product(key, key + width, floatsAt(values) + token * width, 0.0F);
  }
}

}  // namespace engine
