// The addon's entry points. Each checks its arguments, whoever calls it.

#include "binding/addon.h"

#include <algorithm>
#include <array>
#include <span>

#include "binding/background.h"
#include "binding/decode.h"
#include "binding/engine.h"
#include "binding/handles.h"
#include "cpu/cores.h"
#include "cpu/memory.h"

namespace metalkv {
namespace {

// lib/device/addon.ts refuses an addon that was built for another version of this interface.
constexpr int kInterfaceVersion = 6;

constexpr uint64_t kMaxThreads = 256;

uint64_t integerOf(Napi::Value value, const char* name, uint64_t min = 0,
                   uint64_t max = kMaxSafeInteger) {
  double number = 0;
  expect(napi_get_value_double(value.Env(), value, &number) == napi_ok, "a number");
  return checkedInteger(name, number, min, max);
}

uint64_t bufferSizeOf(Napi::Value value, const char* name, uint64_t max) {
  const uint64_t bytes = integerOf(value, name, kBufferUnit, max);
  expect(bytes % kBufferUnit == 0, "a multiple of 16 KiB");
  return bytes;
}

struct View {
  napi_typedarray_type type = napi_int8_array;
  size_t length = 0;
  void* data = nullptr;
};

View viewOf(Napi::Value value) {
  View view;
  const napi_status status = napi_get_typedarray_info(value.Env(), value, &view.type, &view.length,
                                                      &view.data, nullptr, nullptr);
  expect(status == napi_ok, "a typed array");
  return view;
}

std::span<std::byte> bytesOf(Napi::Value value) {
  const View view = viewOf(value);
  auto* data = static_cast<std::byte*>(view.data);
  if (view.type == napi_float32_array || view.type == napi_int32_array) {
    return {data, view.length * 4};
  }
  if (view.type == napi_uint16_array) return {data, view.length * 2};
  expect(view.type == napi_uint8_array, "an array of f32, i32, u16 or bytes");
  return {data, view.length};
}

// The arguments (device, packet, length, ...arrays) of a call that sends a packet.
class PacketCall {
 public:
  explicit PacketCall(const Napi::CallbackInfo& info)
      : device(*openDeviceOf(info[0])), packet(device, fieldsOf(info), arraysOf(info)) {}

 private:
  static constexpr size_t kFirstArray = 3;

  static std::span<const double> fieldsOf(const Napi::CallbackInfo& info) {
    const View view = viewOf(info[1]);
    expect(view.type == napi_float64_array, "a Float64Array");
    return {static_cast<const double*>(view.data), integerOf(info[2], "length", 0, view.length)};
  }

  std::span<const std::span<std::byte>> arraysOf(const Napi::CallbackInfo& info) {
    const size_t count =
        std::clamp(info.Length(), kFirstArray, kFirstArray + kMaxHostInputs) - kFirstArray;
    for (size_t i = 0; i < count; i++) arrays_[i] = bytesOf(info[kFirstArray + i]);
    return {arrays_.data(), count};
  }

  std::array<std::span<std::byte>, kMaxHostInputs> arrays_;

 public:
  Device& device;
  PacketReader packet;
};

napi_value number(Napi::Env env, uint64_t value) {
  return Napi::Number::New(env, static_cast<double>(value));
}

napi_value open(const Napi::CallbackInfo& info) {
  const std::string name = info[0].IsString() ? info[0].As<Napi::String>().Utf8Value() : "";
  expect(name == "metal" || name == "cpu", "the backend 'metal' or 'cpu'");
  constexpr uint64_t kMaxOwnBytes = uint64_t{1} << 30;
  BackendOptions options;
  options.threads = static_cast<uint32_t>(integerOf(info[1], "threads", 1, kMaxThreads));
  options.workspaceBytes = bufferSizeOf(info[2], "workspaceBytes", kMaxOwnBytes);
  const uint64_t stagingBytes = bufferSizeOf(info[3], "stagingBytes", kMaxOwnBytes);
  if (!info[4].IsUndefined()) {
    options.commandBufferWork =
        integerOf(info[4], "commandBufferWork", kBufferUnit, options.commandBufferWork);
  }
  auto backend = name == "metal" ? openMetalBackend(options) : openCpuBackend(options);
  auto device = std::make_shared<Device>(std::move(backend), stagingBytes);
  return wrapHandle(info.Env(), DeviceHandle{engineApi(), std::move(device)});
}

napi_value close(const Napi::CallbackInfo& info) {
  unwrapHandle<DeviceHandle>(info[0]).device.reset();
  return nullptr;
}

napi_value describe(const Napi::CallbackInfo& info) {
  const BackendInfo backend = openDeviceOf(info[0])->backend().info();
  const Napi::Env env = info.Env();
  auto result = Napi::Object::New(env);
  result.Set("name", backend.name);
  result.Set("maxBufferBytes", number(env, backend.maxBufferBytes));
  result.Set("workingSetBytes", number(env, backend.workingSetBytes));
  result.Set("workspaceBytes", number(env, backend.workspaceBytes));
  result.Set("workspaceBuffers", number(env, backend.workspaceBuffers));
  return result;
}

napi_value stats(const Napi::CallbackInfo& info) {
  const BackendStats totals = openDeviceOf(info[0])->backend().stats();
  auto result = Napi::Object::New(info.Env());
  result.Set("dispatches", number(info.Env(), totals.dispatches));
  result.Set("commandBuffers", number(info.Env(), totals.commandBuffers));
  return result;
}

napi_value headroom(const Napi::CallbackInfo& info) {
  return Napi::Number::New(info.Env(), openDeviceOf(info[0])->backend().headroom());
}

void emitWarnings(Napi::Env env, Backend& backend) {
  for (const std::string& warning : backend.takeWarnings()) {
    auto process = env.Global().Get("process").As<Napi::Object>();
    auto options = Napi::Object::New(env);
    options.Set("code", "METAL_KV_FALLBACK");
    process.Get("emitWarning")
        .As<Napi::Function>()
        .Call(process, {Napi::String::New(env, warning), options});
  }
}

napi_value warn(const Napi::CallbackInfo& info) {
  emitWarnings(info.Env(), openDeviceOf(info[0])->backend());
  return nullptr;
}

napi_value allocate(const Napi::CallbackInfo& info) {
  Device& device = *openDeviceOf(info[0]);
  auto buffer = device.backend().allocate(bufferSizeOf(info[1], "bytes", kMaxSafeInteger));
  return number(info.Env(), device.add(std::make_shared<Allocation>(std::move(buffer))));
}

napi_value adopt(const Napi::CallbackInfo& info) {
  const auto& device = openDeviceOf(info[0]);
  auto& memory = unwrapHandle<MemoryHandle>(info[1]);
  if (memory.device.lock() != device) {
    throw Error("ERR_INCOMPATIBLE", "The memory was wrapped for another device");
  }
  if (!memory.allocation) throw Error("ERR_STATE", "The memory already belongs to a tensor");
  const uint64_t needed = integerOf(info[2], "bytes");
  if (const uint64_t size = memory.allocation->size(); size < needed) {
    throw Error("ERR_SHAPE_MISMATCH", "The shape needs " + std::to_string(needed) +
                                          " bytes, but the memory has " + std::to_string(size));
  }
  return number(info.Env(), device->add(std::move(memory.allocation)));
}

napi_value release(const Napi::CallbackInfo& info) {
  openDeviceOf(info[0])->release(integerOf(info[1], "buffer"));
  return nullptr;
}

napi_value isBusy(const Napi::CallbackInfo& info) {
  return Napi::Boolean::New(info.Env(),
                            openDeviceOf(info[0])->isBusy(integerOf(info[1], "buffer")));
}

napi_value bufferHandle(const Napi::CallbackInfo& info) {
  const auto& device = openDeviceOf(info[0]);
  return wrapHandle(info.Env(), BufferHandle{device, device->find(integerOf(info[1], "buffer"))});
}

napi_value run(const Napi::CallbackInfo& info) {
  PacketCall call(info);
  Request request;
  decodeRequest(call.packet, request);
  call.device.run(request);
  emitWarnings(info.Env(), call.device.backend());
  return nullptr;
}

template <Access kAccess>
napi_value transfer(const Napi::CallbackInfo& info) {
  PacketCall call(info);
  const bool wait = call.packet.flag("wait");
  const Transfer request = decodeTransfer(call.packet, kAccess);
  const bool done = kAccess == Access::Write ? call.device.upload(request, wait)
                                             : call.device.download(request, wait);
  return Napi::Boolean::New(info.Env(), done);
}

napi_value synchronize(const Napi::CallbackInfo& info) {
  openDeviceOf(info[0])->synchronize();
  return nullptr;
}

napi_value flush(const Napi::CallbackInfo& info) {
  return number(info.Env(), openDeviceOf(info[0])->flush());
}

napi_value finished(const Napi::CallbackInfo& info) {
  Device& device = *openDeviceOf(info[0]);
  const Ticket ticket = std::min(integerOf(info[1], "ticket"), device.flush());
  return inBackground(info.Env(),
                      [backend = device.shareBackend(), ticket] { backend->wait(ticket); });
}

napi_value prefault(const Napi::CallbackInfo& info) {
  PacketCall call(info);
  return inBackground(info.Env(), [ranges = decodeHeldRanges(call.packet)] {
    for (const HeldRange& range : ranges) cpu::prefault(range.bytes);
  });
}

napi_value prepare(const Napi::CallbackInfo& info) {
  PacketCall call(info);
  return inBackground(
      info.Env(), [backend = call.device.shareBackend(), workload = decodeWorkload(call.packet)] {
        backend->prepare(workload);
      });
}

template <napi_value (*Function)(const Napi::CallbackInfo&)>
Napi::Value entry(const Napi::CallbackInfo& info) {
  napi_value result = nullptr;
  guarded(info.Env(), [&] { result = Function(info); });
  return {info.Env(), result};
}

template <napi_value (*Function)(const Napi::CallbackInfo&)>
void define(Napi::Object exports, const char* name) {
  exports.Set(name, Napi::Function::New<entry<Function>>(exports.Env(), name));
}

void defineAll(Napi::Env env, Napi::Object exports) {
  exports.Set("interfaceVersion", Napi::Number::New(env, kInterfaceVersion));
  exports.Set("performanceCores", number(env, cpu::performanceCores()));
  define<open>(exports, "open");
  define<close>(exports, "close");
  define<describe>(exports, "describe");
  define<stats>(exports, "stats");
  define<headroom>(exports, "headroom");
  define<prepare>(exports, "prepare");
  define<warn>(exports, "warn");
  define<allocate>(exports, "allocate");
  define<adopt>(exports, "adopt");
  define<release>(exports, "release");
  define<isBusy>(exports, "isBusy");
  define<bufferHandle>(exports, "bufferHandle");
  define<run>(exports, "run");
  define<transfer<Access::Write>>(exports, "upload");
  define<transfer<Access::Read>>(exports, "download");
  define<prefault>(exports, "prefault");
  define<synchronize>(exports, "synchronize");
  define<flush>(exports, "flush");
  define<finished>(exports, "finished");
}

}  // namespace

Napi::Object registerAddon(Napi::Env env, Napi::Object exports) {
  // In a worker that is being terminated these calls fail, and node-addon-api would abort.
  guarded(env, [&] { defineAll(env, exports); });
  return exports;
}

}  // namespace metalkv
