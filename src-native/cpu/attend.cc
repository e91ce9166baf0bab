// Cuts attention into tasks, and turns their partial results into the output.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "cpu/attention.h"
#include "cpu/host.h"

namespace metalkv::cpu {
namespace {

// The queries and sums of one task, in floats. They stay in the second-level cache.
constexpr uint64_t kTaskFloats = uint64_t{144} * 1024;

// Tasks are cut to about this share of a thread's work, so that threads finish together.
constexpr double kTasksPerThread = 4;

constexpr uint64_t kLeastPartTokens = 128;

// A task, and the parts into which its tokens are cut for several threads.
struct Split {
  AttentionTask task;
  bool tiled = false;
  uint32_t parts = 1;
  Partial* partials = nullptr;  // if there are several parts: [part][head][member]

  uint64_t memberCount() const { return task.heads.size() * task.members.size(); }
};

uint64_t floatsPerMember(const AttendOp& op) {
  uint64_t floats = op.out.dim;
  for (const Dense& queries : op.queries) floats += queries.dim;
  return floats;
}

// Where the bulk of a task's tokens lies: all but the sinks of a window.
Range bulkOf(const AttentionTask& task) {
  if (task.op->indices) return task.tokens;
  const std::span<const Segment> segments = segmentsOfRun(task.op->segments, task.runIndex);
  if (segments.empty()) return {};
  return {std::max(task.sight.first, segments.front().position),
          std::min(task.tokens.end, uint64_t{segments.back().position} + segments.back().count)};
}

AttentionTask taskOf(const AttendOp& op, uint32_t run, Range heads, Range members) {
  AttentionTask task{&op, run, op.out.heads / op.planes[0].heads, heads, members, {}, {}};
  task.sight = task.jointSightOf(members).any;
  task.tokens.end = op.indices ? op.indices->dim : task.sight.end;
  return task;
}

double estimate(const AttentionTask& task) {
  const AttendOp& op = *task.op;
  uint64_t tokens = bulkOf(task).size() + 1;
  if (op.window != 0) {
    tokens = std::min<uint64_t>(tokens, op.window) + std::min<uint64_t>(op.sinks, task.tokens.end);
  }
  const auto members =
      static_cast<double>(std::max<uint64_t>(task.members.size(), kMaxBandMembers));
  return members * static_cast<double>(tokens) *
         static_cast<double>(task.heads.size() * floatsPerMember(op)) / kProductsPerNanosecond;
}

// Compares costs that were measured in units of one member of a full band. Tiles pay for unpacking
// and for their empty members, and bands pay for decoding the same values again.
bool suitsTiles(uint64_t members, uint64_t group, const Kernels& kernels) {
  const uint64_t bands = members / group * divideUp(group, kMaxBandMembers);
  return 6 + roundUp(members, kernels.tileMembers) * 3 / 4 < members / 2 + bands * 2;
}

void planRun(const AttendOp& op, uint32_t run, const Kernels& kernels, std::vector<Split>& splits) {
  const uint64_t heads = op.planes[0].heads;
  const uint64_t group = op.out.heads / heads;
  const uint64_t members = op.runs[run].count * group;
  if (members == 0) return;

  // With indices each query has tokens of its own, so only its own heads can share them.
  const uint64_t sharing = op.indices ? group : members;
  const bool tiled = suitsTiles(sharing, group, kernels);
  const uint64_t mostMembers = roundUp(kTaskFloats / floatsPerMember(op), kernels.tileMembers);
  const uint64_t memberStep =
      tiled ? roundUp(divideUp(sharing, divideUp(sharing, mostMembers)), kernels.tileMembers)
            : sharing;
  const uint64_t headStep =
      tiled ? 1 : std::max<uint64_t>(1, kTaskFloats / floatsPerMember(op) / sharing);

  for (uint64_t head = 0; head < heads; head += headStep) {
    for (uint64_t member = 0; member < members;) {
      const uint64_t end = std::min(member + memberStep, roundUp(member + 1, sharing));
      splits.push_back(
          {taskOf(op, run, {head, std::min(heads, head + headStep)}, {member, end}), tiled});
      member = end;
    }
  }
}

AttentionTask partOf(const Split& split, uint32_t part) {
  AttentionTask task = split.task;
  const Range bulk = bulkOf(task);
  const auto cut = [&](uint64_t index) {
    return bulk.first + bulk.size() * index / split.parts / 32 * 32;
  };
  if (part > 0) task.tokens.first = cut(part);
  if (part + 1 < split.parts) task.tokens.end = cut(part + 1);
  return task;
}

Partial* takePartials(Scratch& scratch, uint64_t count, uint64_t dim) {
  const uint64_t stride = roundUp(dim, kRun);
  auto* partials = scratch.take<Partial>(count);
  auto* sums = scratch.take<float>(count * stride);
  for (uint64_t i = 0; i < count; i++) partials[i] = {kNoBase, 0, sums + i * stride};
  return partials;
}

// Merges `count` partials of one member, which lie `stride` apart.
void finishMember(const Partial* partials, uint64_t count, uint64_t stride, const float* sinkLogit,
                  uint64_t dim, float* out) {
  const float sink = sinkLogit ? *sinkLogit * kLog2E : kNoBase;
  float base = std::max(kNoBase, sink);
  for (uint64_t i = 0; i < count; i++) base = std::max(base, partials[i * stride].base);
  const auto weightOf = [&](float score) { return score == base ? 1.0F : std::exp2(score - base); };

  float total = sinkLogit ? weightOf(sink) : 0;
  for (uint64_t i = 0; i < count; i++) {
    total += partials[i * stride].total * weightOf(partials[i * stride].base);
  }

  for (uint64_t i = 0; i < count; i++) {
    const Partial& partial = partials[i * stride];
    const float factor = partial.total == 0 ? 0 : weightOf(partial.base) / total;
    if (i == 0) {
      for (uint64_t d = 0; d < dim; d++) out[d] = partial.sums[d] * factor;
    } else {
      for (uint64_t d = 0; d < dim; d++) out[d] += partial.sums[d] * factor;
    }
  }
}

void finish(const Split& split, const Partial* partials, const Kernels& kernels) {
  const AttentionTask& task = split.task;
  const AttendOp& op = *task.op;
  const auto* sinkLogits =
      op.sinkLogits ? reinterpret_cast<const float*>(op.sinkLogits->data()) : nullptr;
  for (uint64_t head = task.heads.first; head < task.heads.end; head++) {
    for (uint64_t member = task.members.first; member < task.members.end; member++) {
      std::byte* out = task.addressIn(op.out, head, member);
      // A narrower result is rounded from the first partial's sums, which have served by then.
      float* means = op.out.dtype == DType::F32 ? reinterpret_cast<float*>(out) : partials->sums;
      finishMember(partials++, split.parts, split.memberCount(),
                   sinkLogits ? sinkLogits + task.queryHeadOf(head, member) : nullptr, op.out.dim,
                   means);
      if (op.out.dtype != DType::F32) {
        kernels.convert(means, DType::F32, out, op.out.dtype, op.out.dim);
      }
    }
  }
}

}  // namespace

TokenWalk AttentionTask::walk() const {
  TokenWalk walk(op->planes, segmentsOfRun(op->segments, runIndex), visibility(), sight,
                 op->indices ? Range{} : tokens);
  if (op->indices) {
    const Dense& indices = *op->indices;
    const uint32_t query = queryOf(members.first);
    const auto* list = reinterpret_cast<const int32_t*>(indices.data()) +
                       indices.indexOf(run().row, run().column + query, 0);
    walk.select({list + tokens.first, static_cast<size_t>(tokens.size())}, query);
  }
  return walk;
}

double estimate(const AttendOp& op) {
  const uint64_t heads = op.planes[0].heads;
  double nanoseconds = static_cast<double>(op.out.bytes()) / kBytesPerNanosecond;
  for (uint32_t run = 0; run < op.runs.size(); run++) {
    const uint64_t members = op.runs[run].count * (op.out.heads / heads);
    if (members > 0) nanoseconds += estimate(taskOf(op, run, {0, heads}, {0, members}));
  }
  return nanoseconds;
}

void run(const AttendOp& op, const Context& context) {
  std::vector<Split> splits;
  for (uint32_t run = 0; run < op.runs.size(); run++) {
    planRun(op, run, context.kernels, splits);
  }
  forEachPadding(op.runs, op.out, [&](uint32_t row, uint32_t column, uint64_t count) {
    const uint64_t size = bytesOf(op.out.dtype);
    std::memset(op.out.data() + op.out.indexOf(row, column, 0) * size, 0,
                count * op.out.heads * op.out.dim * size);
  });

  // Only a split that outweighs a fair share is cut, so few partials outlive their tasks.
  struct Part {
    const Split* split;
    uint32_t index;
  };
  std::vector<Part> parts;
  Scratch shared;
  const double fairShare = context.nanoseconds / (context.threads * kTasksPerThread);
  for (Split& split : splits) {
    if (context.threads > 1) {
      const auto wanted = static_cast<uint64_t>(std::lround(estimate(split.task) / fairShare));
      split.parts =
          std::max<uint64_t>(1, std::min(wanted, bulkOf(split.task).size() / kLeastPartTokens));
    }
    if (split.parts > 1) {
      split.partials = takePartials(shared, split.parts * split.memberCount(), op.out.dim);
    }
    for (uint32_t index = 0; index < split.parts; index++) parts.push_back({&split, index});
  }

  const auto attendPart = [&](size_t index, Scratch& scratch) {
    const Split& split = *parts[index].split;
    const auto method = split.tiled ? attendInTiles : attendInBands;
    if (split.parts > 1) {
      const uint32_t part = parts[index].index;
      method(partOf(split, part), context, scratch, split.partials + part * split.memberCount());
    } else {
      Partial* partials = takePartials(scratch, split.memberCount(), op.out.dim);
      method(split.task, context, scratch, partials);
      finish(split, partials, context.kernels);
    }
  };
  context.pool.run(parts.size(), context.threads, std::cref(attendPart));

  if (context.pool.cancelled()) return;
  for (const Split& split : splits) {
    if (split.parts > 1) finish(split, split.partials, context.kernels);
  }
}

void attend(const AttendOp& op) {
  Pool pool(1);
  run(op, {fastestKernels(), pool, 1, estimate(op)});
}

}  // namespace metalkv::cpu
