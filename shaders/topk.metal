// Selects each query's best positions in three steps: score, choose, order.
//
// A candidate is a 64-bit number: its score above, as bits that sort as the score does, and its
// inverted position below. No two are equal, and the larger is always the better. A token on
// another branch of a tree has only its stored position, which puts it below every real candidate.

#include "tile.h"
#include "visibility.h"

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

// The candidates of one query from a multiple of kSortBlock on. Only the last block is not full,
// and what it lacks counts as worse than any candidate.
struct Block {
  device ulong* candidates;
  uint count;
};

inline Block blockOf(device ulong* scratch, const device TopKTask& task, uint number) {
  const uint first = min(number * kSortBlock, uint(task.count));
  const Block block = {scratch + task.candidates + first,
                       min(task.count - first, uint(kSortBlock))};
  return block;
}

// One stage of a bitonic network: of the candidates i and i ^ mask, the better goes first. `apart`
// is the top bit of the mask.
inline void compareAll(threadgroup ulong* held, uint count, uint apart, uint mask, uint index,
                       uint threads) {
  for (uint pair = index;; pair += threads) {
    const uint low = 2 * pair - (pair & (apart - 1));
    if (low >= count) break;
    if ((low ^ mask) >= count) continue;
    const ulong first = held[low];
    const ulong second = held[low ^ mask];
    if (second > first) {
      held[low] = second;
      held[low ^ mask] = first;
    }
  }
  barrier();
}

// Puts the best first. That takes fewer stages if the block is bitonic: it falls and then rises, or
// the reverse. All threads must call it together.
inline void sortBlock(thread const Block& block, bool isBitonic, threadgroup ulong* held,
                      uint index, uint threads) {
  for (uint i = index; i < block.count; i += threads) held[i] = block.candidates[i];
  barrier();
  for (uint run = 1; run < block.count; run *= 2) {
    if (isBitonic && 2 * run < block.count) continue;
    compareAll(held, block.count, run, isBitonic ? run : 2 * run - 1, index, threads);
    for (uint apart = run / 2; apart > 0; apart /= 2) {
      compareAll(held, block.count, apart, apart, index, threads);
    }
  }
  for (uint i = index; i < block.count; i += threads) block.candidates[i] = held[i];
}

// One step of a network that brings each query's best k to the front, in order and in place. In the
// first, a threadgroup sorts a block. In the others it merges two, and the earlier gets the better
// half. So none goes through more than two blocks, however long the row.
kernel void kv_topk_choose(constant TopKParams& params [[buffer(kParamsIndex)]],
                           const device TopKTask* tasks [[buffer(kTasksIndex)]],  // [queries]
                           device ulong* scratch
                           [[buffer(kScratchIndex)]],  // candidates [queries, count]
                           uint3 group [[threadgroup_position_in_grid]],  // (block, query, 0)
                           uint3 local [[thread_position_in_threadgroup]],
                           uint3 size [[threads_per_threadgroup]]) {
  threadgroup ulong held[kSortBlock];
  const uint number = group.x / params.keptBlocks * params.spanBlocks + group.x % params.keptBlocks;
  const uint partner = number ^ params.partnerMask;
  const Block better = blockOf(scratch, tasks[group.y], number);
  const Block worse = blockOf(scratch, tasks[group.y], partner);
  if (partner < number || worse.count == 0) return;

  if (partner != number) {
    for (uint i = local.x; i < worse.count; i += size.x) {
      const ulong first = better.candidates[kSortBlock - 1 - i];
      const ulong second = worse.candidates[i];
      if (second > first) {
        better.candidates[kSortBlock - 1 - i] = second;
        worse.candidates[i] = first;
      }
    }
    threadgroup_barrier(mem_flags::mem_device);
  }
  sortBlock(better, partner != number, held, local.x, size.x);
  if (partner != number && partner % params.spanBlocks < params.keptBlocks) {
    sortBlock(worse, true, held, local.x, size.x);
  }
}

// Writes the positions of the chosen candidates, and -1 in the places that are left.
kernel void kv_topk_order(SLOT_ARGUMENTS,  // out [rows, columns, k]
                          constant TopKParams& params [[buffer(kParamsIndex)]],
                          const device TopKTask* tasks [[buffer(kTasksIndex)]],  // [queries]
                          const device ulong* scratch
                          [[buffer(kScratchIndex)]],               // candidates [queries, count]
                          uint3 at [[thread_position_in_grid]]) {  // (place, query, 0)
  if (at.x >= params.out.dim) return;
  const Slots slots = {{SLOT_POINTERS}};
  const device TopKTask& task = tasks[at.y];
  device uint* out =
      reinterpret_cast<device uint*>(pointerTo(slots, params.out, task.row, task.column, 0));
  const ulong chosen = at.x < task.count ? ulong(scratch[task.candidates + at.x]) : 0UL;
  out[at.x] = chosen < 0x80000000UL ? uint(kNone) : ~uint(chosen);
}
