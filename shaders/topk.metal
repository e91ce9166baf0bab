// Selects each query's best positions in three steps: score, choose, order.
//
// A candidate is a 64-bit number: its score above, as bits that sort as the score does, and its
// inverted position below. No two are equal, and the larger is always the better. A token on
// another branch of a tree has only its stored position, which puts it below every real candidate.

#include "tile.h"
#include "visibility.h"

constant constexpr uint kDigitBits = 8;
constant constexpr uint kDigits = 1U << kDigitBits;

inline ulong candidateOf(float score, uint position) {
  const uint bits = as_type<uint>(score);
  const uint magnitude = bits & 0x7fffffff;
  uint rank = bits == magnitude ? 0x80000000 + magnitude : 0x80000000 - magnitude;
  if (magnitude > 0x7f800000) rank = 0;
  return ulong(rank) << 32 | ulong(~position);
}

// A threadgroup scores 32 tokens for one query, taking its heads as the vectors of a tile.
kernel void kv_topk_score(
    SLOT_ARGUMENTS,  // pages [tokens, dim]; queries [rows, columns, heads, dim]; their weights
    constant TopKParams& params [[buffer(kParamsIndex)]],
    const device KeySegment* allSegments [[buffer(kSegmentsIndex)]],  // [segments of all runs]
    const device TopKTask* tasks [[buffer(kTasksIndex)]],             // [queries]
    const device TreeNode* nodes [[buffer(kNodesIndex)]],             // [nodes of all trees]
    device ulong* scratch [[buffer(kScratchIndex)]],                  // candidates [queries, count]
    uint3 group [[threadgroup_position_in_grid]],                     // (0, block of tokens, query)
    uint3 local [[thread_position_in_threadgroup]], uint3 size [[threads_per_threadgroup]]) {
  threadgroup float4 shared[kTileVectors * kTilePitch];  // queries, and then the exchange
  threadgroup float4 tokens[kTileTokens * kTilePitch];
  const device TopKTask& task = tasks[group.z];
  const uint firstToken = group.y * kTileTokens;
  if (firstToken >= task.count) return;

  const Slots slots = {{SLOT_POINTERS}};
  const Lanes lanes = {shared, local.x, size.x};
  const Tile block = makeTile(shared, tokens, lanes);
  const device KeySegment* segments = allSegments + task.firstSegment;

  const device uchar* token = nullptr;
  const uint loaded = firstToken + block.loadedToken;
  if (loaded < task.count) {
    const device KeySegment& segment = segments[findSegment(segments, task.segmentCount, loaded)];
    token = tokenIn(slots, segment, params.keys, 0, loaded - segment.start);
  }
  const HeadVector key = cachedVector(token, params.keys, 0, 0);
  const HeadVector weights = denseVector(slots, params.weights, task.row, task.column, 0, true);

  const uint heads = params.weights.dim;
  float4 scores = float4(0.0f);  // of this lane's two tokens, in x and y
  for (uint first = 0; first < heads; first += lanes.count / 4) {
    const uint head = first + block.loadedVector;
    const HeadVector query =
        denseVector(slots, params.queries, task.row, task.column, head, head < heads);
    float4 dots[2] = {float4(0.0f), float4(0.0f)};
    addDots(block, query, key, heads - first, dots);

    const uint own = first + 4 * block.cluster;
    const float4 weight = readQuad(weights, own, false);
    UNROLL for (uint t = 0; t < 2; ++t) {
      UNROLL for (uint h = 0; h < 4; ++h) {
        // Unlike max(), this keeps a NaN.
        const float product = dots[t][h];
        if (own + h < heads) scores[t] += weight[h] * (product < 0.0f ? 0.0f : product);
      }
    }
  }
  scores = sumAcross(lanes, scores, kTileCluster, lanes.count);

  const uint scored = firstToken + lanes.index;
  if (lanes.index < kTileTokens && scored < task.count) {
    const device KeySegment& segment = segments[findSegment(segments, task.segmentCount, scored)];
    const uint stored = segment.position + scored - segment.start;
    const Tree tree = treeOf(nodes, task.tree);
    const uint position = logicalFor(tree, task.node, stored);
    scratch[task.candidates + scored] =
        position == kNone ? ulong(stored) : candidateOf(scores[block.cluster], position);
  }
}

// A threadgroup finds one query's k-th best candidate a digit at a time, from the top, and gathers
// those that are as good, in no order.
kernel void kv_topk_choose(constant TopKParams& params [[buffer(kParamsIndex)]],
                           const device TopKTask* tasks [[buffer(kTasksIndex)]],  // [queries]
                           device ulong* scratch
                           [[buffer(kScratchIndex)]],  // candidates [count] and chosen [k] of each
                           uint3 group [[threadgroup_position_in_grid]],  // (0, query, 0)
                           uint3 local [[thread_position_in_threadgroup]],
                           uint3 size [[threads_per_threadgroup]]) {
  threadgroup atomic_uint counts[kDigits];
  threadgroup atomic_uint gathered;
  const device TopKTask& task = tasks[group.y];
  const device ulong* candidates = scratch + task.candidates;
  const uint count = task.count;
  uint wanted = params.out.dim;  // of those that begin with `prefix`
  if (count <= wanted) return;
  if (local.x == 0) atomic_store_explicit(&gathered, 0U, memory_order_relaxed);

  ulong prefix = 0;
  uint shift = 64;
  uint matching = count;
  while (matching > wanted && shift > 0) {
    shift -= kDigitBits;
    barrier();
    for (uint digit = local.x; digit < kDigits; digit += size.x) {
      atomic_store_explicit(&counts[digit], 0U, memory_order_relaxed);
    }
    barrier();
    for (uint i = local.x; i < count; i += size.x) {
      const ulong top = candidates[i] >> shift;
      if (top >> kDigitBits == prefix) {
        atomic_fetch_add_explicit(&counts[uint(top) % kDigits], 1U, memory_order_relaxed);
      }
    }
    barrier();

    uint digit = kDigits;
    matching = 0;
    while (matching < wanted && digit > 0) {
      wanted -= matching;
      --digit;
      matching = atomic_load_explicit(&counts[digit], memory_order_relaxed);
    }
    prefix = prefix << kDigitBits | digit;
  }

  for (uint i = local.x; i < count; i += size.x) {
    const ulong candidate = candidates[i];
    if (candidate >> shift >= prefix) {
      const uint place = atomic_fetch_add_explicit(&gathered, 1U, memory_order_relaxed);
      scratch[task.chosen + place] = candidate;
    }
  }
}

// A thread places one chosen candidate by counting those that beat it. That is k * k comparisons,
// but it needs no barrier, and for any usual k it costs less than the scoring did.
kernel void kv_topk_order(SLOT_ARGUMENTS,  // out [rows, columns, k]
                          constant TopKParams& params [[buffer(kParamsIndex)]],
                          const device TopKTask* tasks [[buffer(kTasksIndex)]],  // [queries]
                          const device ulong* scratch
                          [[buffer(kScratchIndex)]],               // chosen [queries, k at most]
                          uint3 at [[thread_position_in_grid]]) {  // (place, query, 0)
  if (at.x >= params.out.dim) return;
  const Slots slots = {{SLOT_POINTERS}};
  const device TopKTask& task = tasks[at.y];
  device uint* out =
      reinterpret_cast<device uint*>(pointerTo(slots, params.out, task.row, task.column, 0));
  const uint count = min(uint(task.count), uint(params.out.dim));
  if (at.x >= count) {
    out[at.x] = kNone;  // -1
    return;
  }

  const device ulong* chosen = scratch + task.chosen;
  const ulong own = chosen[at.x];
  uint better = 0;
  for (uint i = 0; i < count; ++i) better += chosen[i] > own ? 1U : 0U;
  out[better] = own < 0x80000000UL ? uint(kNone) : ~uint(own);
}
