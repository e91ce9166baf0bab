#include "cpu/attention.h"

namespace metalkv::cpu {

JointSight AttentionTask::jointSightOf(Range some) const {
  if (!sharers.empty()) {
    const Sight shared{0, static_cast<uint32_t>(tokens.first), static_cast<uint32_t>(tokens.end)};
    return {shared, shared};
  }
  return visibilityOf(runIndex).jointSightOf(queryOf(some.first).index,
                                             queryOf(some.end - 1).index + 1);
}

TokenWalk AttentionTask::walk() const {
  const Sight sight = jointSightOf(members).any;
  const Range positions{tokens.first, std::min<uint64_t>(tokens.end, sight.end)};
  TokenWalk walk(op->planes, segmentsOfRun(op->segments, runIndex), visibilityOf(runIndex), sight,
                 op->indices ? Range{} : positions);
  if (op->indices) {
    const auto* list =
        reinterpret_cast<const int32_t*>(addressIn(*op->indices, 0, members.first / group * group));
    walk.select({list + tokens.first, static_cast<size_t>(tokens.size())},
                queryOf(members.first).index);
  }
  return walk;
}

void QueryReader::read(size_t plane, uint64_t head, uint64_t member, float* target) {
  const AttendOp& op = *task_.op;
  const Dense& queries = op.queries[plane];
  kernels_.convert(task_.addressIn(queries, head, member), queries.dtype, target, DType::F32,
                   queries.dim);
  if (op.sinkRope) {
    const Query query = task_.queryOf(member);
    turnBack(*op.sinkRope, task_.visibilityOf(query.run).sinkShiftOf(query.index), target);
  }
  const Format& keys = op.planes[plane];
  if (keys.rotated) kernels_.rotation.rotate(target, keys.dim, keys.rotationBlock());
}

void QueryReader::turnBack(const Rope& rope, uint32_t shift, float* query) {
  if (shift == 0) return;
  const auto turnsBy = [&](double positions) {
    std::vector<std::complex<double>> turns(rope.pairs());
    for (uint32_t i = 0; i < rope.pairs(); i++) {
      turns[i] = std::polar(1.0, -positions * rope.frequencies[i]);
    }
    return turns;
  };
  // In a prefill each query's shift is one more than the last, and a product is cheaper than a
  // sine.
  if (shift == shift_ + 1 && !turns_.empty()) {
    if (unitTurns_.empty()) unitTurns_ = turnsBy(1);
    for (uint32_t i = 0; i < rope.pairs(); i++) turns_[i] *= unitTurns_[i];
  } else if (shift != shift_) {
    turns_ = turnsBy(shift);
  }
  shift_ = shift;

  for (uint32_t i = 0; i < rope.pairs(); i++) {
    float& a = query[rope.firstOf(i)];
    float& b = query[rope.secondOf(i)];
    const std::complex<double> turned = std::complex<double>(a, b) * turns_[i];
    a = static_cast<float>(turned.real());
    b = static_cast<float>(turned.imag());
  }
}

Slopes::Slopes(const Dense& byHead, const AttentionTask& task, uint64_t head, Range members) {
  const auto* slopes = reinterpret_cast<const float*>(byHead.data());
  for (size_t i = 0; i < members.size(); i++) {
    const Query query = task.queryOf(members.first + i);
    slopes_[i] = slopes[task.queryHeadOf(head, members.first + i)] * kLog2E;
    positions_[i] = static_cast<int32_t>(task.visibilityOf(query.run).positionOf(query.index));
  }
}

void Slopes::addTo(float* __restrict scores, size_t slots,
                   std::span<const uint32_t> positions) const {
  for (const uint32_t position : positions) {
    for (size_t i = 0; i < slots; i++) {
      scores[i] += slopes_[i] * static_cast<float>(static_cast<int32_t>(position) - positions_[i]);
    }
    scores += slots;
  }
}

}  // namespace metalkv::cpu
