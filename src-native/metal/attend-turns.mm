#include "metal/attend-turns.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <vector>

#include "metal/sizes.h"

namespace metalkv::mtl {
namespace {

constexpr uint32_t kMaxThreads = 128;

// The fraction of a full turn that a pair makes for each position, times 2^64.
uint64_t rateOf(double frequency) {
  const double turns = std::remainder(frequency / (2 * std::numbers::pi), 1);
  return 2 * static_cast<uint64_t>(std::llround(std::ldexp(turns, 63)));
}

void launch(Context& context, const char* kernel, const Dense& vectors, gpu::TurnParams params,
            Bytes rates, const Batch& batch) {
  const Pipeline& pipeline = context.pipelines.get(kernel);
  Bindings bindings;
  params.vectors = bindings.describe(vectors);
  const uint32_t threads =
      powerOfTwoFor(vectors.dim / 4, 1, std::min(kMaxThreads, pipeline.maxThreads));
  const uint64_t bytes = vectors.dim * sizeof(float);
  context.launch({
      .pipeline = &pipeline,
      .bindings = &bindings,
      .params = asBytes(params),
      .tasks = rates,
      .queries = asBytes(batch.queries),
      .groups = MTLSizeMake(vectors.heads, batch.queries.size(), 1),
      .threads = MTLSizeMake(threads, 1, 1),
      .threadgroupBytes = roundUp(bytes, 16),
      .work = workOf(0, 2 * bytes * vectors.heads * batch.queries.size()),
  });
}

}  // namespace

void encodeTurnOfQueries(Context& context, const AttendOp& part, const Batch& batch) {
  gpu::TurnParams params{};
  if (part.planes[0].rotated) params.block = part.planes[0].rotationBlock();
  std::vector<uint64_t> rates(1);  // the argument must be bound, even with no RoPE
  if (const auto& rope = part.sinkRope) {
    params.pairs = rope->pairs();
    params.firstValue = rope->firstOf(0);
    params.pairStride = rope->firstOf(1) - rope->firstOf(0);
    params.pairGap = rope->secondOf(0) - rope->firstOf(0);
    rates.resize(rope->pairs());
    std::transform(rope->frequencies.begin(), rope->frequencies.end(), rates.begin(), rateOf);
  }
  launch(context, "kv_turn_queries", part.queries[0], params, asBytes(rates), batch);
}

void encodeTurnOfResults(Context& context, const AttendOp& part, const Batch& batch) {
  gpu::TurnParams params{};
  params.block = part.planes[1].rotationBlock();
  launch(context, "kv_turn_results", part.out, params, {}, batch);
}

}  // namespace metalkv::mtl
