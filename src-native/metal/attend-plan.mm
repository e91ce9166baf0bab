#include "metal/attend-plan.h"

#include <algorithm>
#include <string>

#include "core/error.h"
#include "core/shared-prefixes.h"
#include "metal/sizes.h"
#include "metal/tree-table.h"

namespace metalkv::mtl {
namespace {

uint64_t queryFloatsOf(const AttendOp& op) { return uint64_t{op.out.heads} * op.planes[0].dim; }

uint64_t tokensIn(const AttendOp& op, Sight sight) {
  return op.indices ? op.indices->dim : sight.size();
}

// Whether a query's result may take more than one dispatch, even if it shares no prefix.
bool takesRounds(const Part& part) {
  const AttendOp& op = part.op;
  return part.tables.size() > 1 || turnsQueries(op) || op.planes[1].rotated ||
         std::any_of(op.runs.begin(), op.runs.end(), [&](const QueryRun& run) {
           return run.count > 0 &&
                  tokensIn(op, Visibility(run, op).jointSightOf(0, run.count).any) > kMaxWalk;
         });
}

void expectRoom(const std::string& what, uint64_t bytes, uint64_t room) {
  if (bytes <= room) return;
  throw Error("ERR_OUT_OF_MEMORY", what + " needs " + std::to_string(bytes) +
                                       " bytes of scratch memory, but the memory limit leaves " +
                                       std::to_string(room));
}

// Some consecutive queries of a run.
struct Slice {
  uint32_t run;
  uint32_t first;
  uint32_t count;
};

class Planner {
 public:
  Planner(std::span<Part> parts, const Context& context, const std::function<void(Batch&)>& encode)
      : parts_(parts),
        op_(parts.front().op),
        body_(op_.portion.body ? 0 : 1),
        encode_(encode),
        costs_(op_),
        allCarry_(parts.size() > 1 || takesRounds(parts.front())),
        maxTiles_(context.workspace.maxEntries<gpu::AttendTask>()),
        maxQueries_(context.workspace.maxEntries<gpu::Query>()),
        maxWork_(context.stream.maxWork()),
        trees_(op_.runs, context.workspace) {
    batch_.stages.resize(parts.size());
    batch_.floatsPerCarry = 2 * costs_.softmaxFloats +
                            (op_.out.dtype == DType::F32 ? 0 : costs_.meanFloats) +
                            (turnsQueries(op_) ? queryFloatsOf(op_) : 0);
    const uint64_t scratchBytes = context.workspace.scratchBytes();
    const uint64_t carryBytes = batch_.floatsPerCarry * sizeof(float);
    maxCarries_ = scratchBytes / carryBytes;
    if (allCarry_) {
      expectRoom("Attention with " + std::to_string(op_.out.heads) + " heads", carryBytes,
                 scratchBytes);
    }
    if (op_.sinkRope) {
      expectRoom("RoPE", op_.sinkRope->pairs() * sizeof(uint64_t),
                 context.workspace.maxEntries<std::byte>());
    }
  }

  void plan() {
    const auto maxQueries = [this] { return queriesInOneTile(AttendKernels::kMany, false, true); };
    for (const Family& family : findFamilies(parts_[body_].op, maxQueries)) {
      if (family.branches.empty()) {
        addAlone(family.runs.front());
      } else {
        addTogether(family);
      }
    }
    forEachPadding(op_.runs, op_.out, [this](uint32_t row, uint32_t column, uint32_t count) {
      addPadding(row, column, count);
    });
    endBatch();
  }

 private:
  JointSight sightOf(const Part& part, Slice slice) const {
    return Visibility(op_.runs[slice.run], part.op)
        .jointSightOf(slice.first, slice.first + slice.count);
  }

  // In any one round, which can always stop after kMaxWalk tokens.
  uint64_t leastWorkOf(Slice slice) const {
    uint64_t work = 0;
    for (const Part& part : parts_) {
      const uint64_t tokens = std::min<uint64_t>(tokensIn(op_, sightOf(part, slice).any), kMaxWalk);
      work = std::max(work, QueryCosts(part.op).workOf(slice.count, tokens));
    }
    return work;
  }

  // The most that the kernels of all parts take, of so many queries.
  uint32_t queriesInOneTile(uint32_t queries, bool isTree, bool carries) {
    uint64_t most = carries ? maxCarries_ : queries;
    for (Part& part : parts_) {
      most = std::min<uint64_t>(most, part.kernels[part.kernels.choose(queries, isTree)].queries);
    }
    return static_cast<uint32_t>(most);
  }

  void addAlone(uint32_t index) {
    const QueryRun& run = op_.runs[index];
    // With indices, no two queries share their tokens.
    const uint32_t step =
        op_.indices ? 1 : queriesInOneTile(run.count, !run.tree.empty(), allCarry_);
    for (uint32_t first = 0; first < run.count; first += step) {
      const Slice slice{index, first, std::min(step, run.count - first)};
      if (!trees_.hasRoomFor(run)) endBatch();
      makeRoom(1, slice.count, allCarry_, leastWorkOf(slice));
      addSlice(slice, 0);
    }
  }

  void addTogether(const Family& family) {
    // No round has more work than if each run went through all its tokens alone.
    uint64_t work = 0;
    for (const uint32_t run : family.runs) work += leastWorkOf({run, 0, op_.runs[run].count});
    if (!trees_.hasRoomFor(family.queries)) endBatch();
    makeRoom(family.runs.size(), family.queries, true, work);
    addBranch(family, 0, 0);
  }

  // The tiles of a family's tokens from the position `from` on.
  void addBranch(const Family& family, uint32_t from, size_t depth) {
    const uint32_t run = family.runs.front();
    if (family.branches.empty()) return addSlice({run, 0, family.queries}, from);
    const Sight shared{.first = from, .end = family.sharedEnd};
    const size_t kernel = parts_[body_].kernels.choose(family.queries);
    Tile tile = tileOf(kernel, run, family.queries, {shared, shared});
    tile.isFirst = body_ == 0 && depth == 0;
    auto& prefixes = batch_.stages[body_].prefixes;
    if (prefixes.size() == depth) prefixes.emplace_back();
    prefixes[depth].push_back(tile);
    for (const Family& branch : family.branches) addBranch(branch, family.sharedEnd, depth + 1);
  }

  // Adds the queries, and a tile in each part. They read the body below `sharedEnd` with others.
  void addSlice(Slice slice, uint32_t sharedEnd) {
    const QueryRun& run = op_.runs[slice.run];
    for (size_t index = 0; index < parts_.size(); ++index) {
      Part& part = parts_[index];
      const bool shares = index == body_ && sharedEnd > 0;
      JointSight sight = sightOf(part, slice);
      if (shares) sight.any.first = sharedEnd;
      Tile tile =
          tileOf(part.kernels.choose(run.count, !run.tree.empty()), slice.run, slice.count, sight);
      tile.isFirst = index == 0 && !shares;
      tile.task.tree = trees_.add(run);
      batch_.stages[index].tiles.push_back(tile);
    }

    const Visibility visibility(run, op_);
    for (uint32_t index = slice.first; index < slice.first + slice.count; ++index) {
      gpu::Query& query = addQuery(slice.run, run.row, run.column + index);
      query.node = index;
      query.position = visibility.positionOf(index);
      query.sinkShift = visibility.sinkShiftOf(index);
      if (op_.sinkLogits) query.prior = gpu::kSinkLogits;
      if (!allCarry_ && sharedEnd == 0) continue;
      query.carry = static_cast<uint32_t>(batch_.carryFloats);
      if (op_.out.dtype != DType::F32) query.means = query.carry + 2 * costs_.softmaxFloats;
      batch_.carryFloats += batch_.floatsPerCarry;
    }
  }

  // Padding gets tasks with no tokens, which read nothing and write zeros.
  void addPadding(uint32_t row, uint32_t first, uint32_t count) {
    AttendKernels& kernels = parts_.front().kernels;
    const size_t kernel = kernels.choose(count);
    for (uint32_t column = first; column < first + count;) {
      const uint32_t size = std::min(kernels[kernel].queries, first + count - column);
      makeRoom(1, size, false, costs_.workOf(size, 1));
      batch_.stages.front().tiles.push_back(tileOf(kernel, gpu::kNone, size, {}));
      for (const uint32_t end = column + size; column < end; ++column) {
        addQuery(gpu::kNone, row, column);
      }
    }
  }

  // For the queries that are added next.
  Tile tileOf(size_t kernel, uint32_t run, uint32_t queries, JointSight sight) const {
    Tile tile{kernel, run, sight.any};
    tile.task.firstQuery = static_cast<uint32_t>(batch_.queries.size());
    tile.task.queries = queries;
    tile.task.tree.start = gpu::kNone;
    tile.task.commonFirst = sight.all.first;
    tile.task.commonEnd = sight.all.end;
    tile.task.partial = gpu::kNone;
    return tile;
  }

  // One that sees nothing, and has no place in scratch memory.
  gpu::Query& addQuery(uint32_t run, uint32_t row, uint32_t column) {
    batch_.runs.push_back(run);
    gpu::Query& query = batch_.queries.emplace_back();
    query.row = row;
    query.column = column;
    query.prior = query.carry = query.means = query.turned = gpu::kNone;
    return query;
  }

  void makeRoom(size_t tiles, uint32_t queries, bool carries, uint64_t work) {
    const uint64_t carried = batch_.carryFloats / batch_.floatsPerCarry + (carries ? queries : 0);
    if (batch_.stages.front().tiles.size() + tiles > maxTiles_ ||
        batch_.queries.size() + queries > maxQueries_ || carried > maxCarries_ ||
        work_ + work > maxWork_) {
      endBatch();
    }
    work_ += work;
  }

  void endBatch() {
    batch_.nodes = trees_.bytes();
    if (!batch_.queries.empty()) encode_(batch_);
    for (Stage& stage : batch_.stages) stage = {};
    batch_.queries.clear();
    batch_.runs.clear();
    batch_.carryFloats = 0;
    trees_.clear();
    work_ = 0;
  }

  std::span<Part> parts_;
  const AttendOp& op_;  // the first part, which has turned queries if any has
  size_t body_;         // the index of the part that has the body
  const std::function<void(Batch&)>& encode_;
  QueryCosts costs_;
  bool allCarry_;  // whether tiles that share no prefix may need several rounds too

  // Of one batch.
  size_t maxTiles_;
  size_t maxQueries_;
  uint64_t maxWork_;
  uint64_t maxCarries_ = 0;

  Batch batch_;
  TreeTable trees_;
  uint64_t work_ = 0;
};

}  // namespace

QueryCosts::QueryCosts(const AttendOp& op)
    : softmaxFloats(uint64_t{op.out.heads} * gpu::kSoftmaxFloats),
      meanFloats(uint64_t{op.out.heads} * op.out.dim),
      multiplyAdds(meanFloats),
      tokenBytes(op.planes[0].tokenBytes() + op.planes[1].tokenBytes()) {
  for (const Dense& queries : op.queries) multiplyAdds += uint64_t{queries.heads} * queries.dim;
}

void Batch::aimAt(const AttendOp& part) {
  for (size_t index = 0; index < queries.size(); ++index) {
    if (runs[index] == gpu::kNone) continue;
    gpu::Query& query = queries[index];
    const Sight sight = Visibility(part.runs[runs[index]], part).sightOf(query.node);
    query.first = sight.first;
    query.end = sight.end;
    const uint64_t carryEnd = roundUp(uint64_t{query.carry} + 1, floatsPerCarry);
    query.turned =
        turnsQueries(part) ? static_cast<uint32_t>(carryEnd - queryFloatsOf(part)) : gpu::kNone;
  }
}

void planBatches(std::span<Part> parts, const Context& context,
                 const std::function<void(Batch&)>& encode) {
  Planner(parts, context, encode).plan();
}

}  // namespace metalkv::mtl
