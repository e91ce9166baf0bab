// Top-k, for as many queries at a time as have room for their candidates in scratch memory.

#include <algorithm>
#include <bit>
#include <string>
#include <vector>

#include "core/error.h"
#include "core/visibility.h"
#include "metal/encode.h"
#include "metal/key-table.h"
#include "metal/sizes.h"
#include "metal/tree-table.h"

namespace metalkv::mtl {
namespace {

constexpr uint32_t kCandidatesPerThread = 8;
constexpr uint32_t kMaxOrderThreads = 64;

// For a candidate in one step of choosing, which moves it in each stage of a block's sort.
constexpr uint64_t kChooseWork = 1024;

struct Query {
  uint32_t row = 0;
  uint32_t column = 0;
  uint32_t run = 0;
  uint32_t index = 0;  // in its run
  uint32_t end = 0;    // it sees no stored position from here on; 0 for padding
  uint32_t candidates = 0;
};

const Pipeline& scoringPipeline(Pipelines& pipelines, DType keys) {
  Constants constants{};
  constants[gpu::kFirstTypeIndex] = static_cast<uint32_t>(keys);
  return pipelines.getReducing("kv_topk_score", constants);
}

class TopKEncoder {
 public:
  TopKEncoder(Context& context, const TopKOp& op)
      : context_(context), op_(op), trees_(op.runs, context.workspace) {
    Bindings tensors;
    params_.keys = describe(op.keys);
    params_.queries = tensors.describe(op.queries);
    params_.weights = tensors.describe(op.weights);
    params_.out = tensors.describe(op.out);
    tables_ = KeyTable::split(op.segments, tensors, context.workspace);
  }

  void run() {
    const std::vector<Query> queries = listQueries();
    const size_t maxTasks = context_.workspace.maxEntries<gpu::TopKTask>();
    for (size_t first = 0; first < queries.size();) {
      std::vector<gpu::TopKTask> tasks;
      uint32_t used = 0;
      uint64_t work = 0;
      for (size_t next = first; next < queries.size() && tasks.size() < maxTasks; ++next) {
        const Query& query = queries[next];
        const QueryRun& run = op_.runs[query.run];
        if (uint64_t{used} + query.candidates > capacity() || !trees_.hasRoomFor(run)) break;
        work += std::max(
            {workOfScoring(query.candidates), query.candidates * kChooseWork, workOfWriting()});
        if (work > context_.stream.maxWork() && !tasks.empty()) break;
        tasks.push_back(
            {query.row, query.column, trees_.add(run), query.index, 0, 0, used, query.candidates});
        used += query.candidates;
      }
      score(&queries[first], tasks);
      choose(tasks);
      order(tasks);
      first += tasks.size();
      trees_.clear();
    }
  }

 private:
  uint32_t k() const { return op_.out.dim; }
  uint64_t capacity() const { return context_.workspace.scratchBytes() / sizeof(uint64_t); }

  uint64_t workOfScoring(uint64_t tokens) const {
    return tokens * workOf(uint64_t{op_.queries.heads} * op_.queries.dim, op_.keys.tokenBytes());
  }

  uint64_t workOfWriting() const { return workOf(0, k() * (sizeof(uint64_t) + sizeof(int32_t))); }

  // Refuses the operation, before anything is encoded, if one query alone has no room.
  std::vector<Query> listQueries() const {
    std::vector<Query> queries;
    for (uint32_t index = 0; index < op_.runs.size(); ++index) {
      const QueryRun& run = op_.runs[index];
      for (uint32_t i = 0; i < run.count; ++i) {
        const uint32_t end = Visibility(run).jointSightOf(i, i + 1).any.end;
        Query query{run.row, run.column + i, index, i, end, 0};
        for (const KeyTable& table : tables_) {
          query.candidates += table.tokensBefore(table.segmentsOf(index), end);
        }
        if (query.candidates > capacity()) {
          throw Error("ERR_OUT_OF_MEMORY", "Selecting among " + std::to_string(query.candidates) +
                                               " tokens needs " +
                                               std::to_string(query.candidates * sizeof(uint64_t)) +
                                               " bytes of scratch memory, but the device has " +
                                               std::to_string(context_.workspace.scratchBytes()));
        }
        queries.push_back(query);
      }
    }
    forEachPadding(op_.runs, op_.out, [&](uint32_t row, uint32_t column, uint32_t count) {
      for (uint32_t i = 0; i < count; ++i) queries.push_back({.row = row, .column = column + i});
    });
    return queries;
  }

  // Each pass adds the candidates of its own tokens after those of the pass before.
  void score(const Query* queries, std::vector<gpu::TopKTask> tasks) {
    const Pipeline& pipeline = scoringPipeline(context_.pipelines, op_.keys.dtype);
    const uint32_t threads = powerOfTwoFor(uint64_t{4} * op_.queries.heads, gpu::kShuffleWidth,
                                           std::min(4 * gpu::kTileVectors, pipeline.maxThreads));

    for (const KeyTable& table : tables_) {
      uint64_t tokens = 0;
      for (size_t index = 0; index < tasks.size(); ++index) {
        gpu::TopKTask& task = tasks[index];
        const SegmentRange run = table.segmentsOf(queries[index].run);
        task.firstSegment = run.first;
        task.segmentCount = run.count;
        task.count = table.tokensBefore(run, queries[index].end);
        tokens += task.count;
      }
      if (tokens == 0) continue;
      context_.launch({
          .pipeline = &pipeline,
          .bindings = &table.bindings(),
          .params = asBytes(params_),
          .segments = table.bytes(),
          .tasks = asBytes(tasks),
          .nodes = trees_.bytes(),
          .groups = MTLSizeMake(1, ceilDiv(mostCandidates(tasks), gpu::kTileTokens), tasks.size()),
          .threads = MTLSizeMake(threads, 1, 1),
          .work = workOfScoring(tokens),
      });
      for (gpu::TopKTask& task : tasks) task.candidates += task.count;
    }
  }

  // A bitonic sort of whole blocks. Each round joins neighbouring spans, and leaves out what is
  // already known not to be among the best k.
  void choose(const std::vector<gpu::TopKTask>& tasks) {
    const uint64_t blocks = ceilDiv(mostCandidates(tasks), gpu::kSortBlock);
    if (blocks == 0) return;
    const auto wanted = static_cast<uint32_t>(std::bit_ceil(ceilDiv(k(), gpu::kSortBlock)));
    chooseStep(tasks, 1, 1, 0);
    for (uint32_t half = 1; half < blocks; half *= 2) {
      const uint32_t sorted = std::min(half, wanted);  // blocks at the front of either half
      const uint32_t kept = std::min(2 * half, wanted);
      chooseStep(tasks, 2 * half, kept, half | (sorted - 1));
      for (uint32_t apart = sorted / 2; apart > 0; apart /= 2) {
        chooseStep(tasks, 2 * half, kept, apart);
      }
    }
  }

  void chooseStep(const std::vector<gpu::TopKTask>& tasks, uint32_t spanBlocks, uint32_t keptBlocks,
                  uint32_t partnerMask) {
    gpu::TopKParams params = params_;
    params.spanBlocks = spanBlocks;
    params.keptBlocks = keptBlocks;
    params.partnerMask = partnerMask;
    const Pipeline& pipeline = context_.pipelines.get("kv_topk_choose");
    const uint32_t most = mostCandidates(tasks);
    const uint32_t threads = powerOfTwoFor(std::min(most, gpu::kSortBlock) / kCandidatesPerThread,
                                           1, pipeline.maxThreads);
    const uint64_t spans = ceilDiv(most, uint64_t{spanBlocks} * gpu::kSortBlock);
    const uint64_t candidates = tasks.back().candidates + tasks.back().count;
    context_.launch({
        .pipeline = &pipeline,
        .params = asBytes(params),
        .tasks = asBytes(tasks),
        .groups = MTLSizeMake(spans * keptBlocks, tasks.size(), 1),
        .threads = MTLSizeMake(threads, 1, 1),
        .work = candidates * kChooseWork * keptBlocks / spanBlocks,
    });
  }

  void order(const std::vector<gpu::TopKTask>& tasks) {
    const Pipeline& pipeline = context_.pipelines.get("kv_topk_order");
    const uint32_t threads = powerOfTwoFor(k(), 1, std::min(kMaxOrderThreads, pipeline.maxThreads));
    context_.launch({
        .pipeline = &pipeline,
        .bindings = &tables_.front().bindings(),
        .params = asBytes(params_),
        .tasks = asBytes(tasks),
        .groups = MTLSizeMake(ceilDiv(k(), threads), tasks.size(), 1),
        .threads = MTLSizeMake(threads, 1, 1),
        .work = workOfWriting() * tasks.size(),
    });
  }

  static uint32_t mostCandidates(const std::vector<gpu::TopKTask>& tasks) {
    uint32_t most = 0;
    for (const gpu::TopKTask& task : tasks) most = std::max(most, task.count);
    return most;
  }

  Context& context_;
  const TopKOp& op_;
  TreeTable trees_;
  gpu::TopKParams params_{};
  std::vector<KeyTable> tables_;
};

}  // namespace

void encode(Context& context, const TopKOp& op) { TopKEncoder(context, op).run(); }

void prepareTopK(Pipelines& pipelines, DType keys) {
  scoringPipeline(pipelines, keys);
  for (const char* kernel : {"kv_topk_choose", "kv_topk_order"}) pipelines.get(kernel);
}

}  // namespace metalkv::mtl
