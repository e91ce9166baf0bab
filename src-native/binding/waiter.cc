#include "binding/waiter.h"

#include <optional>
#include <utility>

#include "binding/handles.h"

namespace metalkv {
namespace {

// Raw N-API rather than Napi::AsyncWorker, whose completion throws in a terminating worker.
struct Waiter {
  std::shared_ptr<Backend> backend;
  Ticket ticket = 0;
  napi_deferred deferred = nullptr;
  napi_async_work work = nullptr;
  std::optional<Error> failure;
};

void execute(napi_env /*env*/, void* data) {
  auto& waiter = *static_cast<Waiter*>(data);
  try {
    waiter.backend->wait(waiter.ticket);
  } catch (const std::exception& error) {
    waiter.failure.emplace("ERR_DEVICE", error.what());
  }
}

void complete(napi_env env, napi_status /*status*/, void* data) {
  const std::unique_ptr<Waiter> waiter(static_cast<Waiter*>(data));
  if (const auto& failure = waiter->failure) {
    napi_reject_deferred(env, waiter->deferred, makeError(env, failure->code(), failure->what()));
  } else {
    napi_value undefined = nullptr;
    napi_get_undefined(env, &undefined);
    napi_resolve_deferred(env, waiter->deferred, undefined);
  }
  napi_delete_async_work(env, waiter->work);
}

}  // namespace

napi_value waitAsync(Napi::Env env, std::shared_ptr<Backend> backend, Ticket ticket) {
  auto waiter = std::make_unique<Waiter>();
  waiter->backend = std::move(backend);
  waiter->ticket = ticket;
  napi_value promise = nullptr;
  if (napi_create_promise(env, &waiter->deferred, &promise) != napi_ok ||
      napi_create_async_work(env, nullptr, Napi::String::New(env, "metal-kv"), execute, complete,
                             waiter.get(), &waiter->work) != napi_ok ||
      napi_queue_async_work(env, waiter->work) != napi_ok) {
    throw Error("ERR_DEVICE", "Could not start waiting for the device");
  }
  std::ignore = waiter.release();  // `complete` owns it now
  return promise;
}

}  // namespace metalkv
