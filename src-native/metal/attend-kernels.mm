#include "metal/attend-kernels.h"

#include <algorithm>
#include <bit>

#include "metal/attend-check.h"
#include "metal/bindings.h"
#include "metal/sizes.h"

namespace metalkv::mtl {
namespace {

// Short enough that long and short rows of a batch keep the GPU evenly busy.
constexpr uint32_t kMaxStreamPartition = 512;

// Its queries then fit 8 KB of threadgroup memory.
constexpr uint32_t kMaxStreamDim = 256;

// Enough for MLA's 576 values at two strips each. Their scores take at most 18 KB.
constexpr uint32_t kMaxMatrixSimdgroups = 9;

// The values in 16 bytes.
uint32_t burstValuesOf(const Format& plane) { return 128 / bitsOf(plane.dtype); }

}  // namespace

uint32_t AttendKernel::threadsFor(uint64_t tokens, uint64_t queryCount) const {
  const uint64_t wanted = std::max(tokens * threadsPerToken, queryCount * threadsPerQuery);
  return static_cast<uint32_t>(std::clamp<uint64_t>(std::bit_ceil(wanted), minThreads, maxThreads));
}

size_t AttendKernels::choose(uint32_t queries) {
  const std::array<uint32_t, kCount> limits{1, gpu::kStreamVectors / geometry_.groupSize, kMany};
  for (size_t index = 0;; ++index) {
    if (queries > limits[index]) continue;
    if (!tried_[index]) {
      tried_[index] = true;
      const bool isLast = index + 1 == kCount;
      const std::optional<AttendKernel> fast = isLast ? matrix() : streaming(limits[index]);
      if (fast || isLast) kernels_[index] = fast ? *fast : tile();
    }
    if (kernels_[index].pipeline != nullptr) return index;
  }
}

std::optional<AttendKernel> AttendKernels::streaming(uint32_t queries) const {
  const uint64_t vectors = uint64_t{queries} * geometry_.groupSize;
  if (geometry_.latent || vectors > gpu::kStreamVectors) return std::nullopt;
  std::array<uint32_t, 2> lanes{};
  for (uint32_t index = 0; index < 2; ++index) {
    const Format& plane = geometry_.planes[index];
    if (plane.dim > kMaxStreamDim || !loadsInBursts(index, burstValuesOf(plane)))
      return std::nullopt;
    lanes[index] = std::bit_ceil(plane.dim / burstValuesOf(plane));
  }
  const auto& [keys, values] = geometry_.planes;
  const uint32_t keyLanes = std::max(lanes[0], 4U);
  const uint64_t laneVectors = 4 * gpu::kStreamSumQuads / burstValuesOf(values);
  const auto shares = static_cast<uint32_t>(std::bit_ceil(ceilDiv(vectors, laneVectors)));
  if (std::max(keyLanes, lanes[1] * shares) > gpu::kShuffleWidth) return std::nullopt;

  Constants constants = formatConstants();
  constants[gpu::kVectorsIndex] = static_cast<uint32_t>(vectors);
  constants[gpu::kKeyLanesIndex] = keyLanes;
  constants[gpu::kValueLanesIndex] = lanes[1];
  constants[gpu::kValueSharesIndex] = shares;
  const uint32_t floats = std::max(keyLanes * burstValuesOf(keys), values.dim);
  return checked("kv_attend_stream", constants,
                 {.queries = queries,
                  .vectors = gpu::kStreamVectors,
                  .maxPartition = kMaxStreamPartition,
                  .threadgroupBytes = vectors * floats * sizeof(float),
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
    kernel.maxThreads = std::min(kernel.maxThreads, pipeline.maxThreads);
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
