#include "metal/attend-check.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "core/error.h"
#include "cpu/host.h"
#include "metal/buffer.h"
#include "metal/encode.h"
#include "metal/sizes.h"

namespace metalkv::mtl {
namespace {

// More than one block of tokens, SIMD group and matrix of vectors, and no whole number of any.
constexpr uint32_t kTokens = 35;
constexpr uint32_t kVectors = 9;

constexpr float kTolerance = 1e-4F;

// Tensors of random floats, and pages, in shared memory.
class Operands {
 public:
  explicit Operands(id<MTLDevice> device) : device_(device) {}

  Buffer* allocate(uint64_t bytes) {
    id<MTLBuffer> buffer = [device_ newBufferWithLength:bytes options:MTLResourceStorageModeShared];
    if (buffer == nil) throw Error("ERR_DEVICE", "there was no memory to check it");
    return buffers_.emplace_back(std::make_unique<MetalBuffer>(buffer, bytes)).get();
  }

  Dense tensor(uint32_t columns, uint32_t heads, uint32_t dim) {
    Dense dense{.rows = 1, .columns = columns, .heads = heads, .dim = dim};
    dense.buffer = allocate(dense.bytes());
    std::uniform_real_distribution<float> value(-1, 1);
    for (float& element : floatsOf(dense)) element = value(random_);
    return dense;
  }

  static std::span<float> floatsOf(const Dense& dense) {
    return {reinterpret_cast<float*>(dense.data()), dense.bytes() / sizeof(float)};
  }

 private:
  id<MTLDevice> device_;
  std::vector<std::unique_ptr<Buffer>> buffers_;
  std::minstd_rand random_;  // NOLINT(cert-msc32-c,cert-msc51-cpp): the same values every time
};

AttendOp sampleOf(const AttendGeometry& geometry, uint32_t queries, Operands& operands) {
  const auto& planes = geometry.planes;
  Segment segment{.offsets = {0, kTokens * planes[0].tokenBytes()}, .count = kTokens};
  segment.buffer = operands.allocate(segment.offsets[1] + kTokens * planes[1].tokenBytes());
  WriteOp write{.planes = {}, .segments = {segment}, .ring = {}};
  for (const Format& plane : planes) {
    write.planes.push_back({plane, operands.tensor(kTokens, 1, plane.dim)});
  }
  cpu::write(write);

  AttendOp op;
  op.planes = {planes[0], planes[1]};
  op.valuePlane = geometry.latent ? 0 : 1;
  for (size_t plane = 0; plane < (geometry.latent ? 2 : 1); ++plane) {
    op.queries.push_back(operands.tensor(queries, geometry.groupSize, planes[plane].dim));
  }
  op.segments = {segment};
  op.runs = {{.count = queries, .position = kTokens - queries}};
  op.out = operands.tensor(queries, geometry.groupSize, planes[op.valuePlane].dim);
  op.scale = 4 / std::sqrt(static_cast<float>(planes[0].dim));
  return op;
}

}  // namespace

void checkAttention(Pipelines& pipelines, AttendGeometry geometry, const AttendKernel& kernel) {
  for (Format& plane : geometry.planes) {
    plane.heads = 1;
    plane.rotated = false;  // other kernels see to that
  }
  geometry.groupSize = std::min(geometry.groupSize, kVectors);
  const auto queries = static_cast<uint32_t>(
      std::min<uint64_t>(kernel.queries, ceilDiv(kVectors, geometry.groupSize)));

  Operands operands(pipelines.device());
  const AttendOp op = sampleOf(geometry, queries, operands);
  const std::span<float> actual = Operands::floatsOf(op.out);
  cpu::attend(op);
  const std::vector<float> expected(actual.begin(), actual.end());
  std::fill(actual.begin(), actual.end(), NAN);

  Context context(pipelines, {.workspaceBytes = Workspace::kMinBytes});
  AttendKernels only(pipelines, geometry, kernel);
  encode(context, op, only);
  context.stream.finish(context.stream.latest());
  for (size_t i = 0; i < expected.size(); ++i) {
    if (std::fabs(actual[i] - expected[i]) <= kTolerance) continue;
    throw Error("ERR_DEVICE", "it gave " + std::to_string(actual[i]) + " where " +
                                  std::to_string(expected[i]) + " is right");
  }
}

}  // namespace metalkv::mtl
