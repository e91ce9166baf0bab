// Products of a block of query vectors with a block of tokens, through threadgroup memory.
//
// Threads form clusters of 16. Cluster t owns vectors 4t to 4t + 3, one in each component of a
// float4, and its lane l owns tokens l and l + 16. For loading, each thread also has a share in one
// vector and in one token.
#pragma once

#include "lanes.h"
#include "vectors.h"

constant constexpr uint kTileCluster = 16;
constant constexpr uint kTilePitch = kTileChunk / 4 + 1;  // odd, to spread rows over memory banks

struct Tile {
  threadgroup float4* vectors;  // [kTileVectors, kTilePitch]
  threadgroup float4* tokens;   // [kTileTokens, kTilePitch]
  uint cluster;
  uint lane;
  uint loadedVector;
  uint loadedToken;
  uint tokenLane;   // this thread's place among those that load its token
  uint tokenLanes;  // how many those are
};

inline Tile makeTile(threadgroup float4* vectors, threadgroup float4* tokens,
                     thread const Lanes& lanes) {
  Tile made;
  made.vectors = vectors;
  made.tokens = tokens;
  made.cluster = lanes.index / kTileCluster;
  made.lane = lanes.index % kTileCluster;
  made.loadedVector = lanes.index / 4;
  made.tokenLanes = lanes.count / kTileTokens;
  made.loadedToken = lanes.index / made.tokenLanes;
  made.tokenLane = lanes.index % made.tokenLanes;
  return made;
}

// How many quads the chunk at `offset` has.
inline uint chunkQuads(uint dim, uint offset) {
  return ceilDiv(min(dim - offset, uint(kTileChunk)), 4);
}

inline void loadChunk(threadgroup float4* row, thread const HeadVector& from, uint offset,
                      uint lane, uint lanes) {
  const uint quads = chunkQuads(from.dim, offset);
  for (uint i = lane; i < quads; i += lanes) row[i] = readQuad(from, offset + 4 * i, false);
}

inline void loadTokenChunk(thread const Tile& block, thread const HeadVector& token, uint offset) {
  loadChunk(block.tokens + block.loadedToken * kTilePitch, token, offset, block.tokenLane,
            block.tokenLanes);
}

// Adds this thread's products to `dots[2]`, given the vector and the token that it helps to load.
// Only the first `vectors` of the block are wanted. All threads must call it together.
inline void addDots(thread const Tile& block, thread const HeadVector& query,
                    thread const HeadVector& key, uint vectors, thread float4* dots) {
  const threadgroup float4* own = block.vectors + 4 * block.cluster * kTilePitch;
  for (uint offset = 0; offset < key.dim; offset += kTileChunk) {
    barrier();
    loadChunk(block.vectors + block.loadedVector * kTilePitch, query, offset, block.lane % 4, 4);
    loadTokenChunk(block, key, offset);
    barrier();
    const uint quads = 4 * block.cluster < vectors ? chunkQuads(key.dim, offset) : 0U;
    for (uint i = 0; i < quads; ++i) {
      UNROLL for (uint t = 0; t < 2; ++t) {
        const uint token = block.lane + t * kTileCluster;
        dots[t] += dotFour(own + i, kTilePitch, block.tokens[token * kTilePitch + i]);
      }
    }
  }
}
