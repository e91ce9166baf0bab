// Cuts attention into tasks, and turns their partial results into the output.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/parts.h"
#include "core/shared-prefixes.h"
#include "cpu/attention.h"
#include "cpu/host.h"

namespace metalkv::cpu {
namespace {

// The queries and sums of one task, in floats. They stay in the second-level cache.
constexpr uint64_t kTaskFloats = uint64_t{144} * 1024;

// Tasks are cut to about this share of a thread's work, so that threads finish together.
constexpr double kTasksPerThread = 4;

constexpr uint64_t kLeastCutTokens = 128;

// Bands add few tokens at a time to their sums. After one strong token, such as an attention sink,
// rounding could lose a noticeable share of more tokens than this.
constexpr uint64_t kMostBandTokens = 8192;

// More queries than this gain nothing by reading a prefix together.
constexpr uint32_t kMostSharers = 256;

// A task, whose tokens may be cut into ranges that are attended apart.
struct Job {
  AttentionTask task;
  bool tiled = false;
  uint32_t cuts = 1;
  std::span<Partial> kept{};  // [cut][head][member], if they have to outlive their tasks

  uint64_t memberCount() const { return task.heads.size() * task.members.size(); }
  std::span<Partial> keptOf(uint32_t cut) const {
    return kept.subspan(cut * memberCount(), memberCount());
  }
};

uint64_t floatsPerMember(const AttendOp& op) {
  uint64_t floats = op.out.dim;
  for (const Dense& queries : op.queries) floats += queries.dim;
  return floats;
}

// All the members of a run, over all its tokens.
AttentionTask taskOf(const AttendOp& op, uint32_t run) {
  const uint32_t heads = op.planes[0].heads;
  const uint32_t group = op.out.heads / heads;
  return {.op = &op,
          .runIndex = run,
          .sharers = {},
          .group = group,
          .heads = {0, heads},
          .members = {0, uint64_t{op.runs[run].count} * group},
          .tokens = {0, op.indices ? op.indices->dim : uint64_t{kMaxPosition} + 1}};
}

// Where the bulk of a task's tokens lies: all but the sinks of a window.
Range bulkOf(const AttentionTask& task) {
  if (task.op->indices) return task.tokens;
  const std::span<const Segment> segments = segmentsOfRun(task.op->segments, task.runIndex);
  if (segments.empty()) return {};
  const Sight sight = task.jointSightOf(task.members).any;
  return {
      std::max<uint64_t>(task.tokens.first, std::max(sight.first, segments.front().position)),
      std::min<uint64_t>(sight.end, uint64_t{segments.back().position} + segments.back().count)};
}

double estimate(const AttentionTask& task) {
  const AttendOp& op = *task.op;
  const Range bulk = bulkOf(task);
  uint64_t tokens = bulk.size() + 1;
  if (op.window != 0) {
    tokens = std::min<uint64_t>(tokens, op.window) + std::min<uint64_t>(op.sinks, bulk.end);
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

// Cuts a task by heads and members.
void addJobs(const AttentionTask& whole, const Kernels& kernels, std::vector<Job>& jobs) {
  const AttendOp& op = *whole.op;
  // With indices each query has tokens of its own, so only its own heads can share them.
  const uint64_t sharing = op.indices ? whole.group : whole.members.end;
  const bool tiled = suitsTiles(sharing, whole.group, kernels);
  const uint64_t fitting = kTaskFloats / floatsPerMember(op);
  const uint64_t pieces = divideUp(sharing, roundUp(fitting, kernels.tileMembers));
  const uint64_t memberStep =
      roundUp(divideUp(sharing, pieces), tiled ? kernels.tileMembers : whole.group);
  const uint64_t headStep = tiled ? 1 : std::max<uint64_t>(1, fitting / memberStep);

  AttentionTask task = whole;
  for (uint64_t head = 0; head < whole.heads.end; head += headStep) {
    task.heads = {head, std::min(whole.heads.end, head + headStep)};
    for (uint64_t member = 0; member < whole.members.end; member = task.members.end) {
      task.members = {member, std::min(member + memberStep, roundUp(member + 1, sharing))};
      const uint64_t cuts = tiled ? 1 : divideUp(bulkOf(task).size(), kMostBandTokens);
      jobs.push_back({task, tiled, std::max<uint32_t>(1, cuts)});
    }
  }
}

AttentionTask cutOf(const Job& job, uint32_t cut) {
  AttentionTask task = job.task;
  if (job.cuts == 1) return task;
  const Range bulk = bulkOf(task);
  const auto border = [&](uint64_t index) {
    return bulk.first + bulk.size() * index / job.cuts / 32 * 32;
  };
  if (cut > 0) task.tokens.first = border(cut);
  if (cut + 1 < job.cuts) task.tokens.end = border(cut + 1);
  return task;
}

// Calls visit(head, member, its partial) for each member of a task.
template <class Visit>
void forEachMember(const AttentionTask& task, std::span<Partial> partials, Visit visit) {
  Partial* partial = partials.data();
  for (uint64_t head = task.heads.first; head < task.heads.end; head++) {
    for (uint64_t member = task.members.first; member < task.members.end; member++) {
      visit(head, member, *partial++);
    }
  }
}

// One operation. First the prefixes that runs share are attended, once each. Then each run attends
// the rest of its tokens, and takes in what its prefixes gave.
class Attention {
 public:
  Attention(const AttendOp& op, const Context& context)
      : context_(context),
        dim_(op.out.dim),
        parts_(hasParts(op) ? partsOf(op) : std::vector<AttendOp>()),
        body_(parts_.empty() ? op : parts_[op.sinkRope ? 1 : 0]) {}

  void run() {
    if (body_.runs.size() > 1) attendPrefixes();
    std::vector<Job> jobs;
    for (uint32_t run = 0; run < body_.runs.size(); run++) {
      if (body_.runs[run].count == 0) continue;
      AttentionTask task = taskOf(body_, run);
      if (!prefixes_.empty()) task.tokens.first = prefixes_[run].end;
      addJobs(task, context_.kernels, jobs);
    }
    execute(jobs);
  }

 private:
  // What a run has attended together with others.
  struct Prefix {
    uint32_t end = 0;
    std::span<Partial> partials;  // [query][query head]
  };

  void attendPrefixes() {
    std::vector<Job> jobs;
    for (const Family& family : findFamilies(body_, [] { return kMostSharers; })) {
      planPrefix(family, 0, jobs);
    }
    execute(jobs);
  }

  // The family's tokens below `from` are part of a prefix that more runs share.
  void planPrefix(const Family& family, uint32_t from, std::vector<Job>& jobs) {
    if (family.branches.empty()) return;
    prefixes_.resize(body_.runs.size());
    const std::span<Query> sharers(kept_.take<Query>(family.queries), family.queries);
    Query* sharer = sharers.data();
    for (const uint32_t run : family.runs) {
      const uint32_t count = body_.runs[run].count;
      for (uint32_t index = 0; index < count; index++) *sharer++ = {run, index};
      Prefix& prefix = prefixes_[run];
      prefix.end = family.sharedEnd;
      if (from == 0) prefix.partials = takePartials(kept_, size_t{count} * body_.out.heads, dim_);
    }
    AttentionTask task = taskOf(body_, family.runs.front());
    task.sharers = sharers;
    task.members.end = sharers.size() * task.group;
    task.tokens = {from, family.sharedEnd};
    addJobs(task, context_.kernels, jobs);
    for (const Family& branch : family.branches) planPrefix(branch, family.sharedEnd, jobs);
  }

  // Null if the member's run shares no prefix.
  Partial* prefixOf(const AttentionTask& task, uint64_t head, uint64_t member) const {
    if (prefixes_.empty()) return nullptr;
    const Query query = task.queryOf(member);
    const std::span<Partial> partials = prefixes_[query.run].partials;
    if (partials.empty()) return nullptr;
    return &partials[uint64_t{query.index} * body_.out.heads + task.queryHeadOf(head, member)];
  }

  // Only a job that outweighs a fair share is cut, so few partials outlive their tasks.
  void cutForThreads(std::span<Job> jobs) const {
    double nanoseconds = 0;
    for (const Job& job : jobs) nanoseconds += estimate(job.task);
    const double fairShare = nanoseconds / (context_.threads * kTasksPerThread);
    for (Job& job : jobs) {
      const auto wanted = static_cast<uint64_t>(std::lround(estimate(job.task) / fairShare));
      const uint64_t most = bulkOf(job.task).size() / kLeastCutTokens;
      job.cuts = std::max<uint64_t>(job.cuts, std::min(wanted, most));
    }
  }

  void execute(std::span<Job> jobs) {
    if (jobs.empty()) return;
    if (context_.threads > 1) cutForThreads(jobs);
    std::vector<std::pair<const Job*, uint32_t>> cuts;
    for (Job& job : jobs) {
      // Nested prefixes join the same partials, so they too are concluded on one thread.
      if (job.cuts > 1 || !job.task.sharers.empty()) {
        job.kept = takePartials(kept_, job.cuts * job.memberCount(), dim_);
      }
      for (uint32_t cut = 0; cut < job.cuts; cut++) cuts.emplace_back(&job, cut);
    }

    const auto attendCut = [&](size_t index, Scratch& scratch) {
      const auto [job, cut] = cuts[index];
      const std::span<Partial> partials =
          job->kept.empty() ? takePartials(scratch, job->memberCount(), dim_) : job->keptOf(cut);
      attend(cutOf(*job, cut), job->tiled, scratch, partials);
      if (cut == 0 && job->task.sharers.empty()) joinOtherParts(*job, scratch, partials);
      if (job->kept.empty()) conclude(job->task, partials);
    };
    context_.pool.run(cuts.size(), context_.threads, std::cref(attendCut));

    if (context_.pool.cancelled()) return;
    for (const Job& job : jobs) {
      for (uint32_t cut = 1; cut < job.cuts; cut++) join(job.keptOf(0), job.keptOf(cut));
      if (!job.kept.empty()) conclude(job.task, job.keptOf(0));
    }
  }

  void attend(const AttentionTask& task, bool tiled, Scratch& scratch,
              std::span<Partial> partials) const {
    (tiled ? attendInTiles : attendInBands)(task, context_, scratch, partials.data());
    const Format& values = task.op->planes[task.op->valuePlane];
    if (values.rotated) {
      context_.kernels.rotation.rotate(partials.front().sums, partials.size() * dim_,
                                       values.rotationBlock());
    }
  }

  // The sinks and the exact tokens are few, so they are never cut.
  void joinOtherParts(const Job& job, Scratch& scratch, std::span<Partial> partials) const {
    for (const AttendOp& part : parts_) {
      if (&part == &body_) continue;
      AttentionTask task = job.task;
      task.op = &part;
      task.tokens.first = 0;
      const std::span<Partial> others = takePartials(scratch, partials.size(), dim_);
      attend(task, job.tiled, scratch, others);
      join(partials, others);
    }
  }

  void join(std::span<Partial> partials, std::span<const Partial> others) const {
    for (size_t i = 0; i < partials.size(); i++) partials[i].join(others[i], dim_);
  }

  // Takes a task's partials over all its tokens to where they belong.
  void conclude(const AttentionTask& task, std::span<Partial> partials) const {
    forEachMember(task, partials, [&](uint64_t head, uint64_t member, Partial& partial) {
      Partial* prefix = prefixOf(task, head, member);
      if (prefix) prefix->join(partial, dim_);
      if (task.sharers.empty()) write(task, head, member, prefix ? *prefix : partial);
    });
  }

  void write(const AttentionTask& task, uint64_t head, uint64_t member,
             const Partial& partial) const {
    const float* sinkLogit = body_.sinkLogits
                                 ? reinterpret_cast<const float*>(body_.sinkLogits->data()) +
                                       task.queryHeadOf(head, member)
                                 : nullptr;
    std::byte* out = task.addressIn(body_.out, head, member);
    if (body_.out.dtype == DType::F32) {
      partial.finish(sinkLogit, dim_, reinterpret_cast<float*>(out));
    } else {
      partial.finish(sinkLogit, dim_, partial.sums);
      context_.kernels.convert(partial.sums, DType::F32, out, body_.out.dtype, dim_);
    }
  }

  const Context& context_;
  size_t dim_;
  std::vector<AttendOp> parts_;  // empty if the operation is all body
  const AttendOp& body_;
  std::vector<Prefix> prefixes_;  // by run, or empty if none is shared
  Scratch kept_;
};

}  // namespace

double estimate(const AttendOp& op) {
  double nanoseconds = static_cast<double>(op.out.bytes()) / kBytesPerNanosecond;
  for (uint32_t run = 0; run < op.runs.size(); run++) {
    if (op.runs[run].count > 0) nanoseconds += estimate(taskOf(op, run));
  }
  return nanoseconds;
}

void run(const AttendOp& op, const Context& context) {
  forEachPadding(op.runs, op.out, [&](uint32_t row, uint32_t column, uint64_t count) {
    const uint64_t size = bytesOf(op.out.dtype);
    std::memset(op.out.data() + op.out.indexOf(row, column, 0) * size, 0,
                count * op.out.heads * op.out.dim * size);
  });
  Attention(op, context).run();
}

void attend(const AttendOp& op) {
  Pool pool(1);
  run(op, {fastestKernels(), pool, 1, estimate(op)});
}

}  // namespace metalkv::cpu
