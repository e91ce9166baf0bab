// Top-k, for as many queries at a time as have room for their candidates in scratch memory.

#include <algorithm>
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

constexpr uint32_t kMaxChooseThreads = 512;
constexpr uint32_t kCandidatesPerThread = 16;
constexpr uint32_t kMaxOrderThreads = 64;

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
    params_ = {describe(op.keys), tensors.describe(op.queries), tensors.describe(op.weights),
               tensors.describe(op.out)};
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
        if (used + roomFor(query) > capacity() || !trees_.hasRoomFor(run)) break;
        work += std::max(workOfScoring(query.candidates), uint64_t{k()} * k());
        if (work > context_.stream.maxWork() && !tasks.empty()) break;
        const uint32_t chosen = query.candidates > k() ? used + query.candidates : used;
        tasks.push_back({query.row, query.column, trees_.add(run), query.index, 0, 0, used,
                         query.candidates, chosen});
        used += static_cast<uint32_t>(roomFor(query));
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

  uint64_t roomFor(const Query& query) const {
    return uint64_t{query.candidates} + (query.candidates > k() ? k() : 0);
  }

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
        if (roomFor(query) > capacity()) {
          throw Error("ERR_OUT_OF_MEMORY", "Selecting among " + std::to_string(query.candidates) +
                                               " tokens needs " +
                                               std::to_string(roomFor(query) * sizeof(uint64_t)) +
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
                                           std::min(gpu::kMaxLanes, pipeline.maxThreads));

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

  void choose(const std::vector<gpu::TopKTask>& tasks) {
    const uint32_t most = mostCandidates(tasks);
    if (most <= k()) return;
    const Pipeline& pipeline = context_.pipelines.get("kv_topk_choose");
    const uint32_t threads = powerOfTwoFor(most / kCandidatesPerThread, 1,
                                           std::min(kMaxChooseThreads, pipeline.maxThreads));
    context_.launch({
        .pipeline = &pipeline,
        .params = asBytes(params_),
        .tasks = asBytes(tasks),
        .groups = MTLSizeMake(1, tasks.size(), 1),
        .threads = MTLSizeMake(threads, 1, 1),
    });
  }

  void order(const std::vector<gpu::TopKTask>& tasks) {
    const Pipeline& pipeline = context_.pipelines.get("kv_topk_order");
    const uint32_t threads = powerOfTwoFor(k(), 1, std::min(kMaxOrderThreads, pipeline.maxThreads));
    const uint64_t chosen = std::min(k(), mostCandidates(tasks));
    context_.launch({
        .pipeline = &pipeline,
        .bindings = &tables_.front().bindings(),
        .params = asBytes(params_),
        .tasks = asBytes(tasks),
        .groups = MTLSizeMake(ceilDiv(k(), threads), tasks.size(), 1),
        .threads = MTLSizeMake(threads, 1, 1),
        .work = chosen * chosen * tasks.size(),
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
