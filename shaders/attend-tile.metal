// The simple kernel, which runs any attention on any GPU: with any head size and alignment, and
// without SIMD-group functions if need be.
//
// A threadgroup takes up to 16 query vectors that share a KV head, so that each token is loaded and
// converted once for them all. tile.h tells how its threads share the work.

#include "cursor.h"
#include "softmax.h"
#include "tile.h"

constant uint kValueChunks [[function_constant(kValueChunksIndex)]];  // for each threadgroup

// Marks the weight of a token that is loaded for other queries of the tile, and hidden from this.
constant constexpr float kHidden = -1.0f;

// Adds a chunk of `count` weighted values to `sums[4]`, one quad for each of this thread's vectors.
inline void addValueChunk(thread const Tile& block, const threadgroup float4* weights, uint count,
                          bool masked, float4 factor, thread float4* sums) {
  float4 added[4];
  UNROLL for (uint v = 0; v < 4; ++v) added[v] = sums[v] * factor[v];
  const threadgroup float4* values = block.tokens + block.lane;
  if (masked) {
    for (uint t = 0; t < count; ++t) {
      const float4 weight = weights[t];
      UNROLL for (uint v = 0; v < 4; ++v) {
        if (weight[v] != kHidden) added[v] += values[t * kTilePitch] * weight[v];
      }
    }
  } else {
    for (uint t = 0; t < count; ++t) {
      const float4 weight = weights[t];
      UNROLL for (uint v = 0; v < 4; ++v) added[v] += values[t * kTilePitch] * weight[v];
    }
  }
  UNROLL for (uint v = 0; v < 4; ++v) sums[v] = added[v];
}

kernel void kv_attend_tile(
    SLOT_ARGUMENTS,  // pages [tokens, KV heads, dim]; queries and out [rows, columns, heads, dim]
    ATTEND_ARGUMENTS,
    uint3 group [[threadgroup_position_in_grid]],  // (KV head and block, task, slice of the values)
    uint3 local [[thread_position_in_threadgroup]], uint3 size [[threads_per_threadgroup]]) {
  // Queries, the exchange and weights [clusters, tokens] take turns in `shared`, between barriers.
  threadgroup float4 shared[kTileVectors * kTilePitch];
  threadgroup float4 tokens[kTileTokens * kTilePitch];
  threadgroup uint positions[kTileTokens];
  const Slots slots = {{SLOT_POINTERS}};
  const Lanes lanes = {shared, local.x, size.x};
  const Tile block = makeTile(shared, tokens, lanes);
  threadgroup float4* weights = shared + block.cluster * kTileTokens;

  const device AttendTask& task = tasks[group.y];
  const Viewers viewers = viewersOf(slots, params, task, allQueries, nodes, scratch);
  const uint groupSize = params.groupSize;
  const uint kvHead = group.x / params.blocks;
  const uint firstVector = group.x % params.blocks * (lanes.count / 4);
  const uint vectors = min(task.queries * groupSize - firstVector, lanes.count / 4);
  const uint ownVector = firstVector + 4 * block.cluster;
  const uint valuePlane = kLatent != 0 ? 0U : 1U;
  const uint valueDim = params.out.dim;
  const uint firstValue = group.z * kValueChunks * kTileChunk;

  const uint loaded = firstVector + block.loadedVector;
  HeadVector queries[2];
  UNROLL for (uint which = 0; which < 2; ++which) {
    const bool present = block.loadedVector < vectors && (which == 0 || kLatent != 0);
    queries[which] = queryVector(slots, params, viewers, which, kvHead, loaded, present);
  }

  Softmax state = emptySoftmax();
  // Each is touched once a block, so they may stay on the stack and leave the registers free.
  float4 sums[kMaxValueChunks][4];
  for (uint chunk = 0; chunk < kValueChunks; ++chunk) {
    UNROLL for (uint v = 0; v < 4; ++v) sums[chunk][v] = float4(0.0f);
  }

  Cursor cursor = cursorOf(allSegments, task);
  for (uint visit = task.begin; visit < task.end; visit += kTileTokens) {
    const uint count = min(task.end - visit, uint(kTileTokens));
    const CachedToken token =
        locate(slots, params, viewers, cursor, visit + block.loadedToken, task.end);
    if (block.tokenLane == 0) positions[block.loadedToken] = token.position;

    float4 logits[2] = {float4(0.0f), float4(0.0f)};
    const HeadVector key = cachedVector(token.planes[0], params.planes[0], 0, kvHead);
    addDots(block, queries[0], key, vectors, logits);
    if (kLatent != 0) {
      const HeadVector rope = cachedVector(token.planes[1], params.planes[1], 1, kvHead);
      addDots(block, queries[1], rope, vectors, logits);
    }

    bool4 seen[2];
    UNROLL for (uint t = 0; t < 2; ++t) {
      const uint position = positions[block.lane + t * kTileCluster];
      UNROLL for (uint v = 0; v < 4; ++v) {
        const uint number = min(ownVector + v, task.queries * groupSize - 1);
        seen[t][v] = sees(viewers, number / groupSize, position);
        logits[t][v] = logitOf(params, viewers, kvHead, number, position, seen[t][v], logits[t][v]);
      }
    }
    const bool masked = !allSee(viewers, positions[0], positions[count - 1]);
    const float4 factor =
        raisePeak(state, maxAcross(lanes, max(logits[0], logits[1]), 1, kTileCluster));

    barrier();
    UNROLL for (uint t = 0; t < 2; ++t) {
      weights[block.lane + t * kTileCluster] =
          select(float4(masked ? float(kHidden) : 0.0f), weigh(state, logits[t], seen[t]), seen[t]);
    }

    const HeadVector value =
        cachedVector(token.planes[valuePlane], params.planes[valuePlane], valuePlane, kvHead);
    for (uint chunk = 0; chunk < kValueChunks; ++chunk) {
      const uint offset = firstValue + chunk * kTileChunk;
      if (offset < valueDim) {
        if (chunk > 0) barrier();
        loadTokenChunk(block, value, offset);
        barrier();
        if (4 * block.cluster < vectors && offset + 4 * block.lane < valueDim) {
          addValueChunk(block, weights, count, masked, factor, sums[chunk]);
        }
      }
    }
  }

  state.total = sumAcross(lanes, state.total, 1, kTileCluster);
  for (uint chunk = 0; chunk < kValueChunks; ++chunk) {
    for (uint v = 0; v < 4; ++v) {
      const Result result = {memberOf(params, kvHead, ownVector + v),
                             firstValue + chunk * kTileChunk + 4 * block.lane, state.peak[v],
                             state.total[v], sums[chunk][v]};
      if (4 * block.cluster + v < vectors && result.index < valueDim) {
        emitResult(slots, params, task, viewers.queries, scratch, result);
      }
    }
  }
}
