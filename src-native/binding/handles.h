// The type-tagged values that stand for native objects in JavaScript.
#pragma once

#include <napi.h>

#include <memory>
#include <new>
#include <utility>

#include "binding/device.h"
#include "core/error.h"
#include "metal_kv.h"

namespace metalkv {

struct DeviceHandle {
  static constexpr napi_type_tag kTag = {METALKV_DEVICE_TAG_LOWER, METALKV_DEVICE_TAG_UPPER};
  static constexpr const char* kName = "a device's handle";

  const metalkv_api* api = nullptr;  // first, where include/metal_kv.h looks for it
  std::shared_ptr<Device> device;    // null once closed
};

struct BufferHandle {
  static constexpr napi_type_tag kTag = {0x5be0c7d3a1f94e26, 0x93d1460f8c2b7ea5};
  static constexpr const char* kName = "a buffer's handle";

  std::weak_ptr<Device> device;
  std::weak_ptr<Allocation> allocation;
};

// An engine's memory on its way to `Device.wrap`, which takes the allocation out of it.
struct MemoryHandle {
  static constexpr napi_type_tag kTag = {0xc41f7a9e60d2483b, 0xa7085be3d94c16f2};
  static constexpr const char* kName = "memory from metalkv_api.wrap";

  std::weak_ptr<Device> device;
  std::shared_ptr<Allocation> allocation;
};

// The handle dies with its value, or with the environment.
template <typename Handle>
Napi::Value wrapHandle(Napi::Env env, Handle handle) {
  auto value = Napi::External<Handle>::New(env, new Handle(std::move(handle)),
                                           [](Napi::Env, Handle* dead) { delete dead; });
  value.TypeTag(&Handle::kTag);
  return value;
}

template <typename Handle>
Handle& unwrapHandle(Napi::Value value) {
  void* handle = nullptr;
  if (napi_get_value_external(value.Env(), value, &handle) != napi_ok ||
      !Napi::External<Handle>(value.Env(), value).CheckTypeTag(&Handle::kTag)) {
    throw Error("ERR_INVALID_ARGUMENT", std::string("Expected ") + Handle::kName);
  }
  return *static_cast<Handle*>(handle);
}

inline const std::shared_ptr<Device>& openDeviceOf(Napi::Value value) {
  const auto& device = unwrapHandle<DeviceHandle>(value).device;
  if (!device) throw Error("ERR_DISPOSED", "The device is disposed");
  return device;
}

// Raw N-API, which fails quietly in a worker that is being terminated.
inline napi_value makeError(napi_env env, const char* code, const char* message) {
  napi_value codeValue = nullptr;
  napi_value messageValue = nullptr;
  napi_value error = nullptr;
  napi_create_string_utf8(env, code, NAPI_AUTO_LENGTH, &codeValue);
  napi_create_string_utf8(env, message, NAPI_AUTO_LENGTH, &messageValue);
  napi_create_error(env, codeValue, messageValue, &error);
  return error;
}

// Runs `body`. If it throws, a JavaScript error with a code is pending and the result is false.
template <typename Body>
bool guarded(napi_env env, const Body& body) noexcept {
  try {
    body();
    return true;
  } catch (const Error& error) {
    napi_throw(env, makeError(env, error.code(), error.what()));
  } catch (const std::bad_alloc&) {
    napi_throw(env, makeError(env, "ERR_OUT_OF_MEMORY", "The host is out of memory"));
  } catch (const std::exception& error) {
    napi_throw(env, makeError(env, "ERR_DEVICE", error.what()));
  }
  return false;
}

}  // namespace metalkv
