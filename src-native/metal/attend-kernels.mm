#include "metal/attend-kernels.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "metal/attend-check.h"
#include "metal/bindings.h"
#include "metal/sizes.h"

namespace metalkv::mtl {
namespace {

// Short enough that long and short rows of a batch keep the GPU evenly busy.
constexpr uint32_t kMaxStreamPartition = 512;

// A row with more queries is a prefill, unless they are a tree.
constexpr uint32_t kMaxDrafts = 8;

// Of the queries, in 16 KB of threadgroup memory.
constexpr uint32_t kMaxStreamFloats = 4096;
constexpr uint32_t kMaxStreamDim = 256;

// Enough for MLA's 576 values at two strips each. Their scores take at most 18 KB.
constexpr uint32_t kMaxMatrixSimdgroups = 9;

// The values in 16 bytes.
uint32_t burstValuesOf(const Format& plane) { return 128 / bitsOf(plane.dtype); }

// The lanes that hold one head side by side. Four keys' products are summed over at least four.
uint32_t lanesOf(const Format& plane) { return std::bit_ceil(plane.dim / burstValuesOf(plane)); }
uint32_t keyLanesOf(const Format& keys) { return std::max(lanesOf(keys), 4U); }

}  // namespace

uint32_t AttendKernel::threadsFor(uint64_t tokens, uint64_t queryCount) const {
  const uint64_t wanted = std::max(tokens * threadsPerToken, queryCount * threadsPerQuery);
  return static_cast<uint32_t>(std::clamp<uint64_t>(std::bit_ceil(wanted), minThreads, maxThreads));
}

size_t AttendKernels::choose(uint32_t queries, bool isTree) {
  size_t index = queries > kMaxDrafts && !isTree ? kCount - 1 : 0;
  while (queries > limitOf(index) || !build(index)) ++index;
  return index;
}

void AttendKernels::buildAll() {
  for (size_t index = 0; index < kCount; ++index) build(index);
}

// The most queries for which a kernel is chosen.
uint32_t AttendKernels::limitOf(size_t index) const {
  const uint32_t vectors = std::min(gpu::kStreamVectors, kMaxStreamFloats / streamedFloats());
  const uint32_t most = vectors / geometry_.groupSize;
  return std::array<uint32_t, kCount>{std::min(1U, most),
                                      std::min(gpu::kStreamLaneVectors / geometry_.groupSize, most),
                                      most, kMany}[index];
}

// False if there is no such kernel for this geometry and GPU. There always is a last one.
bool AttendKernels::build(size_t index) {
  if (!std::exchange(tried_[index], true)) {
    const bool isLast = index + 1 == kCount;
    const std::optional<AttendKernel> fast = isLast ? matrix() : streaming(limitOf(index));
    if (fast || isLast) kernels_[index] = fast ? *fast : tile();
  }
  return kernels_[index].pipeline != nullptr;
}

// What a vector takes of threadgroup memory: first for its query, and then for its sums.
uint32_t AttendKernels::streamedFloats() const {
  const auto& [keys, values] = geometry_.planes;
  return std::max(keyLanesOf(keys) * burstValuesOf(keys), values.dim);
}

std::optional<AttendKernel> AttendKernels::streaming(uint32_t queries) const {
  if (geometry_.latent || queries == 0) return std::nullopt;
  for (uint32_t index = 0; index < 2; ++index) {
    const Format& plane = geometry_.planes[index];
    if (plane.dim > kMaxStreamDim || !loadsInBursts(index, burstValuesOf(plane)))
      return std::nullopt;
  }
  const auto& [keys, values] = geometry_.planes;
  const uint32_t vectors = queries * geometry_.groupSize;
  const uint32_t crew = vectors > gpu::kStreamLaneVectors ? gpu::kStreamSimdgroups : 1;
  const uint32_t laneVectors =
      std::min(gpu::kStreamLaneVectors, 4 * gpu::kStreamSumQuads / burstValuesOf(values));
  const auto shares = static_cast<uint32_t>(std::bit_ceil(ceilDiv(vectors, laneVectors)));
  const uint32_t slices = std::max(1U, lanesOf(values) * shares / gpu::kShuffleWidth);
  if (keyLanesOf(keys) > gpu::kShuffleWidth || slices > crew) return std::nullopt;

  Constants constants = formatConstants();
  constants[gpu::kVectorsIndex] = vectors;
  constants[gpu::kKeyLanesIndex] = keyLanesOf(keys);
  constants[gpu::kValueLanesIndex] = lanesOf(values) / slices;
  constants[gpu::kValueSharesIndex] = shares;
  constants[gpu::kValueSlicesIndex] = slices;
  constants[gpu::kCrewIndex] = crew;
  return checked("kv_attend_stream", constants,
                 {.queries = queries,
                  .vectors = vectors,
                  .maxPartition = kMaxStreamPartition,
                  .threadgroupBytesPerVector = streamedFloats() * sizeof(float),
                  .minThreads = crew * gpu::kShuffleWidth,
                  .maxThreads = gpu::kStreamSimdgroups * gpu::kShuffleWidth,
                  .threadsPerToken = gpu::kShuffleWidth / gpu::kStreamTokens});
}

std::optional<AttendKernel> AttendKernels::matrix() const {
  if (!loadsInBursts(0, 8) || !loadsInBursts(1, 8)) return std::nullopt;
  const uint64_t first = ceilDiv(geometry_.planes[0].dim, gpu::kStripValues);
  const uint64_t second = ceilDiv(geometry_.planes[1].dim, gpu::kStripValues);
  const uint64_t allStrips = geometry_.latent ? first + second : std::max(first, second);
  const auto strips = static_cast<uint32_t>(ceilDiv(allStrips, kMaxMatrixSimdgroups));
  if (strips > gpu::kMatrixStrips) return std::nullopt;
  const auto simdgroups = static_cast<uint32_t>(ceilDiv(allStrips, strips));
  const uint32_t capacity = gpu::kMatrixStrips / strips * 8;

  Constants constants = formatConstants();
  constants[gpu::kStripsIndex] = strips;
  AttendKernel kernel{
      .threadgroupBytes = uint64_t{simdgroups} * capacity * gpu::kMatrixTokens * sizeof(float),
      .minThreads = simdgroups * gpu::kShuffleWidth,
      .maxThreads = simdgroups * gpu::kShuffleWidth};
  shareVectors(kernel, capacity);
  return checked("kv_attend_matrix", constants, kernel);
}

AttendKernel AttendKernels::tile() const {
  const uint64_t chunks = ceilDiv(geometry_.planes[geometry_.latent ? 0 : 1].dim, gpu::kTileChunk);
  AttendKernel kernel{.threadsPerToken = 1};
  kernel.slices = static_cast<uint32_t>(ceilDiv(chunks, gpu::kMaxValueChunks));

  Constants constants = formatConstants();
  constants[gpu::kValueChunksIndex] = static_cast<uint32_t>(ceilDiv(chunks, kernel.slices));
  kernel.pipeline = &pipelines_.getReducing("kv_attend_tile", constants);

  // A vector takes four threads.
  kernel.threadsPerQuery = 4 * geometry_.groupSize;
  kernel.maxThreads = std::min(4 * gpu::kTileVectors, kernel.pipeline->maxThreads);
  shareVectors(kernel, kernel.maxThreads / 4);
  return kernel;
}

Constants AttendKernels::formatConstants() const {
  const gpu::Plane first = describe(geometry_.planes[0]);
  const gpu::Plane second = describe(geometry_.planes[1]);
  Constants constants{};
  constants[gpu::kFirstTypeIndex] = first.type;
  constants[gpu::kFirstScaleTypeIndex] = first.scaleType;
  constants[gpu::kSecondTypeIndex] = second.type;
  constants[gpu::kSecondScaleTypeIndex] = second.scaleType;
  constants[gpu::kLatentIndex] = geometry_.latent ? 1 : 0;
  return constants;
}

bool AttendKernels::loadsInBursts(uint32_t plane, uint32_t values) const {
  return aligned_ && geometry_.planes[plane].dim % values == 0;
}

// A threadgroup takes `capacity` vectors.
void AttendKernels::shareVectors(AttendKernel& kernel, uint32_t capacity) const {
  kernel.queries = std::max(1U, capacity / geometry_.groupSize);
  kernel.vectors = capacity;
}

// Nothing if this GPU cannot build the kernel, run it, or get right answers from it.
std::optional<AttendKernel> AttendKernels::checked(const char* name, const Constants& constants,
                                                   AttendKernel kernel) const {
  const auto adopt = [&](const Pipeline& pipeline) {
    kernel.pipeline = &pipeline;
    kernel.maxThreads = std::clamp(pipeline.maxThreads, kernel.minThreads, kernel.maxThreads);
  };
  const Pipeline* pipeline =
      pipelines_.getChecked(name, constants, kernel.minThreads, [&](const Pipeline& candidate) {
        adopt(candidate);
        checkAttention(pipelines_, geometry_, kernel);
      });
  if (pipeline == nullptr) return std::nullopt;
  adopt(*pipeline);
  return kernel;
}

}  // namespace metalkv::mtl
