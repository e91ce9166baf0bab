// Attention for up to 32 query vectors of a KV head, with both products in SIMD-group matrices.
//
// A head is cut into strips of 32 values. Each SIMD group keeps some strips of all the queries and
// of all the sums in its registers, and loads only those strips of the cache, straight into
// matrices. So a threadgroup loads each byte once and stages none. Only scores and weights go
// through threadgroup memory.

#include "cursor.h"
#include "softmax.h"

constant uint kStrips [[function_constant(kStripsIndex)]];  // for each SIMD group

// The weight of a hidden token is -0, which no other weight is.
constant constexpr uint kHiddenWeight = 0x80000000;

// A lane holds the elements (row, column) and (row, column + 1) of a matrix. The language does not
// promise which; the host checks this kernel's answers before it is used.
struct Seat {
  uint row;
  uint column;
};

inline Seat seatOf(uint lane) {
  const Seat seat = {lane / 16 * 4 + lane % 8 / 2, lane / 8 % 2 * 4 + lane % 2 * 2};
  return seat;
}

// The lane that has the same columns in another row.
inline ushort laneInRow(uint lane, uint row) {
  return ushort(row / 4 * 16 + row % 4 * 2 + (lane & 9));
}

// One strip of eight tokens or sums, a row each. The order of a head's values is free, so a lane
// holds eight adjacent ones, from 4 * column on: two in each matrix.
struct Strip {
  simdgroup_float8x8 parts[4];
};

inline float4 quadIn(thread Strip& strip, uint q) {
  return float4(float(strip.parts[2 * q].thread_elements()[0]),
                float(strip.parts[2 * q].thread_elements()[1]),
                float(strip.parts[2 * q + 1].thread_elements()[0]),
                float(strip.parts[2 * q + 1].thread_elements()[1]));
}

inline void setQuad(thread Strip& strip, uint q, float4 four) {
  UNROLL for (uint i = 0; i < 4; ++i) strip.parts[2 * q + i / 2].thread_elements()[i % 2] = four[i];
}

inline void loadStrip(thread Strip& strip, thread const HeadVector& from, uint index) {
  if (bytesOf(from.type, 8) == 16 && from.values != nullptr && index < from.dim) {
    const uint4 bits =
        uint4(*reinterpret_cast<const device packed_uint4*>(from.values + 2 * index));
    UNROLL for (uint q = 0; q < 2; ++q) setQuad(strip, q, quadOf(bits, from.type, q));
  } else {
    UNROLL for (uint q = 0; q < 2; ++q) setQuad(strip, q, readQuad(from, index + 4 * q, true));
  }
}

// What a thread knows of its place. Query vectors come in blocks of eight.
struct Post {
  Seat seat;
  uint lane;
  uint firstStrip;
  uint kvHead;
  uint firstVector;
  uint vectors;
};

inline uint vectorBlocks() { return kMatrixStrips / kStrips; }

// Where a strip of the keys begins. Those of a RoPE key follow those of its latent.
struct KeyStrip {
  bool isRope;
  bool exists;
  uint first;
};

inline KeyStrip keyStrip(constant AttendParams& params, uint index) {
  const uint latentStrips = ceilDiv(params.planes[0].dim, kStripValues);
  const bool isRope = kLatent != 0 && index >= latentStrips;
  const uint first = (isRope ? index - latentStrips : index) * kStripValues;
  const KeyStrip strip = {isRope, first < params.planes[isRope ? 1 : 0].dim, first};
  return strip;
}

// Fills `queries` [strips, blocks], transposed: a column is a vector.
inline void loadQueries(thread const Slots& slots, constant AttendParams& params,
                        thread const Viewers& viewers, thread const Post& post,
                        thread Strip* queries) {
  UNROLL for (uint i = 0; i < kStrips * vectorBlocks(); ++i) {
    const KeyStrip strip = keyStrip(params, post.firstStrip + i / vectorBlocks());
    const uint first = strip.first + post.seat.row / 2 * 8 + post.seat.row % 2;
    UNROLL for (uint side = 0; side < 2; ++side) {
      const uint v = i % vectorBlocks() * 8 + post.seat.column + side;
      const HeadVector query = queryVector(slots, params, viewers, strip.isRope ? 1 : 0,
                                           post.kvHead, post.firstVector + v, v < post.vectors);
      UNROLL for (uint part = 0; part < 4; ++part) {
        uint bits = 0;
        if (query.values != nullptr && first < query.dim) {
          bits = loadElement(query.values, query.type, first + 2 * part);
        }
        queries[i].parts[part].thread_elements()[side] = floatsOf(uint4(bits), query.type).x;
      }
    }
  }
}

// Stores this SIMD group's share of the products with eight tokens in `scores` [vectors, tokens].
inline void scoreEight(constant AttendParams& params, thread const Post& post,
                       thread const Strip* queries, thread const CachedToken& token,
                       threadgroup float* scores) {
  simdgroup_float8x8 products[kMatrixStrips];
  UNROLL for (uint b = 0; b < vectorBlocks(); ++b) {
    products[b] = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
  }
  UNROLL for (uint s = 0; s < kStrips; ++s) {
    const KeyStrip strip = keyStrip(params, post.firstStrip + s);
    if (!strip.exists) continue;
    HeadVector from = cachedVector(token.planes[0], params.planes[0], 0, post.kvHead);
    if (strip.isRope) from = cachedVector(token.planes[1], params.planes[1], 1, post.kvHead);
    Strip keys;
    loadStrip(keys, from, strip.first + 4 * post.seat.column);
    UNROLL for (uint b = 0; b < vectorBlocks(); ++b) {
      if (8 * b >= post.vectors) continue;
      UNROLL for (uint part = 0; part < 4; ++part) {
        simdgroup_multiply_accumulate(products[b], keys.parts[part],
                                      queries[s * vectorBlocks() + b].parts[part], products[b]);
      }
    }
  }
  UNROLL for (uint b = 0; b < vectorBlocks(); ++b) {
    if (8 * b >= post.vectors) continue;
    simdgroup_store(products[b], scores + 8 * b * kMatrixTokens, kMatrixTokens, ulong2(0), true);
  }
}

// Four adjacent threads weigh one vector, four tokens each. `state` is its peak, its total, and the
// factor by which its earlier sums must shrink.
inline float4 weighFour(float4 logits, bool4 seen, thread float4& state) {
  float peak = max(largestOf(logits), float(state.x));
  for (ushort apart = 1; apart < 4; apart *= 2) peak = max(peak, simd_shuffle_xor(peak, apart));
  const float4 weights = select(as_type<float4>(uint4(kHiddenWeight)), exp(logits - peak), seen);
  float added = sumOf(weights);
  for (ushort apart = 1; apart < 4; apart *= 2) added += simd_shuffle_xor(added, apart);
  const float factor = exp(state.x - peak);
  state = float4(peak, state.y * factor + added, factor, 0.0f);
  return weights;
}

// A weight of zero does not hide a value that is not finite, so such values go one by one.
inline void addVisible(thread const Post& post, thread Strip& values,
                       const threadgroup float* weights, thread Strip& sums) {
  for (uint t = 0; t < 8; ++t) {
    const float weight = weights[post.seat.row * kMatrixTokens + t];
    UNROLL for (uint q = 0; q < 2; ++q) {
      const float4 value = simd_shuffle(quadIn(values, q), laneInRow(post.lane, t));
      if (as_type<uint>(weight) != kHiddenWeight) {
        setQuad(sums, q, quadIn(sums, q) + value * weight);
      }
    }
  }
}

// Adds eight tokens' values to `sums` [strips, blocks], by `weights` [vectors, tokens].
inline void gatherEight(constant AttendParams& params, thread const Post& post,
                        thread const CachedToken& token, const threadgroup float* weights,
                        bool masked, thread Strip* sums) {
  const uint plane = kLatent != 0 ? 0U : 1U;
  const HeadVector from =
      cachedVector(token.planes[plane], params.planes[plane], plane, post.kvHead);
  UNROLL for (uint s = 0; s < kStrips; ++s) {
    const uint first = (post.firstStrip + s) * kStripValues;
    if (first >= from.dim) continue;
    Strip values;
    loadStrip(values, from, first + 4 * post.seat.column);
    const bool guarded =
        masked && !simd_all(all(isfinite(quadIn(values, 0))) && all(isfinite(quadIn(values, 1))));
    UNROLL for (uint b = 0; b < vectorBlocks(); ++b) {
      if (8 * b >= post.vectors) continue;
      thread Strip& sum = sums[s * vectorBlocks() + b];
      if (guarded) {
        addVisible(post, values, weights + 8 * b * kMatrixTokens, sum);
        continue;
      }
      simdgroup_float8x8 block;
      simdgroup_load(block, weights + 8 * b * kMatrixTokens, kMatrixTokens);
      UNROLL for (uint part = 0; part < 4; ++part) {
        simdgroup_multiply_accumulate(sum.parts[part], block, values.parts[part], sum.parts[part]);
      }
    }
  }
}

kernel void kv_attend_matrix(
    SLOT_ARGUMENTS,  // pages [tokens, KV heads, dim]; queries and out [rows, columns, heads, dim]
    ATTEND_ARGUMENTS,
    threadgroup float4* scores [[threadgroup(0)]],  // [SIMD groups, vectors, tokens / 4]
    uint3 group [[threadgroup_position_in_grid]],   // (KV head and block, task, 0)
    uint simdgroup [[simdgroup_index_in_threadgroup]],
    uint simdgroups [[simdgroups_per_threadgroup]], uint lane [[thread_index_in_simdgroup]]) {
  threadgroup float4 weights[8 * kMatrixStrips * kMatrixTokens / 4];  // [vectors, tokens / 4]
  threadgroup float4 states[8 * kMatrixStrips * kMatrixTokens / 4];   // alike in a vector's four
  threadgroup uint positions[kMatrixTokens];
  const Slots slots = {{SLOT_POINTERS}};
  const device AttendTask& task = tasks[group.y];
  const Viewers viewers = viewersOf(slots, params, task, allQueries, nodes, scratch);
  const uint begin = task.begin;
  const uint end = task.end;
  const uint capacity = 8 * vectorBlocks();
  const uint firstVector = group.x % params.blocks * capacity;
  const Post post = {
      seatOf(lane),        lane,
      simdgroup * kStrips, group.x / params.blocks,
      firstVector,         min(task.queries * params.groupSize - firstVector, capacity)};
  threadgroup float* ownScores =
      reinterpret_cast<threadgroup float*>(scores) + simdgroup * capacity * kMatrixTokens;
  const float4 emptyState = float4(-FLT_MAX, 0.0f, 0.0f, 0.0f);

  Strip queries[kMatrixStrips];
  Strip sums[kMatrixStrips];
  if (begin < end) loadQueries(slots, params, viewers, post, queries);
  UNROLL for (uint i = 0; i < 2 * kMatrixStrips; ++i) setQuad(sums[i / 2], i % 2, float4(0.0f));

  Cursor cursor = cursorOf(allSegments, task);
  for (uint visit = begin; visit < end; visit += kMatrixTokens) {
    const uint count = min(end - visit, uint(kMatrixTokens));
    CachedToken tokens[kMatrixTokens / 8];
    UNROLL for (uint e = 0; e < kMatrixTokens / 8; ++e) {
      const uint own = 8 * e + post.seat.row;
      tokens[e] = locate(slots, params, viewers, cursor, visit + own, end);
      if (simdgroup == 0 && post.seat.column == 0) positions[own] = tokens[e].position;
      if (8 * e < count) scoreEight(params, post, queries, tokens[e], ownScores + 8 * e);
    }
    barrier();

    const bool masked = !allSee(viewers, positions[0], positions[count - 1]);
    const uint fours = ceilDiv(post.vectors, 8) * kShuffleWidth;
    for (uint i = simdgroup * kShuffleWidth + lane; i < fours; i += simdgroups * kShuffleWidth) {
      float4 logits = float4(-FLT_MAX);
      bool4 seen = bool4(false);
      if (i / 4 < post.vectors && i % 4 * 4 < count) {
        float4 dots = float4(0.0f);
        for (uint s = 0; s < simdgroups; ++s) dots += float4(scores[s * capacity * 4 + i]);
        const uint number = firstVector + i / 4;
        UNROLL for (uint t = 0; t < 4; ++t) {
          const uint position = positions[i % 4 * 4 + t];
          seen[t] = sees(viewers, number / params.groupSize, position);
          logits[t] = logitOf(params, viewers, post.kvHead, number, position, seen[t], dots[t]);
        }
      }
      float4 state = emptyState;
      if (visit > begin) state = states[i];
      weights[i] = weighFour(logits, seen, state);
      states[i] = state;
    }
    barrier();

    UNROLL for (uint i = 0; i < kStrips * vectorBlocks(); ++i) {
      const uint block = i % vectorBlocks() * 8;
      if (block >= post.vectors) continue;
      const float factor = float4(states[4 * (block + post.seat.row)]).z;
      if (factor == 1.0f) continue;
      UNROLL for (uint q = 0; q < 2; ++q) setQuad(sums[i], q, quadIn(sums[i], q) * factor);
    }
    UNROLL for (uint e = 0; e < kMatrixTokens / 8; ++e) {
      if (8 * e >= count) continue;
      gatherEight(params, post, tokens[e], reinterpret_cast<threadgroup float*>(weights) + 8 * e,
                  masked, sums);
    }
  }

  UNROLL for (uint i = 0; i < kStrips * vectorBlocks(); ++i) {
    const uint v = i % vectorBlocks() * 8 + post.seat.row;
    const uint first = (post.firstStrip + i / vectorBlocks()) * kStripValues + 4 * post.seat.column;
    if (v >= post.vectors || first >= params.out.dim) continue;
    float4 state = emptyState;
    if (begin < end) state = states[4 * v];
    UNROLL for (uint q = 0; q < 2; ++q) {
      const Result result = {memberOf(params, post.kvHead, firstVector + v), first + 4 * q, state.x,
                             state.y, quadIn(sums[i], q)};
      emitResult(slots, params, task, viewers.queries, scratch, result);
    }
  }
}
