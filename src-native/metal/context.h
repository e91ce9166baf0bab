// What the encoders work with, and the one way that they dispatch a kernel.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "metal/bindings.h"
#include "metal/objc.h"
#include "metal/pipelines.h"
#include "metal/stream.h"
#include "metal/workspace.h"

namespace metalkv::mtl {

using Bytes = std::span<const std::byte>;

template <typename Params>
Bytes asBytes(const Params& params) {
  return {reinterpret_cast<const std::byte*>(&params), sizeof(Params)};
}

template <typename Entry>
Bytes asBytes(const std::vector<Entry>& table) {
  return {reinterpret_cast<const std::byte*>(table.data()), table.size() * sizeof(Entry)};
}

// Arguments that are empty are not bound.
struct Launch {
  const Pipeline* pipeline = nullptr;
  const Bindings* bindings = nullptr;
  Bytes params = {};
  Bytes segments = {};  // each table has at most Workspace::maxEntries
  Bytes tasks = {};
  Bytes queries = {};
  Bytes nodes = {};
  MTLSize groups = {1, 1, 1};
  MTLSize threads = {1, 1, 1};
  uint64_t threadgroupBytes = 0;
  uint64_t work = 0;  // see `workOf`
};

struct Context {
  Context(Pipelines& shared, const BackendOptions& options);

  void launch(const Launch& launch);

  Pipelines& pipelines;
  uint64_t wantedThreadgroups;  // attention is split until it has about so many
  Workspace workspace;
  Stream stream;  // last, so that it has waited for running work before the others go
};

}  // namespace metalkv::mtl
