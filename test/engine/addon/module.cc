// A tiny engine that knows metal-kv only through its public header. Every function takes
// `device.handle` first. A buffer is the number of one of its own, a `buffer.handle`, or
// `{ tensorHandle: tensor.handle }`.
#define NODE_ADDON_API_CPP_EXCEPTIONS_ALL

#include <metal_kv.h>
#include <napi.h>

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "kernels.h"

namespace engine {
namespace {

std::atomic<uint32_t> releases = 0;  // in all workers

// One call from JavaScript. A failure of metal-kv leaves as the error that it made pending.
class Call {
 public:
  explicit Call(const Napi::CallbackInfo& info)
      : info_(info), api_(metalkv_get_api(env(), info[0])) {
    if (api_ == nullptr) throw env().GetAndClearPendingException();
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

  void signalEvent(const Queue& queue, uint64_t value) const {
    check(api_->signal_event(env(), info_[0], queue.event.get(), value));
  }

  void waitForEvent(const Queue& queue, uint64_t value) const {
    check(api_->wait_for_event(env(), info_[0], queue.event.get(), value));
  }

  Place cacheBuffer(size_t argument) const {
    metalkv_buffer buffer;
    check(api_->get_buffer(env(), info_[0], info_[argument], &buffer));
    return {nativeOf(buffer)};
  }

  metalkv_tensor tensor(napi_value handle) const {
    metalkv_tensor found;
    check(api_->get_tensor(env(), info_[0], handle, &found));
    return found;
  }

  void* nativeOf(const metalkv_buffer& buffer) const {
    return metalDevice_ != nullptr ? buffer.metal_buffer : buffer.contents;
  }

  Napi::Value wrap(const metalkv_memory& memory, Napi::Value offset) const {
    napi_value result = nullptr;
    check(offset.IsUndefined()
              ? api_->wrap(env(), info_[0], &memory, &result)
              : api_->wrap_at(env(), info_[0], &memory, offset.ToNumber().Int64Value(), &result));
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
                             InstanceMethod("useQueue", &Engine::useQueue),
                             InstanceMethod("releases", &Engine::countReleases),
                         });
  }

 private:
  // (device, bytes, untracked?)
  Napi::Value allocateBuffer(const Napi::CallbackInfo& info) {
    const Call call(info);
    buffers_[++lastId_] = allocate(call.metalDevice(), call.number(1), info[2].ToBoolean());
    return Napi::Number::New(call.env(), lastId_);
  }

  // (buffer), which needs no device
  void freeBuffer(const Napi::CallbackInfo& info) { buffers_.erase(info[0].ToNumber()); }

  // (device, buffer, bytes, offset?)
  Napi::Value wrapBuffer(const Napi::CallbackInfo& info) {
    const Call call(info);
    const std::shared_ptr<void>& buffer = buffers_.at(call.number(1));
    // metal-kv retains an MTLBuffer itself. Memory of the host has to be kept until `release`.
    auto kept = std::make_unique<std::shared_ptr<void>>(call.metalDevice() ? nullptr : buffer);
    const auto release = [](void* context) {
      delete static_cast<std::shared_ptr<void>*>(context);
      releases++;
    };
    const Napi::Value memory =
        call.wrap({buffer.get(), call.number(2), release, kept.get()}, info[3]);
    kept.release();  // NOLINT(bugprone-unused-return-value): `release` owns it now
    return memory;
  }

  // (device, how). From now on kernels run on a new queue of the engine's own. `how` is 'ordered',
  // or names the call that a faulty engine forgets. With no arguments they return to metal-kv's
  // queue.
  void useQueue(const Napi::CallbackInfo& info) {
    queue_.reset();
    if (info.Length() == 0) return;
    queue_ = makeQueue(Call(info).metalDevice());
    forgotten_ = info[1].ToString();
  }

  // (device, buffer, offset, count, first)
  void runProduce(const Napi::CallbackInfo& info) {
    const Call call(info);
    const Place target = placeOf(call, info, 1, 2);
    run(call, [&](Turn turn) { produce(turn, target, call.number(3), call.number(4)); });
  }

  // (device, buffer, keyOffset, valueOffset, out, outOffset, tokens, width)
  void runScore(const Napi::CallbackInfo& info) {
    const Call call(info);
    const Place keys = placeOf(call, info, 1, 2);
    const Place values = placeOf(call, info, 1, 3);
    const Place out = placeOf(call, info, 4, 5);
    run(call, [&](Turn turn) { score(turn, keys, values, out, call.number(6), call.number(7)); });
  }

  void run(const Call& call, const std::function<void(Turn)>& encode) {
    if (!queue_) return encode(call.beginWork());
    if (forgotten_ != "signal_event") call.signalEvent(*queue_, ++queue_->lastValue);
    submit(call.metalDevice(), *queue_, queue_->lastValue++, encode);
    if (forgotten_ != "wait_for_event") call.waitForEvent(*queue_, queue_->lastValue);
  }

  Napi::Value countReleases(const Napi::CallbackInfo& info) {
    return Napi::Number::New(info.Env(), releases);
  }

  // From the arguments at `buffer` and `offset`.
  Place placeOf(const Call& call, const Napi::CallbackInfo& info, size_t buffer,
                size_t offset) const {
    Place place;
    if (info[buffer].IsNumber()) {
      place = {buffers_.at(call.number(buffer)).get()};
    } else if (info[buffer].IsObject() && info[buffer].ToObject().Has("tensorHandle")) {
      const metalkv_tensor tensor = call.tensor(info[buffer].ToObject().Get("tensorHandle"));
      place = {call.nativeOf(tensor.buffer), tensor.offset};
    } else {
      place = call.cacheBuffer(buffer);
    }
    return {place.native, place.offset + call.number(offset)};
  }

  std::optional<Queue> queue_;
  std::string forgotten_;
  std::map<uint32_t, std::shared_ptr<void>> buffers_;
  uint32_t lastId_ = 0;
};

}  // namespace

NODE_API_ADDON(Engine)

}  // namespace engine
