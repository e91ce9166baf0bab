#include "metal/context.h"

#include <cstring>

#include "metal/sizes.h"

namespace metalkv::mtl {
namespace {

uint64_t tableBytesFor(Bytes table) {
  if (table.size() <= Workspace::kMaxInlineBytes) return 0;
  return roundUp(table.size(), Workspace::kAlignment);
}

// Metal does not tell the number of a GPU's cores, but the name of Apple's chips tells their class.
uint64_t threadgroupsToFill(const std::string& name) {
  const auto isOf = [&](const char* size) { return name.find(size) != std::string::npos; };
  if (isOf(" Max") || isOf(" Ultra")) return 512;
  return isOf(" Pro") ? 256 : 128;
}

}  // namespace

Context::Context(Pipelines& shared, const BackendOptions& options)
    : pipelines(shared),
      wantedThreadgroups(threadgroupsToFill(toString(shared.device().name))),
      workspace(shared.device(), options.workspaceBytes),
      stream(shared.device(), options.commandBufferWork) {}

void Context::launch(const Launch& launch) {
  stream.admit(1, launch.work);

  // Room for all tables comes first, because taking it may commit the open command buffer.
  const uint64_t tableBytes = tableBytesFor(launch.segments) + tableBytesFor(launch.tasks) +
                              tableBytesFor(launch.queries) + tableBytesFor(launch.nodes);
  uint64_t tableOffset = tableBytes > 0 ? workspace.lease(stream, tableBytes) : 0;

  id<MTLComputeCommandEncoder> encoder = stream.computeEncoder();
  const auto bind = [&](Bytes bytes, uint32_t index) {
    if (tableBytesFor(bytes) > 0) {
      std::memcpy(static_cast<std::byte*>(workspace.tables().contents) + tableOffset, bytes.data(),
                  bytes.size());
      stream.bindBuffer(index, (__bridge void*)workspace.tables(), tableOffset);
      tableOffset += tableBytesFor(bytes);
    } else if (!bytes.empty()) {
      stream.bindBytes(index, bytes);
    }
  };

  [encoder setComputePipelineState:launch.pipeline->state];
  bind(launch.params, gpu::kParamsIndex);
  bind(launch.segments, gpu::kSegmentsIndex);
  bind(launch.tasks, gpu::kTasksIndex);
  bind(launch.queries, gpu::kQueriesIndex);
  bind(launch.nodes, gpu::kNodesIndex);
  stream.bindBuffer(gpu::kScratchIndex, (__bridge void*)workspace.scratch());
  if (launch.bindings != nullptr) {
    for (uint32_t slot = 0; slot < gpu::kSlots; ++slot) {
      const bool used = slot < launch.bindings->count();
      stream.bindBuffer(slot, used ? launch.bindings->handleIn(slot)
                                   : (__bridge void*)workspace.placeholder(slot));
    }
  }
  [encoder setThreadgroupMemoryLength:launch.threadgroupBytes atIndex:0];
  [encoder dispatchThreadgroups:launch.groups threadsPerThreadgroup:launch.threads];
}

}  // namespace metalkv::mtl
