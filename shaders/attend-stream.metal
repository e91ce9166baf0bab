// Attention for up to 32 query vectors of a KV head, where the cost is that of reading the cache.
//
// Tokens stream from device memory straight into registers, in bursts of 16 bytes a lane. A cluster
// is the lanes that hold one token side by side. Quantized codes are multiplied as they are, and
// their scale and bias are applied to the sums.
//
// A crew is the SIMD groups that go through the same tokens. Up to 8 vectors, each SIMD group is a
// crew by itself. The sums of more do not fit its registers, so the whole threadgroup is one crew:
// its members score different tokens, and then add up different slices of the values.

#include "cursor.h"
#include "softmax.h"

constant uint kVectors [[function_constant(kVectorsIndex)]];    // the most that a task has
constant uint kKeyLanes [[function_constant(kKeyLanesIndex)]];  // in a cluster: 4, 8, 16 or 32
constant uint kValueLanes [[function_constant(kValueLanesIndex)]];
// Where one lane cannot hold the sums of all vectors, this many clusters share each token.
constant uint kValueShares [[function_constant(kValueSharesIndex)]];
// Where those clusters do not fit one SIMD group, this many each take a slice of the head.
constant uint kValueSlices [[function_constant(kValueSlicesIndex)]];
constant uint kCrew [[function_constant(kCrewIndex)]];  // 1, or all SIMD groups of the threadgroup

constant constexpr uint kBlockTokens = 32;  // that a crew scores before it adds their values
constant constexpr uint kInFlight = 4;      // tokens that a lane loads together

inline void waitForCrew() {
  if (kCrew > 1) {
    barrier();
  } else {
    simdgroup_barrier(mem_flags::mem_threadgroup);
  }
}

// Where a lane's burst lies in any token of one plane.
struct BurstPlace {
  uint type;
  uint scaleType;
  uint quads;   // in a burst
  bool exists;  // not in a lane past the end of the head
  uint values;  // in bytes
  uint scales;
};

inline BurstPlace burstPlace(constant Plane& plane, uint type, uint scaleType, uint head,
                             uint index) {
  const uint count = 32 / bytesOf(type, 2);
  const uint first = head * plane.dim + index * count;
  const BurstPlace place = {type,
                            scaleType,
                            count / 4,
                            index * count < plane.dim,
                            bytesOf(type, first),
                            plane.codeBytes + bytesOf(scaleType, 2 * (first >> plane.groupShift))};
  return place;
}

struct Burst {
  uint4 bits;
  float scale;
  float base;  // the bias
};

// Zeros for a token that is null.
inline Burst loadBurst(const device uchar* token, thread const BurstPlace& place) {
  Burst burst = {uint4(0), 0.0f, 0.0f};
  if (token == nullptr || !place.exists) return burst;
  burst.bits = uint4(*reinterpret_cast<const device packed_uint4*>(token + place.values));
  if (isQuantized(place.type)) {
    const uint4 bits = loadScaleAndBias(token + place.scales, place.scaleType, 0);
    const float4 pair = floatsOf(bits, place.scaleType);
    burst.scale = pair.x;
    burst.base = pair.y;
  }
  return burst;
}

// Sums four numbers across a cluster. Lane l gets the sum of component l % 4.
inline float foldAcross(float4 four, uint lane) {
  const bool upper = (lane & 2) != 0;
  const float2 low = float2(four.x, four.y);
  const float2 high = float2(four.z, four.w);
  const float2 two = (upper ? high : low) + simd_shuffle_xor(upper ? low : high, ushort(2));
  const bool odd = (lane & 1) != 0;
  float one = (odd ? two.y : two.x) + simd_shuffle_xor(odd ? two.x : two.y, ushort(1));
  for (uint apart = 4; apart < kKeyLanes; apart *= 2) one += simd_shuffle_xor(one, ushort(apart));
  return one;
}

// The clusters that share each key and take turns at the vectors, so that a block of short keys
// still has work for every lane of a crew.
inline uint keyShares() {
  return max(1U, kCrew * kShuffleWidth * kInFlight / (kBlockTokens * kKeyLanes));
}

inline uint scorerVectors() { return ceilDiv(kVectors, keyShares()); }

// What a lane needs to score keys. Its own vector v is number v * keyShares() + share of the task.
struct Scorer {
  BurstPlace place;
  const threadgroup float4* queries;  // this lane's, of [vectors, quads, kKeyLanes]
  float querySums[kStreamVectors];    // for the bias of quantized keys
  uint vectors;                       // of the task
  uint kvHead;
  uint share;
  uint lane;
  uint member;  // of the crew
};

// The same in all lanes, since they shuffle.
inline bool anyoneScores(thread const Scorer& scorer, uint v) {
  return v < scorerVectors() && v * keyShares() < scorer.vectors;
}

// A lane that is past the task's vectors repeats the last.
inline float4 queryQuad(thread const Scorer& scorer, uint v, uint q) {
  const uint number = min(v * keyShares() + scorer.share, scorer.vectors - 1);
  return scorer.queries[(number * scorer.place.quads + q) * kKeyLanes];
}

// Fills `dots` with this lane's part of the products of its keys and its vectors from `first` on.
inline void multiplyKeys(thread const Scorer& scorer, thread const Burst* keys, uint first,
                         thread float4* dots) {
  UNROLL for (uint v = 0; v < kStreamLaneVectors; ++v) dots[v] = float4(0.0f);
  UNROLL for (uint q = 0; q < scorer.place.quads; ++q) {
    float4 quads[kInFlight];
    UNROLL for (uint t = 0; t < kInFlight; ++t) quads[t] = quadOf(keys[t].bits, kFirstType, q);
    UNROLL for (uint v = 0; v < kStreamLaneVectors; ++v) {
      if (!anyoneScores(scorer, first + v)) continue;
      const float4 query = queryQuad(scorer, first + v, q);
      UNROLL for (uint t = 0; t < kInFlight; ++t) dots[v][t] += dot(query, quads[t]);
    }
  }
  UNROLL for (uint v = 0; v < kStreamLaneVectors; ++v) {
    if (!isQuantized(kFirstType) || !anyoneScores(scorer, first + v)) continue;
    UNROLL for (uint t = 0; t < kInFlight; ++t) {
      dots[v][t] = dots[v][t] * keys[t].scale + scorer.querySums[first + v] * keys[t].base;
    }
  }
}

// Writes the logits [vectors, kBlockTokens] of `count` tokens. A hidden one is -FLT_MAX.
inline void scoreBlock(thread const Slots& slots, constant AttendParams& params,
                       thread const Viewers& viewers, thread const Scorer& scorer,
                       thread Cursor& cursor, uint visit, uint count, threadgroup float* logits) {
  const uint clusters = kShuffleWidth / (kKeyLanes * keyShares());  // that hold different tokens
  const uint cluster = scorer.lane / (kKeyLanes * keyShares());
  const uint atOnce = kInFlight * clusters;
  for (uint first = scorer.member * atOnce; first < count; first += kCrew * atOnce) {
    const uint ownToken = first + scorer.lane % kInFlight * clusters + cluster;
    uint ownPosition = kNone;
    Burst keys[kInFlight];
    UNROLL for (uint t = 0; t < kInFlight; ++t) {
      const uint index = first + t * clusters + cluster;
      CachedToken token = noToken();
      if (index < count) token = visitToken(slots, params, cursor, visit + index);
      if (index == ownToken) ownPosition = token.position;
      keys[t] = loadBurst(token.planes[0], scorer.place);
    }

    const bool writes = scorer.lane % kKeyLanes < kInFlight && ownToken < count;
    UNROLL for (uint done = 0; done < scorerVectors(); done += kStreamLaneVectors) {
      if (!anyoneScores(scorer, done)) continue;
      float4 dots[kStreamLaneVectors];
      multiplyKeys(scorer, keys, done, dots);
      UNROLL for (uint v = 0; v < kStreamLaneVectors; ++v) {
        if (!anyoneScores(scorer, done + v)) continue;
        const float whole = foldAcross(dots[v], scorer.lane);
        const uint number = (done + v) * keyShares() + scorer.share;
        if (writes && number < scorer.vectors) {
          const bool seen = sees(viewers, number / params.groupSize, ownPosition);
          logits[number * kBlockTokens + ownToken] =
              logitOf(params, viewers, scorer.kvHead, number, ownPosition, seen, whole);
        }
      }
    }
  }
}

// A lane's running softmax over its own tokens, for its own vectors.
struct Gatherer {
  BurstPlace place;
  uint burst;  // its number in the head
  uint share;
  uint vectors;  // of the task
  uint cluster;  // among those of the crew that hold different tokens
  float peaks[kStreamLaneVectors];
  float totals[kStreamLaneVectors];
  float bases[kStreamLaneVectors];  // weighted biases of quantized values
  float4 sums[kStreamSumQuads];     // [vectors, quads]
};

// The number in the task of a lane's own vector.
inline uint numberOf(thread const Gatherer& own, uint v) { return v * kValueShares + own.share; }

inline uint valueClusters() { return kShuffleWidth / (kValueLanes * kValueShares); }
inline uint laneVectors() { return ceilDiv(kVectors, kValueShares); }

inline void raiseVector(thread Gatherer& own, uint v, float peak) {
  if (!(peak > own.peaks[v])) return;
  const float factor = exp(own.peaks[v] - peak);
  own.peaks[v] = peak;
  own.totals[v] *= factor;
  own.bases[v] *= factor;
  UNROLL for (uint q = 0; q < own.place.quads; ++q) own.sums[v * own.place.quads + q] *= factor;
}

inline void gatherBlock(thread const Slots& slots, constant AttendParams& params,
                        thread Gatherer& own, thread Cursor& cursor, uint visit, uint count,
                        const threadgroup float* logits) {
  const uint clusters = kCrew / kValueSlices * valueClusters();
  for (uint first = own.cluster; first < count; first += kInFlight * clusters) {
    Burst values[kInFlight];
    UNROLL for (uint t = 0; t < kInFlight; ++t) {
      const uint index = first + t * clusters;
      CachedToken token = noToken();
      if (index < count) token = visitToken(slots, params, cursor, visit + index);
      values[t] = loadBurst(token.planes[1], own.place);
    }

    UNROLL for (uint v = 0; v < laneVectors(); ++v) {
      if (numberOf(own, v) >= own.vectors) continue;
      float4 four = float4(-FLT_MAX);
      UNROLL for (uint t = 0; t < kInFlight; ++t) {
        const uint index = first + t * clusters;
        if (index < count) four[t] = logits[numberOf(own, v) * kBlockTokens + index];
      }
      raiseVector(own, v, largestOf(four));
      UNROLL for (uint t = 0; t < kInFlight; ++t) {
        if (four[t] == -FLT_MAX) continue;  // a hidden value may be NaN
        float weight = exp(four[t] - own.peaks[v]);
        own.totals[v] += weight;
        if (isQuantized(kSecondType)) {
          own.bases[v] += weight * values[t].base;
          weight *= values[t].scale;
        }
        UNROLL for (uint q = 0; q < own.place.quads; ++q) {
          own.sums[v * own.place.quads + q] += quadOf(values[t].bits, kSecondType, q) * weight;
        }
      }
    }
  }
}

// The threadgroup's result: `sums` [vectors, dim / 4], and the others [turns, kStreamVectors]. SIMD
// groups that hold slices of the same tokens have the same turn.
struct Joined {
  threadgroup float4* sums;
  threadgroup float* peaks;
  threadgroup float* totals;
  uint quads;
  uint turns;
};

inline float joinedPeak(thread const Joined& joined, uint v) {
  float peak = -FLT_MAX;
  for (uint i = 0; i < joined.turns; ++i) {
    peak = max(peak, float(joined.peaks[i * kStreamVectors + v]));
  }
  return peak;
}

// Brings all lanes to one peak, and adds up their sums. All threads must call it together.
inline void joinLanes(thread Gatherer& own, thread const Joined& joined, uint simdgroup,
                      uint lane) {
  const uint width = kValueLanes * kValueShares;
  const bool leads = lane < width && own.burst == 0;
  const uint ownTurn = simdgroup / kValueSlices;
  const uint place = ownTurn * kStreamVectors;
  UNROLL for (uint v = 0; v < laneVectors(); ++v) {
    float peak = own.peaks[v];
    for (uint apart = width; apart < kShuffleWidth; apart *= 2) {
      peak = max(peak, simd_shuffle_xor(peak, ushort(apart)));
    }
    if (leads && numberOf(own, v) < own.vectors) joined.peaks[place + numberOf(own, v)] = peak;
  }
  barrier();

  UNROLL for (uint v = 0; v < laneVectors(); ++v) {
    const bool isReal = numberOf(own, v) < own.vectors;
    if (isReal) raiseVector(own, v, joinedPeak(joined, numberOf(own, v)));
    UNROLL for (uint q = 0; q < own.place.quads; ++q) {
      own.sums[v * own.place.quads + q] += own.bases[v];
    }
    for (uint apart = width; apart < kShuffleWidth; apart *= 2) {
      own.totals[v] += simd_shuffle_xor(own.totals[v], ushort(apart));
      UNROLL for (uint q = v * own.place.quads; q < (v + 1) * own.place.quads; ++q) {
        own.sums[q] += simd_shuffle_xor(own.sums[q], ushort(apart));
      }
    }
    if (leads && isReal) joined.totals[place + numberOf(own, v)] = own.totals[v];
  }

  for (uint turn = 0; turn < joined.turns; ++turn) {
    const bool adds = turn == ownTurn && lane < width && own.place.exists;
    UNROLL for (uint v = 0; v < laneVectors(); ++v) {
      if (!adds || numberOf(own, v) >= own.vectors) continue;
      threadgroup float4* sums =
          joined.sums + numberOf(own, v) * joined.quads + own.burst * own.place.quads;
      UNROLL for (uint q = 0; q < own.place.quads; ++q) {
        float4 sum = own.sums[v * own.place.quads + q];
        if (turn > 0) sum += float4(sums[q]);
        sums[q] = sum;
      }
    }
    barrier();
  }
}

kernel void kv_attend_stream(
    SLOT_ARGUMENTS,  // pages [tokens, KV heads, dim]; queries and out [rows, columns, heads, dim]
    ATTEND_ARGUMENTS,
    threadgroup float4* shared [[threadgroup(0)]],  // queries, and at the end sums
    uint3 group [[threadgroup_position_in_grid]],   // (KV head, task, 0)
    uint simdgroup [[simdgroup_index_in_threadgroup]],
    uint simdgroups [[simdgroups_per_threadgroup]], uint lane [[thread_index_in_simdgroup]]) {
  threadgroup float logits[kStreamVectors * kBlockTokens];  // [crews, vectors, tokens]
  threadgroup float peaks[kStreamSimdgroups * kStreamVectors];
  threadgroup float totals[kStreamSimdgroups * kStreamVectors];
  const Slots slots = {{SLOT_POINTERS}};
  const device AttendTask& task = tasks[group.y];
  const Viewers viewers = viewersOf(slots, params, task, allQueries, nodes, scratch);
  const uint vectors = task.queries * params.groupSize;
  const uint index = simdgroup * kShuffleWidth + lane;
  const uint threads = simdgroups * kShuffleWidth;

  Scorer scorer;
  scorer.place =
      burstPlace(params.planes[0], kFirstType, kFirstScaleType, group.x, lane % kKeyLanes);
  scorer.queries = shared + lane % kKeyLanes;
  scorer.vectors = vectors;
  scorer.kvHead = group.x;
  scorer.share = lane / kKeyLanes % keyShares();
  scorer.lane = lane;
  scorer.member = simdgroup % kCrew;
  const uint keyQuads = scorer.place.quads * kKeyLanes;
  for (uint i = index; i < vectors * keyQuads; i += threads) {
    const HeadVector query =
        queryVector(slots, params, viewers, 0, group.x, i / keyQuads, task.begin < task.end);
    const uint place = i % kKeyLanes * scorer.place.quads + i % keyQuads / kKeyLanes;
    shared[i] = readQuad(query, 4 * place, true);
  }
  barrier();
  UNROLL for (uint v = 0; v < scorerVectors(); ++v) {
    scorer.querySums[v] = 0.0f;
    if (!isQuantized(kFirstType) || !anyoneScores(scorer, v)) continue;
    UNROLL for (uint q = 0; q < scorer.place.quads; ++q) {
      scorer.querySums[v] += sumOf(queryQuad(scorer, v, q));
    }
  }

  Gatherer own;
  own.burst = simdgroup % kValueSlices * kValueLanes + lane % kValueLanes;
  own.place = burstPlace(params.planes[1], kSecondType, kSecondScaleType, group.x, own.burst);
  own.share = lane / kValueLanes % kValueShares;
  own.vectors = vectors;
  own.cluster =
      scorer.member / kValueSlices * valueClusters() + lane / (kValueLanes * kValueShares);
  UNROLL for (uint v = 0; v < laneVectors(); ++v) {
    own.peaks[v] = -FLT_MAX;
    own.totals[v] = 0.0f;
    own.bases[v] = 0.0f;
    UNROLL for (uint q = 0; q < own.place.quads; ++q) {
      own.sums[v * own.place.quads + q] = float4(0.0f);
    }
  }

  const uint crew = simdgroup / kCrew;
  const uint tokens =
      ceilDiv(task.end - task.begin, simdgroups / kCrew * kStreamTokens) * kStreamTokens;
  const uint begin = task.begin + crew * tokens;
  const uint end = min(begin + tokens, uint(task.end));
  threadgroup float* ownLogits = logits + crew * kVectors * kBlockTokens;
  Cursor keys = cursorOf(allSegments, task);
  Cursor values = keys;
  for (uint visit = begin; visit < end; visit += kBlockTokens) {
    const uint count = min(end - visit, uint(kBlockTokens));
    scoreBlock(slots, params, viewers, scorer, keys, visit, count, ownLogits);
    waitForCrew();
    gatherBlock(slots, params, own, values, visit, count, ownLogits);
    waitForCrew();
  }

  const Joined joined = {shared, peaks, totals, params.out.dim / 4, simdgroups / kValueSlices};
  joinLanes(own, joined, simdgroup, lane);
  for (uint i = index; i < vectors * joined.quads; i += threads) {
    const uint v = i / joined.quads;
    Result result = {memberOf(params, group.x, v), 4 * (i % joined.quads), joinedPeak(joined, v),
                     0.0f, shared[i]};
    for (uint s = 0; s < joined.turns; ++s) result.total += totals[s * kStreamVectors + v];
    emitResult(slots, params, task, viewers.queries, scratch, result);
  }
}
