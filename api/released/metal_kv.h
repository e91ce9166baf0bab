// metal-kv for engines that run kernels of their own, from another Node addon. Nothing is linked:
// the functions come with a device's handle. See docs/engines.md.
//
// Call them on the device's JavaScript thread. Each returns false with a JavaScript error pending,
// whose `code` is one of MetalKVError's, if a handle is of the wrong kind or has been disposed.
// Objective-C objects travel as `void*` that you do not own: cast them with `__bridge`.
#ifndef METAL_KV_H_
#define METAL_KV_H_

#include <node_api.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if NAPI_VERSION < 8
#error "metal_kv.h needs the type tags of Node-API 8"
#endif

// Later versions only add members to the end of metalkv_api.
#define METALKV_API_VERSION 1

#define METALKV_DEVICE_TAG_LOWER 0x8e3a52c7f1b04d69ULL
#define METALKV_DEVICE_TAG_UPPER 0xb27d90e45a6c31f8ULL

#ifdef __cplusplus
extern "C" {
#endif

// Yours to use from begin_work until you return to JavaScript. Work that is encoded by then keeps
// the memory alive until it has run.
typedef struct metalkv_buffer {
  void* metal_buffer;  // id<MTLBuffer>; NULL on the CPU backend
  void* contents;      // the host's address; with Metal, queued work may not have written it yet
  uint64_t bytes;
} metalkv_buffer;

typedef struct metalkv_memory {
  void* native;  // an id<MTLBuffer> in shared storage, which is retained; on the CPU, a pointer
  uint64_t bytes;
  void (*release)(void* context);  // may be NULL; called once, when metal-kv is done with it
  void* context;
} metalkv_memory;

typedef struct metalkv_api {
  uint32_t version;

  // The id<MTLDevice> behind `device.handle`, or NULL on the CPU backend.
  bool (*get_metal_device)(napi_env env, napi_value device, void** result);

  // The memory behind `buffer.handle`, for a buffer from `locate` or `pageTable` on that device.
  bool (*get_buffer)(napi_env env, napi_value device, napi_value buffer, metalkv_buffer* result);

  // The open id<MTLCommandBuffer>. What you encode runs after all earlier work of metal-kv and
  // before all later work. End your encoders before you return to JavaScript, and do not commit.
  // On the CPU backend it waits for queued work and gives NULL; the pointers are then yours to use
  // until you return.
  bool (*begin_work)(napi_env env, napi_value device, void** command_buffer);

  // Makes a value for `device.wrap(value, shape, dtype)`, a tensor that shares your memory.
  // `release` is not called if this fails, and must not call into JavaScript.
  bool (*wrap)(napi_env env, napi_value device, const metalkv_memory* memory, napi_value* result);
} metalkv_api;

// The functions for `device.handle`. NULL, with an error pending, for any other value.
static inline const metalkv_api* metalkv_get_api(napi_env env, napi_value device) {
  const napi_type_tag tag = {METALKV_DEVICE_TAG_LOWER, METALKV_DEVICE_TAG_UPPER};
  void* handle;
  bool tagged = false;
  if (napi_get_value_external(env, device, &handle) == napi_ok &&
      napi_check_object_type_tag(env, device, &tag, &tagged) == napi_ok && tagged) {
    const metalkv_api* api = *(const metalkv_api**)handle;
    if (api->version >= METALKV_API_VERSION) return api;
    napi_throw_error(env, "ERR_INCOMPATIBLE", "This addon needs a newer metal-kv");
  } else {
    napi_throw_error(env, "ERR_INVALID_ARGUMENT", "Expected the handle of a metal-kv device");
  }
  return NULL;  // NOLINT(modernize-use-nullptr): this header is C too
}

#ifdef __cplusplus
}
#endif

#endif  // METAL_KV_H_
