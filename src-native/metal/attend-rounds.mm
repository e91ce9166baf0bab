#include "metal/attend-rounds.h"

#include <algorithm>
#include <bit>
#include <span>

#include "metal/sizes.h"

namespace metalkv::mtl {
namespace {

constexpr uint64_t kMinPartition = uint64_t{gpu::kStreamSimdgroups} * gpu::kStreamTokens;

// How one round cuts its tiles.
struct Cut {
  std::array<uint64_t, AttendKernels::kCount> lengths{};  // of a partition, by kernel
  uint64_t reach = kMaxWalk;                              // the most tokens that it takes of a tile

  uint32_t tokensOf(const Tile& tile) const {
    return static_cast<uint32_t>(std::min<uint64_t>(tile.task.end - tile.task.begin, reach));
  }

  uint32_t partitionsOf(const Tile& tile) const {
    return std::max<uint32_t>(1, ceilDiv(tokensOf(tile), lengths[tile.kernel]));
  }
};

class Cutter {
 public:
  Cutter(const AttendOp& op, Batch& batch, const AttendKernels& kernels, const Context& context)
      : op_(op), batch_(batch), kernels_(kernels), context_(context), costs_(op) {}

  // Takes the tiles through their tokens in one table.
  void plan(const std::vector<Tile>& all, const KeyTable& table, bool isFirstTable,
            const std::function<void(const Round&)>& encode) {
    std::vector<Tile> tiles;
    for (Tile tile : all) {
      if (tile.run != gpu::kNone) findTokens(table, tile);
      // A query's first round writes its result. A later one has only to add its own tokens.
      if (tile.task.end > 0 || (isFirstTable && tile.isFirst)) tiles.push_back(tile);
    }
    while (!tiles.empty()) {
      const Cut cut = cutOf(tiles);
      encode(roundOf(table, tiles, cut));
      for (Tile& tile : tiles) {
        tile.task.begin += cut.tokensOf(tile);
        advanceCarries(tile);
      }
      std::erase_if(tiles, [](const Tile& tile) { return tile.task.begin == tile.task.end; });
    }
  }

 private:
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

  // What this round leaves of a tile's queries is the prior of their next.
  void advanceCarries(const Tile& tile) {
    const auto queries = std::span(batch_.queries).subspan(tile.task.firstQuery, tile.task.queries);
    for (gpu::Query& query : queries) {
      if (query.carry == gpu::kNone) continue;
      query.prior = query.carry;
      const bool wasFirstPlace = query.carry % batch_.floatsPerCarry == 0;
      query.carry =
          wasFirstPlace ? query.carry + costs_.softmaxFloats : query.carry - costs_.softmaxFloats;
    }
  }

  uint64_t partialFloats(const Tile& tile) const {
    return tile.task.queries * (costs_.softmaxFloats + costs_.meanFloats);
  }

  uint64_t workOf(const std::vector<Tile>& tiles, const Cut& cut) const {
    uint64_t work = 0;
    for (const Tile& tile : tiles) work += costs_.workOf(tile.task.queries, cut.tokensOf(tile));
    return work;
  }

  bool fitsWorkspace(const std::vector<Tile>& tiles, const Cut& cut) const {
    uint64_t tasks = 0;
    uint64_t floats = batch_.carryFloats;
    for (const Tile& tile : tiles) {
      const uint32_t partitions = cut.partitionsOf(tile);
      tasks += partitions;
      if (partitions > 1) floats += partitions * partialFloats(tile);
    }
    return tasks <= context_.workspace.maxEntries<gpu::AttendTask>() &&
           floats * sizeof(float) <= context_.workspace.scratchBytes();
  }

  // A batch is made so that one partition of kMaxWalk tokens for each tile always fits.
  Cut cutOf(const std::vector<Tile>& tiles) const {
    Cut cut;
    for (const Tile& tile : tiles) {
      cut.reach = std::max(cut.reach, std::bit_ceil<uint64_t>(tile.task.end - tile.task.begin));
    }
    while (cut.reach > kMaxWalk && workOf(tiles, cut) > context_.stream.maxWork()) cut.reach /= 2;

    std::array<uint64_t, AttendKernels::kCount> tokens{};
    for (const Tile& tile : tiles) tokens[tile.kernel] += cut.tokensOf(tile);
    for (size_t index = 0; index < tokens.size(); ++index) {
      const AttendKernel& kernel = kernels_[index];
      const uint64_t groups = uint64_t{op_.planes[0].heads} *
                              kernel.blocksFor(op_.out.heads / op_.planes[0].heads) * kernel.slices;
      const uint64_t even = ceilDiv(tokens[index] * groups, context_.wantedThreadgroups);
      cut.lengths[index] = std::clamp<uint64_t>(roundUp(even, kMinPartition), kMinPartition,
                                                std::min(kernel.maxPartition, kMaxWalk));
    }

    while (!fitsWorkspace(tiles, cut)) {
      if (*std::min_element(cut.lengths.begin(), cut.lengths.end()) == kMaxWalk) cut.reach /= 2;
      for (uint64_t& length : cut.lengths) length = std::min<uint64_t>(2 * length, kMaxWalk);
    }
    return cut;
  }

  Round roundOf(const KeyTable& table, const std::vector<Tile>& tiles, const Cut& cut) const {
    Round round{&table};
    uint64_t nextPartial = batch_.carryFloats;
    for (const Tile& tile : tiles) {
      const uint32_t partitions = cut.partitionsOf(tile);
      const uint32_t end = tile.task.begin + cut.tokensOf(tile);
      if (partitions > 1) {
        gpu::AttendTask merge = tile.task;
        merge.partial = static_cast<uint32_t>(nextPartial);
        merge.partitions = partitions;
        add(round.merge, merge, mtl::workOf(0, partitions * partialFloats(tile) * sizeof(float)));
      }
      for (uint32_t index = 0; index < partitions; ++index) {
        gpu::AttendTask task = tile.task;
        task.begin += index * cut.lengths[tile.kernel];
        task.end =
            static_cast<uint32_t>(std::min<uint64_t>(task.begin + cut.lengths[tile.kernel], end));
        if (partitions > 1) {
          task.partial = static_cast<uint32_t>(nextPartial);
          nextPartial += partialFloats(tile);
        }
        if (task.end > 0 && !op_.indices) narrowSegments(table, task);
        add(round.dispatches[tile.kernel], task,
            costs_.workOf(task.queries, task.end - task.begin));
      }
    }
    return round;
  }

  static void add(Dispatch& dispatch, const gpu::AttendTask& task, uint64_t work) {
    dispatch.tasks.push_back(task);
    dispatch.tokens = std::max(dispatch.tokens, task.end - task.begin);
    dispatch.queries = std::max(dispatch.queries, task.queries);
    dispatch.work += work;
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
  Batch& batch_;
  const AttendKernels& kernels_;
  const Context& context_;
  QueryCosts costs_;
};

}  // namespace

void planRounds(const Part& part, const Stage& stage, Batch& batch, const Context& context,
                const std::function<void(const Round&)>& encode) {
  Cutter cutter(part.op, batch, part.kernels, context);
  const auto plan = [&](const std::vector<Tile>& tiles) {
    for (const KeyTable& table : part.tables) {
      cutter.plan(tiles, table, &table == &part.tables.front(), encode);
    }
  };
  std::for_each(stage.prefixes.begin(), stage.prefixes.end(), plan);
  plan(stage.tiles);
}

}  // namespace metalkv::mtl
