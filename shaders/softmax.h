// The running softmax of the attention kernels, and where their results go.
#pragma once

#include "lanes.h"
#include "vectors.h"
#include "visibility.h"

// What every attention kernel takes besides its slots. The tables have the entries of all tasks.
#define ATTEND_ARGUMENTS                                               \
  constant AttendParams &params [[buffer(kParamsIndex)]],              \
      const device KeySegment *allSegments [[buffer(kSegmentsIndex)]], \
      const device AttendTask *tasks [[buffer(kTasksIndex)]],          \
      const device Query *allQueries [[buffer(kQueriesIndex)]],        \
      const device TreeNode *nodes [[buffer(kNodesIndex)]],            \
      device float *scratch [[buffer(kScratchIndex)]]

constant uint kLatent [[function_constant(kLatentIndex)]];

inline Viewers viewersOf(thread const Slots& slots, constant AttendParams& params,
                         const device AttendTask& task, const device Query* allQueries,
                         const device TreeNode* nodes, const device float* scratch) {
  Viewers viewers = {allQueries + task.firstQuery,
                     treeOf(nodes, task.tree),
                     params.sinks,
                     task.commonFirst,
                     task.commonEnd,
                     nullptr,
                     scratch};
  if (params.slopes.start != kNoAddress) {
    viewers.slopes = reinterpret_cast<const device float*>(pointerTo(slots, params.slopes.start));
  }
  return viewers;
}

// The query vectors of a task and KV head are numbered query * groupSize + head in the group.
inline uint headOf(constant AttendParams& params, uint kvHead, uint number) {
  return kvHead * params.groupSize + number % params.groupSize;
}

inline HeadVector queryVector(thread const Slots& slots, constant AttendParams& params,
                              thread const Viewers& viewers, uint which, uint kvHead, uint number,
                              bool present) {
  const device Query& query = viewers.queries[present ? number / params.groupSize : 0U];
  const uint head = headOf(params, kvHead, number);
  HeadVector found =
      denseVector(slots, params.queries[which], query.row, query.column, head, present);
  if (present && query.turned != kNone) {
    const device float* turned = viewers.scratch + query.turned + head * found.dim;
    found.values = reinterpret_cast<const device uchar*>(turned);
    found.type = kF32;
  }
  return found;
}

inline uint memberOf(constant AttendParams& params, uint kvHead, uint number) {
  return number / params.groupSize * params.heads + headOf(params, kvHead, number);
}

inline float largestOf(float4 four) { return max(max(four.x, four.y), max(four.z, four.w)); }
inline float sumOf(float4 four) { return (four.x + four.y) + (four.z + four.w); }

// For four query vectors: the largest logit so far, and the sum of exp(logit - peak). A cluster
// shares the peak, while each of its lanes keeps the total of its own tokens.
struct Softmax {
  float4 peak;
  float4 total;
};

inline Softmax emptySoftmax() {
  const Softmax empty = {float4(-FLT_MAX), float4(0.0f)};
  return empty;
}

// From the product of a query vector and the token at a stored position. A token that is not `seen`
// gets -FLT_MAX: its product is replaced, and never multiplied away, since it may be NaN.
inline float logitOf(constant AttendParams& params, thread const Viewers& viewers, uint kvHead,
                     uint number, uint stored, bool seen, float product) {
  if (!seen) return -FLT_MAX;
  float logit = product * params.scale;
  if (params.softcap != 0.0f) logit = tanh(logit / params.softcap) * params.softcap;
  if (viewers.slopes == nullptr) return logit;
  const device Query& query = viewers.queries[number / params.groupSize];
  const int ahead = int(logicalFor(viewers.tree, query.node, stored)) - int(query.position);
  return logit + viewers.slopes[headOf(params, kvHead, number)] * float(ahead);
}

// Raises the peak to `peak`, and gives the factor by which earlier sums must shrink.
inline float4 raisePeak(thread Softmax& state, float4 peak) {
  const float4 raised = max(state.peak, peak);
  const float4 factor = exp(state.peak - raised);
  state.peak = raised;
  state.total *= factor;
  return factor;
}

// Counts one token in, and gives its weights.
inline float4 weigh(thread Softmax& state, float4 logits, bool4 seen) {
  const float4 weights = select(float4(0.0f), exp(logits - state.peak), seen);
  state.total += weights;
  return weights;
}

// One quad of one query vector's result, not yet divided by its total.
struct Result {
  uint member;  // query * heads + head, within the task
  uint index;   // of the quad's first value
  float peak;
  float total;
  float4 sum;
};

// The f32 result so far of one head, given its place in `out`.
inline device uchar* meansOf(const device Query& query, device uchar* out, device float* scratch,
                             uint head, uint dim) {
  if (query.means == kNone) return out;
  return reinterpret_cast<device uchar*>(scratch + query.means + head * dim);
}

// Joins a result with what came before it, a sink logit or an earlier round, and writes `out`.
inline void finishResult(thread const Slots& slots, constant AttendParams& params,
                         const device Query* queries, device float* scratch,
                         thread const Result& result) {
  const device Query& query = queries[result.member / params.heads];
  const uint head = result.member % params.heads;
  const uint dim = params.out.dim;
  device uchar* out = pointerTo(slots, params.out, query.row, query.column, head);
  device uchar* means = meansOf(query, out, scratch, head, dim);

  float priorPeak = -FLT_MAX;
  float priorTotal = 0.0f;
  float4 priorMean = float4(0.0f);
  if (query.prior == kSinkLogits) {
    const device uchar* logits = pointerTo(slots, params.sinkLogits.start);
    priorPeak = as_type<float>(loadElement(logits, kF32, head));
    priorTotal = 1.0f;
  } else if (query.prior != kNone) {
    const device float* prior = scratch + query.prior + head * kSoftmaxFloats;
    priorPeak = prior[0];
    priorTotal = prior[1];
    priorMean = as_type<float4>(loadQuad(means, kF32, result.index, dim));
  }

  const float peak = max(result.peak, priorPeak);
  const float factor = exp(result.peak - peak);
  const float priorWeight = priorTotal * exp(priorPeak - peak);
  const float total = result.total * factor + priorWeight;
  float4 mean = float4(0.0f);
  if (total != 0.0f) mean = (result.sum * factor + priorMean * priorWeight) / total;
  const uint4 bits = as_type<uint4>(mean);
  storeQuad(out, params.out.type, result.index, dim, convertQuad(bits, kF32, params.out.type));
  if (query.means != kNone) storeQuad(means, kF32, result.index, dim, bits);

  if (query.carry != kNone && result.index == 0) {
    device float* carry = scratch + query.carry + head * kSoftmaxFloats;
    carry[0] = peak;
    carry[1] = total;
  }
}

// Finishes the result of a task's only partition, and leaves any other for the merge.
inline void emitResult(thread const Slots& slots, constant AttendParams& params,
                       const device AttendTask& task, const device Query* queries,
                       device float* scratch, thread const Result& result) {
  if (task.partial == kNone) {
    finishResult(slots, params, queries, scratch, result);
    return;
  }
  const uint dim = params.out.dim;
  device float* partial = scratch + task.partial + result.member * (kSoftmaxFloats + dim);
  if (result.index == 0) {
    partial[0] = result.peak;
    partial[1] = result.total;
  }
  storeQuad(reinterpret_cast<device uchar*>(partial + kSoftmaxFloats), kF32, result.index, dim,
            as_type<uint4>(result.sum));
}
