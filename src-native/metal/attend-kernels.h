// The three attention kernels: which of them suits some queries, and how it is dispatched.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "core/ops.h"
#include "metal/pipelines.h"

namespace metalkv::mtl {

// A pipeline, and how it takes its work. A query vector is one head of one query.
struct AttendKernel {
  const Pipeline* pipeline = nullptr;
  uint32_t queries = 1;  // the most in one task
  uint32_t vectors = 1;  // the most in one threadgroup
  uint32_t maxPartition =
      kMaxPosition;     // tokens that a task should have, if there is room to split
  uint32_t slices = 1;  // threadgroups that share the length of a value
  uint64_t threadgroupBytes = 0;
  uint64_t threadgroupBytesPerVector = 0;  // on top of those, for the most in a task

  uint32_t minThreads = gpu::kShuffleWidth;
  uint32_t maxThreads = gpu::kShuffleWidth;
  uint32_t threadsPerToken = 0;
  uint32_t threadsPerQuery = 0;

  // Threadgroups that share the query vectors of a task and KV head.
  uint32_t blocksFor(uint32_t groupSize) const { return (groupSize + vectors - 1) / vectors; }

  // For tasks that have at most so many tokens and queries.
  uint32_t threadsFor(uint64_t tokens, uint64_t queryCount) const;
};

// The kernels for one geometry. Each is built when it is first chosen.
class AttendKernels {
 public:
  // Streaming for one query, for 8 vectors and for 32; and then the kernel for any number.
  static constexpr size_t kCount = 4;
  static constexpr uint32_t kMany = kMaxPosition;

  // The fast kernels need pages that are aligned to 4 bytes.
  AttendKernels(Pipelines& pipelines, const AttendGeometry& geometry, bool aligned)
      : pipelines_(pipelines), geometry_(geometry), aligned_(aligned) {}

  // Gives every query the one kernel.
  AttendKernels(Pipelines& pipelines, const AttendGeometry& geometry, const AttendKernel& only)
      : pipelines_(pipelines), geometry_(geometry) {
    kernels_.back() = only;
    tried_.fill(true);
  }

  // The index of the kernel for so many queries that see the same pages.
  size_t choose(uint32_t queries, bool isTree = false);

  // Builds every kernel that `choose` can give.
  void buildAll();

  const AttendKernel& operator[](size_t index) const { return kernels_[index]; }

 private:
  uint32_t limitOf(size_t index) const;
  bool build(size_t index);

  uint32_t streamedFloats() const;
  std::optional<AttendKernel> streaming(uint32_t queries) const;
  std::optional<AttendKernel> matrix() const;
  AttendKernel tile() const;

  Constants formatConstants() const;
  bool loadsInBursts(uint32_t plane, uint32_t values) const;
  void shareVectors(AttendKernel& kernel, uint32_t capacity) const;
  std::optional<AttendKernel> checked(const char* name, const Constants& constants,
                                      AttendKernel kernel) const;

  Pipelines& pipelines_;
  AttendGeometry geometry_;
  bool aligned_ = true;
  std::array<AttendKernel, kCount> kernels_;
  std::array<bool, kCount> tried_{};
};

}  // namespace metalkv::mtl
