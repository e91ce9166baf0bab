#include "binding/engine.h"

#include "binding/handles.h"
#include "binding/packet.h"

namespace metalkv {
namespace {

bool getMetalDevice(napi_env env, napi_value device, void** result) {
  return guarded(env, [&] { *result = openDeviceOf({env, device})->backend().nativeDevice(); });
}

bool getBuffer(napi_env env, napi_value value, metalkv_buffer* result) {
  return guarded(env, [&] {
    const auto& handle = unwrapHandle<BufferHandle>({env, value});
    const auto device = handle.device.lock();
    const auto allocation = handle.allocation.lock();
    if (!device || !allocation) throw Error("ERR_DISPOSED", "The buffer has been released");
    Buffer& buffer = allocation->buffer();
    *result = {device->backend().nativeBuffer(buffer), buffer.data(), buffer.size()};
  });
}

bool beginWork(napi_env env, napi_value device, void** commandBuffer) {
  return guarded(env, [&] { *commandBuffer = openDeviceOf({env, device})->yieldTurn(); });
}

bool wrap(napi_env env, napi_value deviceValue, const metalkv_memory* memory, napi_value* result) {
  return guarded(env, [&] {
    const auto& device = openDeviceOf({env, deviceValue});
    expect(memory != nullptr && memory->native != nullptr && memory->bytes > 0, "memory to wrap");
    auto buffer = device->backend().adopt(memory->native, memory->bytes);
    expect(reinterpret_cast<uintptr_t>(buffer->data()) % 4 == 0, "memory aligned to 4 bytes");
    auto onFree = [release = memory->release, context = memory->context] {
      if (release != nullptr) release(context);
    };
    auto allocation = std::make_shared<Allocation>(std::move(buffer), onFree);
    *result = wrapHandle(env, MemoryHandle{device, std::move(allocation)});
  });
}

constexpr metalkv_api kApi = {METALKV_API_VERSION, getMetalDevice, getBuffer, beginWork, wrap};

}  // namespace

const metalkv_api* engineApi() { return &kApi; }

}  // namespace metalkv
