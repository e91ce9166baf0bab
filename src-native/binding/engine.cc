#include "binding/engine.h"

#include "binding/handles.h"
#include "binding/packet.h"

namespace metalkv {
namespace {

// The frame of every function: `body` gets the open device, and gives the result.
template <typename Result, typename Body>
bool answer(napi_env env, napi_value device, Result* result, const Body& body) {
  return guarded(env, [&] {
    expect(result != nullptr, "a place for the result");
    *result = body(openDeviceOf({env, device}));
  });
}

bool getMetalDevice(napi_env env, napi_value deviceValue, void** result) {
  return answer(env, deviceValue, result,
                [](const auto& device) { return device->backend().nativeDevice(); });
}

bool getBuffer(napi_env env, napi_value deviceValue, napi_value value, metalkv_buffer* result) {
  return answer(env, deviceValue, result, [&](const auto& device) {
    const auto& handle = unwrapHandle<BufferHandle>({env, value});
    const auto allocation = handle.allocation.lock();
    if (!allocation) throw Error("ERR_DISPOSED", "The buffer has been released");
    // Nothing would order the engine's work with that of another device.
    if (handle.device.lock() != device) {
      throw Error("ERR_INCOMPATIBLE", "The buffer belongs to another device");
    }
    Buffer& buffer = allocation->buffer();
    return metalkv_buffer{device->backend().nativeBuffer(buffer), buffer.data(), buffer.size()};
  });
}

bool beginWork(napi_env env, napi_value deviceValue, void** commandBuffer) {
  return answer(env, deviceValue, commandBuffer,
                [](const auto& device) { return device->yieldTurn(); });
}

bool wrap(napi_env env, napi_value deviceValue, const metalkv_memory* memory, napi_value* result) {
  return answer(env, deviceValue, result, [&](const auto& device) -> napi_value {
    expect(memory != nullptr && memory->native != nullptr && memory->bytes > 0, "memory to wrap");
    auto buffer = device->backend().adopt(memory->native, memory->bytes);
    expect(reinterpret_cast<uintptr_t>(buffer->data()) % 4 == 0, "memory aligned to 4 bytes");
    const Napi::Value value = wrapHandle(env, MemoryHandle{device, nullptr});
    auto& handle = unwrapHandle<MemoryHandle>(value);
    // Last, because `release` is owed from the moment that the allocation exists.
    handle.allocation = std::make_shared<Allocation>(std::move(buffer), [given = *memory] {
      if (given.release != nullptr) given.release(given.context);
    });
    return value;
  });
}

constexpr metalkv_api kApi = {METALKV_API_VERSION, getMetalDevice, getBuffer, beginWork, wrap};

}  // namespace

const metalkv_api* engineApi() { return &kApi; }

}  // namespace metalkv
