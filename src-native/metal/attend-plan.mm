#include "metal/attend-plan.h"

#include <algorithm>
#include <string>

#include "core/error.h"
#include "metal/sizes.h"

namespace metalkv::mtl {
namespace {

// Rows are split until there are about this many threadgroups, but into nothing shorter than this.
constexpr uint64_t kWantedGroups = 128;
constexpr uint64_t kMinPartition = 64;

struct Tile {
  gpu::AttendTask task{};  // its queries, and its prior for the next pass
  bool padding = false;
  uint32_t carry = gpu::kNone;  // two places in scratch memory, which passes write in turn
};

uint32_t partitionsOf(const gpu::AttendTask& task, uint64_t length) {
  return static_cast<uint32_t>(std::max<uint64_t>(1, ceilDiv(task.end, length)));
}

class Planner {
 public:
  Planner(const AttendOp& op, const std::vector<KeyTable>& tables, TileShape shape,
          const Workspace& workspace)
      : op_(op),
        tables_(tables),
        shape_(shape),
        maxTasks_(workspace.maxEntries<gpu::AttendTask>()),
        scratchFloats_(workspace.scratchBytes() / sizeof(float)) {}

  std::vector<Round> plan() {
    for (uint32_t row = 0; row < op_.runs.size(); ++row) {
      const QueryRun& run = op_.runs[row];
      const uint32_t first = run.count > 0 ? run.column : 0;
      addTiles(row, 0, first, true);
      addTiles(row, first, first + run.count, false);
      addTiles(row, first + run.count, op_.out.columns, true);
    }
    planBatch();
    return std::move(rounds_);
  }

 private:
  uint32_t softmaxFloats(const gpu::AttendTask& task) const {
    return task.queries * op_.out.heads * gpu::kSoftmaxFloats;
  }

  uint64_t partialFloats(const gpu::AttendTask& task) const {
    return uint64_t{task.queries} * op_.out.heads * (gpu::kSoftmaxFloats + op_.out.dim);
  }

  uint64_t multiplyAdds(const gpu::AttendTask& task, uint64_t tokens) const {
    return tokens * task.queries * op_.out.heads * (op_.planes[0].dim + op_.out.dim);
  }

  // Padding gets tasks with no tokens, which read nothing and write zeros.
  void addTiles(uint32_t row, uint32_t begin, uint32_t end, bool padding) {
    for (uint32_t column = begin; column < end; column += shape_.queries) {
      Tile tile;
      tile.padding = padding;
      tile.task.row = row;
      tile.task.column = column;
      tile.task.position = padding ? 0 : op_.runs[row].position + (column - begin);
      tile.task.queries = std::min(shape_.queries, end - column);
      tile.task.partial = gpu::kNone;
      tile.task.prior = op_.sinkLogits && !padding ? gpu::kSinkLogits : gpu::kNone;
      tile.task.carry = gpu::kNone;
      addToBatch(tile);
    }
  }

  // A batch is as many tiles as can go through all the passes together.
  void addToBatch(Tile tile) {
    const uint64_t carried = tables_.size() > 1 ? uint64_t{2} * softmaxFloats(tile.task) : 0;
    if (carried > scratchFloats_) {
      throw Error("ERR_OUT_OF_MEMORY",
                  "Attention with " + std::to_string(op_.out.heads) + " heads needs " +
                      std::to_string(carried * sizeof(float)) + " bytes of scratch memory, but " +
                      "the memory limit leaves " + std::to_string(scratchFloats_ * sizeof(float)));
    }
    if (batch_.size() == maxTasks_ || carryFloats_ + carried > scratchFloats_ ||
        batchWork_ >= Stream::kMaxMultiplyAdds) {
      planBatch();
    }
    if (carried > 0) tile.carry = static_cast<uint32_t>(carryFloats_);
    carryFloats_ += carried;
    batchWork_ += multiplyAdds(tile.task, mostTokensSeen(tile.task));
    batch_.push_back(tile);
  }

  uint64_t mostTokensSeen(const gpu::AttendTask& task) const {
    if (op_.indices) return op_.indices->dim;
    const uint64_t reach = op_.window > 0 ? uint64_t{op_.window} + op_.sinks : kMaxPosition;
    return std::min<uint64_t>(task.position, reach) + task.queries;
  }

  void planBatch() {
    for (const KeyTable& table : tables_) {
      std::vector<gpu::AttendTask> wholes;
      for (Tile& tile : batch_) {
        gpu::AttendTask task = tile.task;
        if (!tile.padding) findTokens(table, task);
        // The first pass writes all of `out`. A later one has only to add its own tokens.
        if (task.end == 0 && &table != &tables_.front()) continue;
        if (tile.carry != gpu::kNone) {
          task.carry = task.prior == tile.carry ? tile.carry + softmaxFloats(task) : tile.carry;
          tile.task.prior = task.carry;
        }
        wholes.push_back(task);
      }
      if (!wholes.empty()) rounds_.push_back(partition(table, wholes));
    }
    batch_.clear();
    carryFloats_ = 0;
    batchWork_ = 0;
  }

  // Gives a task every token of the table that any of its queries sees.
  void findTokens(const KeyTable& table, gpu::AttendTask& task) const {
    const SpanRange row = table.spansOf(task.row);
    task.firstSpan = row.first;
    task.spanCount = row.count;
    const uint32_t causal = table.tokensBefore(row, uint64_t{task.position} + task.queries);
    if (op_.indices) {
      task.end = causal > 0 ? op_.indices->dim : 0;
      return;
    }
    if (op_.window > 0 && task.position >= op_.window) {
      const uint32_t behind = table.tokensBefore(row, task.position - op_.window + 1);
      task.sinkEnd = std::min(behind, table.tokensBefore(row, op_.sinks));
      task.skip = behind - task.sinkEnd;
    }
    task.end = causal - task.skip;
  }

  bool fits(const std::vector<gpu::AttendTask>& wholes, uint64_t length) const {
    uint64_t tasks = 0;
    uint64_t floats = carryFloats_;
    for (const gpu::AttendTask& whole : wholes) {
      const uint32_t partitions = partitionsOf(whole, length);
      tasks += partitions;
      if (partitions > 1) floats += partitions * partialFloats(whole);
    }
    return tasks <= maxTasks_ && floats <= scratchFloats_;
  }

  // Longer partitions need less workspace, and whole tiles need none, so some length always fits.
  uint64_t partitionLength(const std::vector<gpu::AttendTask>& wholes) const {
    uint64_t tokens = 0;
    for (const gpu::AttendTask& whole : wholes) tokens += whole.end;
    const uint64_t even = roundUp(ceilDiv(tokens * shape_.groups, kWantedGroups), kMinPartition);
    uint64_t length = std::clamp<uint64_t>(even, kMinPartition, shape_.maxPartition);
    while (!fits(wholes, length)) length *= 2;
    return length;
  }

  Round partition(const KeyTable& table, const std::vector<gpu::AttendTask>& wholes) const {
    Round round;
    round.table = &table;
    const uint64_t length = partitionLength(wholes);
    uint64_t nextPartial = carryFloats_;
    for (const gpu::AttendTask& whole : wholes) {
      const uint32_t partitions = partitionsOf(whole, length);
      if (partitions > 1) {
        round.merges.push_back(whole);
        round.merges.back().partial = static_cast<uint32_t>(nextPartial);
        round.merges.back().partitions = partitions;
      }
      for (uint32_t index = 0; index < partitions; ++index) {
        gpu::AttendTask task = whole;
        task.begin = static_cast<uint32_t>(index * length);
        task.end = static_cast<uint32_t>(std::min<uint64_t>(task.begin + length, whole.end));
        if (partitions > 1) {
          task.partial = static_cast<uint32_t>(nextPartial);
          nextPartial += partialFloats(whole);
        }
        if (task.end > 0 && !op_.indices) narrowSpans(table, task);
        round.longest = std::max(round.longest, task.end - task.begin);
        round.tasks.push_back(task);
      }
      round.multiplyAdds += multiplyAdds(whole, whole.end);
    }
    return round;
  }

  // Leaves the kernel only a few spans to search.
  static void narrowSpans(const KeyTable& table, gpu::AttendTask& task) {
    const auto tokenAt = [&](uint32_t visit) {
      return visit < task.sinkEnd ? visit : visit + task.skip;
    };
    const SpanRange spans =
        table.narrow({task.firstSpan, task.spanCount}, tokenAt(task.begin), tokenAt(task.end - 1));
    task.firstSpan = spans.first;
    task.spanCount = spans.count;
  }

  const AttendOp& op_;
  const std::vector<KeyTable>& tables_;
  TileShape shape_;
  size_t maxTasks_;
  uint64_t scratchFloats_;

  std::vector<Tile> batch_;
  uint64_t carryFloats_ = 0;  // the batch's carries lie first in scratch memory, then partials
  uint64_t batchWork_ = 0;
  std::vector<Round> rounds_;
};

}  // namespace

std::vector<Round> planAttention(const AttendOp& op, const std::vector<KeyTable>& tables,
                                 TileShape shape, const Workspace& workspace) {
  return Planner(op, tables, shape, workspace).plan();
}

}  // namespace metalkv::mtl
