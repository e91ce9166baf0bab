// A tiny engine that knows metal-kv only through its public header. Every function takes
// `device.handle` first. A buffer is the number of one of its own, or a `buffer.handle`.
#define NODE_ADDON_API_CPP_EXCEPTIONS_ALL

#include <metal_kv.h>
#include <napi.h>

#include <atomic>
#include <map>
#include <memory>

#include "kernels.h"

namespace engine {
namespace {

std::atomic<uint32_t> releases = 0;  // in all workers

// One call from JavaScript. A failure of metal-kv leaves as the error that it made pending.
class Call {
 public:
  explicit Call(const Napi::CallbackInfo& info)
      : info_(info), api_(metalkv_get_api(env(), info[0])) {
    check(api_ != nullptr);
    check(api_->get_metal_device(env(), info[0], &metalDevice_));
  }

  Napi::Env env() const { return info_.Env(); }
  void* metalDevice() const { return metalDevice_; }
  uint32_t number(size_t argument) const { return info_[argument].ToNumber(); }

  Turn beginWork() const {
    Turn turn{metalDevice_};
    check(api_->begin_work(env(), info_[0], &turn.commandBuffer));
    return turn;
  }

  void* cacheBuffer(size_t argument) const {
    metalkv_buffer buffer;
    check(api_->get_buffer(env(), info_[0], info_[argument], &buffer));
    return metalDevice_ != nullptr ? buffer.metal_buffer : buffer.contents;
  }

  Napi::Value wrap(const metalkv_memory& memory) const {
    napi_value result = nullptr;
    check(api_->wrap(env(), info_[0], &memory, &result));
    return {env(), result};
  }

 private:
  void check(bool succeeded) const {
    if (!succeeded) throw env().GetAndClearPendingException();
  }

  const Napi::CallbackInfo& info_;
  const metalkv_api* api_;
  void* metalDevice_ = nullptr;
};

class Engine : public Napi::Addon<Engine> {
 public:
  Engine(Napi::Env /*env*/, Napi::Object exports) {
    DefineAddon(exports, {
                             InstanceMethod("allocate", &Engine::allocateBuffer),
                             InstanceMethod("free", &Engine::freeBuffer),
                             InstanceMethod("wrap", &Engine::wrapBuffer),
                             InstanceMethod("produce", &Engine::runProduce),
                             InstanceMethod("score", &Engine::runScore),
                             InstanceMethod("releases", &Engine::countReleases),
                         });
  }

 private:
  // (device, bytes)
  Napi::Value allocateBuffer(const Napi::CallbackInfo& info) {
    const Call call(info);
    buffers_[++lastId_] = allocate(call.metalDevice(), call.number(1));
    return Napi::Number::New(call.env(), lastId_);
  }

  // (buffer), which needs no device
  void freeBuffer(const Napi::CallbackInfo& info) { buffers_.erase(info[0].ToNumber()); }

  // (device, buffer, bytes)
  Napi::Value wrapBuffer(const Napi::CallbackInfo& info) {
    const Call call(info);
    const std::shared_ptr<void>& buffer = buffers_.at(call.number(1));
    // metal-kv retains an MTLBuffer itself. Memory of the host has to be kept until `release`.
    auto kept = std::make_unique<std::shared_ptr<void>>(call.metalDevice() ? nullptr : buffer);
    const auto release = [](void* context) {
      delete static_cast<std::shared_ptr<void>*>(context);
      releases++;
    };
    const Napi::Value memory = call.wrap({buffer.get(), call.number(2), release, kept.get()});
    kept.release();  // NOLINT(bugprone-unused-return-value): `release` owns it now
    return memory;
  }

  // (device, buffer, offset, count, first)
  void runProduce(const Napi::CallbackInfo& info) {
    const Call call(info);
    const Place target{nativeOf(call, info, 1), call.number(2)};
    produce(call.beginWork(), target, call.number(3), call.number(4));
  }

  // (device, buffer, keyOffset, valueOffset, out, outOffset, tokens, width)
  void runScore(const Napi::CallbackInfo& info) {
    const Call call(info);
    void* source = nativeOf(call, info, 1);
    const Place out{nativeOf(call, info, 4), call.number(5)};
    score(call.beginWork(), {source, call.number(2)}, {source, call.number(3)}, out, call.number(6),
          call.number(7));
  }

  Napi::Value countReleases(const Napi::CallbackInfo& info) {
    return Napi::Number::New(info.Env(), releases);
  }

  void* nativeOf(const Call& call, const Napi::CallbackInfo& info, size_t argument) const {
    if (!info[argument].IsNumber()) return call.cacheBuffer(argument);
    return buffers_.at(call.number(argument)).get();
  }

  std::map<uint32_t, std::shared_ptr<void>> buffers_;
  uint32_t lastId_ = 0;
};

}  // namespace

NODE_API_ADDON(Engine)

}  // namespace engine
