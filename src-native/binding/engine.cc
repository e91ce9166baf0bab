#include "binding/engine.h"

#include <array>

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

std::shared_ptr<Allocation> allocationOf(const std::shared_ptr<Device>& device, Napi::Value value) {
  const auto& handle = unwrapHandle<BufferHandle>(value);
  auto allocation = handle.allocation.lock();
  if (!allocation) throw Error("ERR_DISPOSED", "The buffer has been released");
  // Nothing would order the engine's work with that of another device.
  if (handle.device.lock() != device) {
    throw Error("ERR_INCOMPATIBLE", "The buffer belongs to another device");
  }
  return allocation;
}

metalkv_buffer describe(const Device& device, Buffer& buffer) {
  return {device.backend().nativeBuffer(buffer), buffer.data(), buffer.size()};
}

bool getBuffer(napi_env env, napi_value deviceValue, napi_value value, metalkv_buffer* result) {
  return answer(env, deviceValue, result, [&](const auto& device) {
    return describe(*device, allocationOf(device, {env, value})->buffer());
  });
}

// A tensor's handle is a function that gives its buffer's handle, its offset and its bytes. If it
// throws, its error is the one that stays pending.
bool getTensor(napi_env env, napi_value deviceValue, napi_value tensor, metalkv_tensor* result) {
  return guarded(env, [&] {
    const auto require = [](bool holds) {
      if (!holds) throw Error("ERR_INVALID_ARGUMENT", "Expected a tensor's handle");
    };
    expect(result != nullptr, "a place for the result");
    require(Napi::Value(env, tensor).IsFunction());
    napi_value place = nullptr;
    require(napi_call_function(env, tensor, tensor, 0, nullptr, &place) == napi_ok);
    std::array<napi_value, 3> parts{};
    for (uint32_t i = 0; i < parts.size(); i++) {
      require(Napi::Value(env, place).IsArray() &&
              napi_get_element(env, place, i, &parts[i]) == napi_ok);
    }
    int64_t offset = 0;
    int64_t bytes = 0;
    require(napi_get_value_int64(env, parts[1], &offset) == napi_ok &&
            napi_get_value_int64(env, parts[2], &bytes) == napi_ok);

    // Only now, since JavaScript may have closed it.
    const auto& device = openDeviceOf({env, deviceValue});
    const auto allocation = allocationOf(device, {env, parts[0]});
    require(offset >= 0 && bytes > 0 && uint64_t(offset) + bytes <= allocation->size());
    *result = {describe(*device, allocation->buffer()), allocation->origin() + offset,
               uint64_t(bytes)};
  });
}

bool beginWork(napi_env env, napi_value deviceValue, void** commandBuffer) {
  return answer(env, deviceValue, commandBuffer,
                [](const auto& device) { return device->yieldTurn(); });
}

bool wrapAt(napi_env env, napi_value deviceValue, const metalkv_memory* memory, uint64_t offset,
            napi_value* result) {
  return answer(env, deviceValue, result, [&](const auto& device) -> napi_value {
    expect(memory != nullptr && memory->native != nullptr && memory->bytes > 0, "memory to wrap");
    expect(offset % 4 == 0, "an offset that is a multiple of 4");
    expect(offset <= kMaxSafeInteger && memory->bytes <= kMaxSafeInteger - offset,
           "memory that ends before byte 2^53");
    auto buffer = device->backend().adopt(memory->native, offset + memory->bytes);
    expect(reinterpret_cast<uintptr_t>(buffer->data()) % 4 == 0, "memory aligned to 4 bytes");
    const Napi::Value value = wrapHandle(env, MemoryHandle{device, nullptr});
    auto& handle = unwrapHandle<MemoryHandle>(value);
    // Last, because `release` is owed from the moment that the allocation exists.
    const auto release = [given = *memory] {
      if (given.release != nullptr) given.release(given.context);
    };
    handle.allocation = std::make_shared<Allocation>(std::move(buffer), release, offset);
    return value;
  });
}

bool wrap(napi_env env, napi_value deviceValue, const metalkv_memory* memory, napi_value* result) {
  return wrapAt(env, deviceValue, memory, 0, result);
}

// An event stands where the engine's own work would, so it takes a turn: the host then stays away
// from all memory until that turn has ended.
template <Backend::EventUse kUse>
bool useEvent(napi_env env, napi_value deviceValue, void* event, uint64_t value) {
  return guarded(env, [&] {
    Device& device = *openDeviceOf({env, deviceValue});
    device.yieldTurn();
    device.backend().useEvent(kUse, event, value);
  });
}

constexpr metalkv_api kApi = {
    .version = METALKV_API_VERSION,
    .get_metal_device = getMetalDevice,
    .get_buffer = getBuffer,
    .begin_work = beginWork,
    .wrap = wrap,
    .wrap_at = wrapAt,
    .get_tensor = getTensor,
    .signal_event = useEvent<Backend::EventUse::Signal>,
    .wait_for_event = useEvent<Backend::EventUse::Wait>,
};

}  // namespace

const metalkv_api* engineApi() { return &kApi; }

}  // namespace metalkv
