#include "metal/attend-plan.h"

#include <algorithm>
#include <string>

#include "core/error.h"
#include "core/visibility.h"
#include "metal/sizes.h"
#include "metal/tree-table.h"

namespace metalkv::mtl {
namespace {

// Tiles are split until there are about this many threadgroups, but into nothing shorter than this.
constexpr uint64_t kWantedGroups = 128;
constexpr uint64_t kMinPartition = 64;

// Consecutive queries of a batch that go through their tokens together.
struct Tile {
  size_t kernel = 0;
  uint32_t run = gpu::kNone;  // kNone for padding
  Sight sight;
  gpu::AttendTask task{};
};

uint32_t partitionsOf(const gpu::AttendTask& task, uint64_t length) {
  return static_cast<uint32_t>(std::max<uint64_t>(1, ceilDiv(task.end, length)));
}

class Planner {
 public:
  Planner(const AttendOp& op, const std::vector<KeyTable>& tables, const KernelChoice& kernels,
          const Workspace& workspace, const std::function<void(const Round&)>& encode)
      : op_(op),
        tables_(tables),
        kernels_(kernels),
        encode_(encode),
        maxTasks_(workspace.maxEntries<gpu::AttendTask>()),
        maxQueries_(workspace.maxEntries<gpu::Query>()),
        scratchFloats_(workspace.scratchBytes() / sizeof(float)),
        softmaxFloats_(uint64_t{op.out.heads} * gpu::kSoftmaxFloats),
        meanFloats_(uint64_t{op.out.heads} * op.out.dim),
        trees_(op.runs, workspace) {
    if (tables.size() > 1) {
      carriedFloats_ = 2 * softmaxFloats_ + (op.out.dtype == DType::F32 ? 0 : meanFloats_);
    }
    if (carriedFloats_ > scratchFloats_) {
      throw Error("ERR_OUT_OF_MEMORY",
                  "Attention with " + std::to_string(op.out.heads) + " heads needs " +
                      std::to_string(carriedFloats_ * sizeof(float)) +
                      " bytes of scratch memory, but the memory limit leaves " +
                      std::to_string(scratchFloats_ * sizeof(float)));
    }
  }

  void plan() {
    for (uint32_t run = 0; run < op_.runs.size(); ++run) addRun(run);
    forEachPadding(op_.runs, op_.out, [this](uint32_t row, uint32_t column, uint32_t count) {
      addPadding(row, column, count);
    });
    planBatch();
  }

 private:
  uint64_t partialFloats(const gpu::AttendTask& task) const {
    return task.queries * (softmaxFloats_ + meanFloats_);
  }

  uint64_t multiplyAdds(const gpu::AttendTask& task, uint64_t tokens) const {
    return tokens * task.queries * op_.out.heads * (op_.planes[0].dim + op_.out.dim);
  }

  void addRun(uint32_t index) {
    const QueryRun& run = op_.runs[index];
    const Visibility visibility(run, op_.window, op_.sinks);
    const size_t kernel = kernels_.ofRun[index];
    const auto step = static_cast<uint32_t>(std::min<uint64_t>(
        kernels_.shapes[kernel].queries, scratchFloats_ / std::max<uint64_t>(1, carriedFloats_)));
    for (uint32_t first = 0; first < run.count; first += step) {
      const uint32_t count = std::min(step, run.count - first);
      if (!trees_.hasRoomFor(run)) planBatch();
      Tile& tile = addTile(kernel, count);
      const JointSight joint = visibility.jointSightOf(first, first + count);
      tile.run = index;
      tile.sight = joint.any;
      tile.task.tree = trees_.add(run);
      tile.task.commonFirst = joint.all.first;
      tile.task.commonEnd = joint.all.end;
      batchWork_ += multiplyAdds(tile.task, op_.indices ? op_.indices->dim : joint.any.size());
      for (uint32_t query = first; query < first + count; ++query) {
        const Sight sight = visibility.sightOf(query);
        queries_.push_back({run.row, run.column + query, sight.first, sight.end, query,
                            op_.sinkLogits ? gpu::kSinkLogits : gpu::kNone, gpu::kNone,
                            gpu::kNone});
        if (carriedFloats_ > 0) reserveCarry(queries_.back());
      }
    }
  }

  // Padding gets tasks with no tokens, which read nothing and write zeros.
  void addPadding(uint32_t row, uint32_t first, uint32_t count) {
    const size_t kernel = kernels_.shapes.size() - 1;
    for (uint32_t column = first; column < first + count;) {
      const uint32_t size = std::min(kernels_.shapes[kernel].queries, first + count - column);
      addTile(kernel, size);
      for (const uint32_t end = column + size; column < end; ++column) {
        queries_.push_back({row, column, 0, 0, 0, gpu::kNone, gpu::kNone, gpu::kNone});
      }
    }
  }

  // A batch is as many tiles as can go through all their rounds together.
  Tile& addTile(size_t kernel, uint32_t queries) {
    if (batch_.size() == maxTasks_ || queries_.size() + queries > maxQueries_ ||
        carryFloats_ + queries * carriedFloats_ > scratchFloats_ ||
        batchWork_ >= Stream::kMaxMultiplyAdds) {
      planBatch();
    }
    Tile& tile = batch_.emplace_back();
    tile.kernel = kernel;
    tile.task.firstQuery = static_cast<uint32_t>(queries_.size());
    tile.task.queries = queries;
    tile.task.tree.start = gpu::kNone;
    tile.task.partial = gpu::kNone;
    return tile;
  }

  // Two places for the softmax, which rounds write in turn, and the f32 means of a narrower `out`.
  void reserveCarry(gpu::Query& query) {
    query.carry = static_cast<uint32_t>(carryFloats_);
    if (op_.out.dtype != DType::F32) query.means = query.carry + 2 * softmaxFloats_;
    carryFloats_ += carriedFloats_;
  }

  // What this round leaves of a tile's queries is the prior of their next.
  void advanceCarry(const Tile& tile) {
    for (gpu::Query& query : std::span(queries_).subspan(tile.task.firstQuery, tile.task.queries)) {
      if (query.carry == gpu::kNone) continue;
      query.prior = query.carry;
      const bool wasFirstPlace = query.carry % carriedFloats_ == 0;
      query.carry = wasFirstPlace ? query.carry + softmaxFloats_ : query.carry - softmaxFloats_;
    }
  }

  void planBatch() {
    for (const KeyTable& table : tables_) {
      std::vector<Tile> tiles;
      for (Tile tile : batch_) {
        if (tile.run != gpu::kNone) findTokens(table, tile);
        // The first round writes all of `out`. A later one has only to add its own tokens.
        if (tile.task.end > 0 || &table == &tables_.front()) tiles.push_back(tile);
      }
      if (!tiles.empty()) encode_(partition(table, tiles));
      for (const Tile& tile : tiles) advanceCarry(tile);
    }
    batch_.clear();
    queries_.clear();
    trees_.clear();
    carryFloats_ = 0;
    batchWork_ = 0;
  }

  // Gives a tile's task every token of the table that any of its queries sees.
  void findTokens(const KeyTable& table, Tile& tile) const {
    gpu::AttendTask& task = tile.task;
    const SegmentRange segments = table.segmentsOf(tile.run);
    task.firstSegment = segments.first;
    task.segmentCount = segments.count;
    const uint32_t reach = table.tokensBefore(segments, tile.sight.end);
    if (op_.indices) {
      task.end = reach > 0 ? op_.indices->dim : 0;
      return;
    }
    const uint32_t behind = table.tokensBefore(segments, tile.sight.first);
    task.sinkEnd = std::min(behind, table.tokensBefore(segments, tile.sight.sinks));
    task.skip = behind - task.sinkEnd;
    task.end = reach - task.skip;
  }

  bool fits(const std::vector<Tile>& tiles, const std::vector<uint64_t>& lengths) const {
    uint64_t tasks = 0;
    uint64_t floats = carryFloats_;
    for (const Tile& tile : tiles) {
      const uint32_t partitions = partitionsOf(tile.task, lengths[tile.kernel]);
      tasks += partitions;
      if (partitions > 1) floats += partitions * partialFloats(tile.task);
    }
    return tasks <= maxTasks_ && floats <= scratchFloats_;
  }

  // By kernel. Longer partitions need less workspace, and whole tiles none, so some lengths fit.
  std::vector<uint64_t> partitionLengths(const std::vector<Tile>& tiles) const {
    std::vector<uint64_t> lengths(kernels_.shapes.size());
    for (const Tile& tile : tiles) lengths[tile.kernel] += tile.task.end;
    for (size_t kernel = 0; kernel < lengths.size(); ++kernel) {
      const TileShape& shape = kernels_.shapes[kernel];
      const uint64_t even = ceilDiv(lengths[kernel] * shape.groups, kWantedGroups);
      lengths[kernel] =
          std::clamp<uint64_t>(roundUp(even, kMinPartition), kMinPartition, shape.maxPartition);
    }
    while (!fits(tiles, lengths)) {
      for (uint64_t& length : lengths) length *= 2;
    }
    return lengths;
  }

  Round partition(const KeyTable& table, const std::vector<Tile>& tiles) const {
    Round round{
        &table, trees_.bytes(), queries_, std::vector<Dispatch>(kernels_.shapes.size()), {}};
    const std::vector<uint64_t> lengths = partitionLengths(tiles);
    uint64_t nextPartial = carryFloats_;
    for (const Tile& tile : tiles) {
      const gpu::AttendTask& whole = tile.task;
      Dispatch& dispatch = round.dispatches[tile.kernel];
      const uint64_t length = lengths[tile.kernel];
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
        if (task.end > 0 && !op_.indices) narrowSegments(table, task);
        dispatch.longest = std::max(dispatch.longest, task.end - task.begin);
        dispatch.tasks.push_back(task);
      }
      dispatch.multiplyAdds += multiplyAdds(whole, whole.end);
    }
    return round;
  }

  // Leaves the kernel only a few segments to search.
  static void narrowSegments(const KeyTable& table, gpu::AttendTask& task) {
    const auto tokenAt = [&](uint32_t visit) {
      return visit < task.sinkEnd ? visit : visit + task.skip;
    };
    const SegmentRange segments = table.narrow({task.firstSegment, task.segmentCount},
                                               tokenAt(task.begin), tokenAt(task.end - 1));
    task.firstSegment = segments.first;
    task.segmentCount = segments.count;
  }

  const AttendOp& op_;
  const std::vector<KeyTable>& tables_;
  const KernelChoice& kernels_;
  const std::function<void(const Round&)>& encode_;
  size_t maxTasks_;
  size_t maxQueries_;
  uint64_t scratchFloats_;

  // For each query.
  uint64_t softmaxFloats_;
  uint64_t meanFloats_;
  uint64_t carriedFloats_ = 0;

  std::vector<Tile> batch_;
  std::vector<gpu::Query> queries_;
  TreeTable trees_;
  uint64_t carryFloats_ = 0;  // the batch's carries lie first in scratch memory, then partials
  uint64_t batchWork_ = 0;
};

}  // namespace

void planAttention(const AttendOp& op, const std::vector<KeyTable>& tables,
                   const KernelChoice& kernels, const Workspace& workspace,
                   const std::function<void(const Round&)>& encode) {
  Planner(op, tables, kernels, workspace, encode).plan();
}

}  // namespace metalkv::mtl
