#include "metal/attend-plan.h"

#include <algorithm>
#include <string>

#include "core/error.h"
#include "core/shared-prefixes.h"
#include "metal/tree-table.h"

namespace metalkv::mtl {
namespace {

class Planner {
 public:
  Planner(const AttendOp& op, size_t passes, AttendKernels& kernels, const Context& context,
          const std::function<void(Batch&)>& encode)
      : op_(op),
        kernels_(kernels),
        encode_(encode),
        costs_(op),
        maxTiles_(context.workspace.maxEntries<gpu::AttendTask>()),
        maxQueries_(context.workspace.maxEntries<gpu::Query>()),
        maxWork_(context.stream.maxWork()),
        trees_(op.runs, context.workspace) {
    batch_.floatsPerCarry =
        2 * costs_.softmaxFloats + (op.out.dtype == DType::F32 ? 0 : costs_.meanFloats);
    const uint64_t scratchBytes = context.workspace.scratchBytes();
    const uint64_t carryBytes = batch_.floatsPerCarry * sizeof(float);
    maxCarries_ = scratchBytes / carryBytes;
    allCarry_ = passes > 1 || std::any_of(op.runs.begin(), op.runs.end(), [this](const auto& run) {
                  return run.count > 0 &&
                         tokensIn(visibilityOf(run).jointSightOf(0, run.count).any) > kMaxWalk;
                });
    if (allCarry_ && maxCarries_ == 0) {
      throw Error("ERR_OUT_OF_MEMORY",
                  "Attention with " + std::to_string(op.out.heads) + " heads needs " +
                      std::to_string(carryBytes) +
                      " bytes of scratch memory, but the memory limit leaves " +
                      std::to_string(scratchBytes));
    }
  }

  void plan() {
    for (const Family& family : findFamilies(op_, [this] { return queriesInOneTile(); })) {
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
  Visibility visibilityOf(const QueryRun& run) const {
    return Visibility(run, op_);
  }

  uint64_t tokensIn(Sight sight) const { return op_.indices ? op_.indices->dim : sight.size(); }

  // A round can always stop after kMaxWalk tokens.
  uint64_t leastWorkOf(uint32_t queries, Sight sight) const {
    return costs_.workOf(queries, std::min<uint64_t>(tokensIn(sight), kMaxWalk));
  }

  uint32_t queriesInOneTile() {
    const uint32_t queries = kernels_[kernels_.choose(AttendKernels::kMany)].queries;
    return static_cast<uint32_t>(std::min<uint64_t>(queries, maxCarries_));
  }

  size_t kernelFor(const QueryRun& run) { return kernels_.choose(run.count, !run.tree.empty()); }

  void addAlone(uint32_t index) {
    const QueryRun& run = op_.runs[index];
    const size_t kernel = kernelFor(run);
    // With indices, no two queries share their tokens.
    uint32_t step = op_.indices ? 1 : kernels_[kernel].queries;
    if (allCarry_) step = static_cast<uint32_t>(std::min<uint64_t>(step, maxCarries_));
    for (uint32_t first = 0; first < run.count; first += step) {
      const uint32_t count = std::min(step, run.count - first);
      const JointSight joint = visibilityOf(run).jointSightOf(first, first + count);
      if (!trees_.hasRoomFor(run)) endBatch();
      makeRoom(1, count, allCarry_, leastWorkOf(count, joint.any));
      batch_.tiles.push_back(tileOf(kernel, index, count, joint));
      batch_.tiles.back().task.tree = trees_.add(run);
      addQueries(run, first, count, allCarry_);
    }
  }

  void addTogether(const Family& family) {
    // No round has more work than if each run went through all its tokens alone.
    uint64_t work = 0;
    for (const uint32_t index : family.runs) {
      const QueryRun& run = op_.runs[index];
      work += leastWorkOf(run.count, visibilityOf(run).jointSightOf(0, run.count).any);
    }
    if (!trees_.hasRoomFor(family.queries)) endBatch();
    makeRoom(family.runs.size(), family.queries, true, work);
    addBranch(family, 0, 0);
  }

  // The tiles of a family's tokens from the position `from` on.
  void addBranch(const Family& family, uint32_t from, size_t depth) {
    const uint32_t index = family.runs.front();
    if (family.branches.empty()) {
      const QueryRun& run = op_.runs[index];
      JointSight own = visibilityOf(run).jointSightOf(0, run.count);
      own.any.first = from;
      Tile& tile = batch_.tiles.emplace_back(tileOf(kernelFor(run), index, run.count, own));
      tile.isFirst = false;
      tile.task.tree = trees_.add(run);
      addQueries(run, 0, run.count, true);
      return;
    }
    const Sight shared{.first = from, .end = family.sharedEnd};
    Tile tile = tileOf(kernels_.choose(family.queries), index, family.queries, {shared, shared});
    tile.isFirst = depth == 0;
    if (batch_.prefixes.size() == depth) batch_.prefixes.emplace_back();
    batch_.prefixes[depth].push_back(tile);
    for (const Family& branch : family.branches) addBranch(branch, family.sharedEnd, depth + 1);
  }

  // Padding gets tasks with no tokens, which read nothing and write zeros.
  void addPadding(uint32_t row, uint32_t first, uint32_t count) {
    const size_t kernel = kernels_.choose(count);
    for (uint32_t column = first; column < first + count;) {
      const uint32_t size = std::min(kernels_[kernel].queries, first + count - column);
      makeRoom(1, size, false, costs_.workOf(size, 1));
      batch_.tiles.push_back(tileOf(kernel, gpu::kNone, size, {}));
      for (const uint32_t end = column + size; column < end; ++column) {
        batch_.queries.push_back({row, column, 0, 0, 0, gpu::kNone, gpu::kNone, gpu::kNone});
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

  void addQueries(const QueryRun& run, uint32_t first, uint32_t count, bool carries) {
    for (uint32_t index = first; index < first + count; ++index) {
      const Sight sight = visibilityOf(run).sightOf(index);
      const uint32_t prior = op_.sinkLogits ? gpu::kSinkLogits : gpu::kNone;
      gpu::Query query{run.row, run.column + index, sight.first, sight.end, index,
                       prior,   gpu::kNone,         gpu::kNone};
      if (carries) {
        query.carry = static_cast<uint32_t>(batch_.carryFloats);
        if (op_.out.dtype != DType::F32) query.means = query.carry + 2 * costs_.softmaxFloats;
        batch_.carryFloats += batch_.floatsPerCarry;
      }
      batch_.queries.push_back(query);
    }
  }

  void makeRoom(size_t tiles, uint32_t queries, bool carries, uint64_t work) {
    const uint64_t carried = batch_.carryFloats / batch_.floatsPerCarry + (carries ? queries : 0);
    if (batch_.tiles.size() + tiles > maxTiles_ || batch_.queries.size() + queries > maxQueries_ ||
        carried > maxCarries_ || work_ + work > maxWork_) {
      endBatch();
    }
    work_ += work;
  }

  void endBatch() {
    batch_.nodes = trees_.bytes();
    encode_(batch_);
    batch_.prefixes.clear();
    batch_.tiles.clear();
    batch_.queries.clear();
    batch_.carryFloats = 0;
    trees_.clear();
    work_ = 0;
  }

  const AttendOp& op_;
  AttendKernels& kernels_;
  const std::function<void(Batch&)>& encode_;
  QueryCosts costs_;
  bool allCarry_ = false;  // whether tiles that share no prefix may need several rounds too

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

void planBatches(const AttendOp& op, size_t passes, AttendKernels& kernels, const Context& context,
                 const std::function<void(Batch&)>& encode) {
  Planner(op, passes, kernels, context, encode).plan();
}

}  // namespace metalkv::mtl
