// Attention for one query a row, where the cost is that of reading the cache.
//
// A threadgroup streams one partition of one KV head from device memory straight into registers,
// once for all the query heads of its group. Its threads form clusters. The lanes of a cluster load
// one token side by side, a quad each, and every float4 of logits or weights covers four query
// heads.

#include "softmax.h"

constant uint kCluster [[function_constant(kClusterIndex)]];      // lanes: 4, 8, 16 or 32
constant uint kLaneQuads [[function_constant(kLaneQuadsIndex)]];  // of one head, in each lane
constant uint kHeadQuads [[function_constant(kHeadQuadsIndex)]];  // query heads of a group, / 4

// Walks one plane, and remembers the segment that it is in.
struct Cursor {
  uint which;
  uint head;
  uint lane;
  uint start;
  uint count;
  const device uchar* first;
};

// This lane's share of four tokens.
struct FourTokens {
  float4 quads[4][kMaxLaneQuads];
};

// Four at a time, so that their loads are in flight together. Those past the end are zeros.
inline FourTokens loadFour(thread const Slots& slots, constant AttendParams& params,
                           const device KeySegment* segments, const device AttendTask& task,
                           thread Cursor& cursor, uint visit) {
  constant Plane& plane = params.planes[cursor.which];
  const device uchar* tokens[4];
  UNROLL for (uint t = 0; t < 4; ++t) {
    tokens[t] = nullptr;
    if (visit + t < task.end) {
      const uint token = tokenAt(task, visit + t);
      if (token >= cursor.start + cursor.count) {
        const device KeySegment& segment =
            segments[findSegment(segments, task.segmentCount, token)];
        cursor.start = segment.start;
        cursor.count = segment.count;
        cursor.first = tokenIn(slots, segment, plane, cursor.which, 0);
      }
      tokens[t] = cursor.first + ulong(token - cursor.start) * plane.tokenBytes;
    }
  }

  FourTokens four;
  UNROLL for (uint t = 0; t < 4; ++t) {
    const HeadVector from = cachedVector(tokens[t], plane, cursor.which, cursor.head);
    UNROLL for (uint q = 0; q < kLaneQuads; ++q) {
      four.quads[t][q] = readQuad(from, 4 * (q * kCluster + cursor.lane), true);
    }
  }
  return four;
}

// The whole products of four query heads with four keys. Lane l gets those of key l % 4.
inline float4 dotAcrossCluster(thread const Lanes& lanes, const threadgroup float4* queries,
                               thread const FourTokens& keys) {
  float4 dots[4];
  UNROLL for (uint t = 0; t < 4; ++t) {
    dots[t] = float4(0.0f);
    UNROLL for (uint q = 0; q < kLaneQuads; ++q) {
      dots[t] += dotFour(queries + q * kCluster, kCluster * kLaneQuads, keys.quads[t][q]);
    }
  }
  const float4 low = foldPair(lanes, dots[0], dots[1], 1);
  const float4 high = foldPair(lanes, dots[2], dots[3], 1);
  return sumAcross(lanes, foldPair(lanes, low, high, 2), 4, kCluster);
}

// What a lane has gathered for four query heads.
struct FourHeads {
  Softmax state;
  float4 sums[4][kMaxLaneQuads];
};

inline void clearHeads(thread FourHeads& heads) {
  heads.state = emptySoftmax();
  UNROLL for (uint h = 0; h < 4; ++h) {
    UNROLL for (uint q = 0; q < kLaneQuads; ++q) heads.sums[h][q] = float4(0.0f);
  }
}

inline void raiseHeads(thread FourHeads& heads, float4 peak) {
  const float4 factor = raisePeak(heads.state, peak);
  UNROLL for (uint h = 0; h < 4; ++h) {
    UNROLL for (uint q = 0; q < kLaneQuads; ++q) heads.sums[h][q] *= factor[h];
  }
}

inline void addValues(thread FourHeads& heads, const threadgroup float4* weights,
                      thread const FourTokens& values) {
  UNROLL for (uint t = 0; t < 4; ++t) {
    const float4 weight = weights[t];
    UNROLL for (uint h = 0; h < 4; ++h) {
      UNROLL for (uint q = 0; q < kLaneQuads; ++q) {
        heads.sums[h][q] += values.quads[t][q] * weight[h];
      }
    }
  }
}

// Joins the clusters: every thread gets the whole softmax, and `sums` [4, quads] the whole sums.
inline void joinClusters(thread const Lanes& lanes, thread FourHeads& heads,
                         threadgroup float4* sums) {
  raiseHeads(heads, maxAcross(lanes, heads.state.peak, kCluster, lanes.count));
  heads.state.total = sumAcross(lanes, heads.state.total, 1, lanes.count);
  UNROLL for (uint h = 0; h < 4; ++h) {
    UNROLL for (uint q = 0; q < kLaneQuads; ++q) {
      const float4 sum = sumAcross(lanes, heads.sums[h][q], kCluster, lanes.count);
      if (lanes.index < kCluster) sums[(h * kLaneQuads + q) * kCluster + lanes.index] = sum;
    }
  }
  barrier();
}

kernel void kv_attend_decode(
    SLOT_ARGUMENTS,  // pages [tokens, KV heads, dim]; queries and out [rows, columns, heads, dim]
    constant AttendParams& params [[buffer(kParamsIndex)]],
    const device KeySegment* allSegments [[buffer(kSegmentsIndex)]],  // [segments of all runs]
    const device AttendTask* tasks [[buffer(kTasksIndex)]],           // [tasks]
    const device Query* allQueries [[buffer(kQueriesIndex)]],         // [queries of all tasks]
    device float* scratch [[buffer(kScratchIndex)]],  // partials [partitions, heads, 2 + dim]
    threadgroup float4* vectors [[threadgroup(0)]],   // [4 * kHeadQuads, quads]: queries, then sums
    uint3 group [[threadgroup_position_in_grid]],     // (KV head, task, 0)
    uint3 local [[thread_position_in_threadgroup]], uint3 size [[threads_per_threadgroup]]) {
  threadgroup float4 exchange[kMaxLanes];
  threadgroup float4 weights[kMaxHeadQuads * kMaxLanes];
  const Slots slots = {{SLOT_POINTERS}};
  const Lanes lanes = {exchange, local.x, size.x};
  const device AttendTask& task = tasks[group.y];
  const device KeySegment* segments = allSegments + task.firstSegment;
  const device Query* queries = allQueries + task.firstQuery;
  const uint end = task.end;
  const uint firstHead = group.x * params.groupSize;
  const uint quads = kCluster * kLaneQuads;
  const uint lane = lanes.index % kCluster;
  const uint clusterStart = lanes.index - lane;

  for (uint i = lanes.index; i < 4 * kHeadQuads * quads; i += lanes.count) {
    const uint head = i / quads;
    const HeadVector query =
        denseVector(slots, params.queries[0], queries[0].row, queries[0].column, firstHead + head,
                    head < params.groupSize && task.begin < end);
    vectors[i] = readQuad(query, 4 * (i % quads), true);
  }
  barrier();

  FourHeads heads[kMaxHeadQuads];
  UNROLL for (uint g = 0; g < kHeadQuads; ++g) clearHeads(heads[g]);
  Cursor keys = {0, group.x, lane, 0, 0, nullptr};
  Cursor values = {1, group.x, lane, 0, 0, nullptr};

  // A block has a token for each thread. Clusters load together, but each lane weighs its own
  // token.
  for (uint block = task.begin; block < end; block += lanes.count) {
    const uint count = min(uint(kCluster), end - block);
    float4 dots[kMaxHeadQuads] = {float4(0.0f), float4(0.0f)};
    for (uint t = 0; t < count; t += 4) {
      const FourTokens four =
          loadFour(slots, params, segments, task, keys, block + clusterStart + t);
      UNROLL for (uint g = 0; g < kHeadQuads; ++g) {
        const float4 whole = dotAcrossCluster(lanes, vectors + 4 * g * quads + lane, four);
        if (lane / 4 == t / 4) dots[g] = whole;
      }
    }

    const bool4 seen = bool4(block + lanes.index < end);
    barrier();
    UNROLL for (uint g = 0; g < kHeadQuads; ++g) {
      const float4 logits = logitsOf(params, dots[g], seen);
      raiseHeads(heads[g], maxAcross(lanes, logits, 1, kCluster));
      weights[g * kMaxLanes + lanes.index] = weigh(heads[g].state, logits, seen);
    }
    barrier();

    for (uint t = 0; t < count; t += 4) {
      const FourTokens four =
          loadFour(slots, params, segments, task, values, block + clusterStart + t);
      UNROLL for (uint g = 0; g < kHeadQuads; ++g) {
        addValues(heads[g], weights + g * kMaxLanes + clusterStart + t, four);
      }
    }
  }

  UNROLL for (uint g = 0; g < kHeadQuads; ++g) {
    threadgroup float4* sums = vectors + 4 * g * quads;
    joinClusters(lanes, heads[g], sums);
    const Softmax state = heads[g].state;
    for (uint i = lanes.index; i < 4 * quads; i += lanes.count) {
      const uint h = i / quads;
      const Result result = {firstHead + 4 * g + h, 4 * (i % quads), state.peak[h], state.total[h],
                             sums[i]};
      if (4 * g + h < params.groupSize && result.index < params.out.dim) {
        emitResult(slots, params, task, queries, scratch, result);
      }
    }
  }
}
