// Moves tokens between dense tensors and a cache, for the store, ring and shift kernels. Their
// grid is (lane, token, plane): neighbouring lanes take neighbouring quads of one token.
#pragma once

#include "quantize.h"

// One token of one plane, on both sides. In the cache its heads are adjacent.
struct Move {
  device uchar* cached;  // null for padding
  device uchar* dense;
  ulong headStride;  // on the dense side
  uint denseType;
  uint heads;
  uint dim;
};

// `wraps` tells that the segment's addresses are those of a ring's slot 0.
inline Move findMove(thread const Slots& slots, constant MoveParams& params,
                     const device MoveSegment* segments, uint3 at, bool wraps) {
  const device MoveSegment& segment = segments[findSegment(segments, params.segmentCount, at.y)];
  constant Plane& plane = params.planes[at.z];
  constant Tensor& dense = params.tensors[at.z];
  const uint token = at.y - segment.start;

  uint place = token;
  if (wraps) {
    const uint sinks = params.ringSinks;
    place = segment.position + token;
    if (place >= sinks) place = sinks + (place - sinks) % (params.ringCapacity - sinks);
  }

  Move found;
  found.cached = nullptr;
  if (segment.planes[at.z] != kNoAddress) {
    found.cached = pointerTo(slots, segment.planes[at.z] + ulong(place) * plane.tokenBytes);
  }
  found.dense = pointerTo(slots, dense, segment.row, segment.column + token, 0);
  found.headStride = dense.headStride;
  found.denseType = dense.type;
  found.heads = plane.heads;
  found.dim = plane.dim;
  return found;
}

// A piece is a run of values that one lane moves at once, and never crosses into the next head.
struct Piece {
  device uchar* dense;  // the head's first value
  uint first;           // the index of that value in the cached token
  uint index;           // in the head
};

inline Piece pieceOf(thread const Move& token, uint number, uint size) {
  const uint perHead = ceilDiv(token.dim, size);
  const uint head = token.heads == 1 ? 0U : number / perHead;
  Piece piece;
  piece.dense = token.dense + head * token.headStride;
  piece.first = head * token.dim;
  piece.index = (number - head * perHead) * size;
  return piece;
}

inline void moveIn(thread const Move& token, constant Plane& plane, uint lane, uint lanes) {
  const uint size = isQuantized(plane.type) ? 1U << plane.groupShift : 4U;
  const uint pieces = token.heads * ceilDiv(token.dim, size);
  for (uint number = lane; number < pieces; number += lanes) {
    const Piece piece = pieceOf(token, number, size);
    if (isQuantized(plane.type)) {
      const DenseGroup group = {piece.dense + bytesOf(token.denseType, piece.index),
                                token.denseType};
      quantizeGroup(group, token.cached, plane, number);
    } else {
      const uint4 bits = loadQuad(piece.dense, token.denseType, piece.index, token.dim);
      storeQuad(token.cached + bytesOf(plane.type, piece.first), plane.type, piece.index, token.dim,
                convertQuad(bits, token.denseType, plane.type));
    }
  }
}

inline void moveOut(thread const Move& token, constant Plane& plane, uint lane, uint lanes) {
  const uint pieces = token.heads * ceilDiv(token.dim, 4);
  for (uint number = lane; number < pieces; number += lanes) {
    const Piece piece = pieceOf(token, number, 4);
    uint4 bits = uint4(0);
    if (token.cached != nullptr && isQuantized(plane.type)) {
      bits = dequantizeQuad(token.cached, plane, piece.first + piece.index);
      bits = convertQuad(bits, kF32, token.denseType);
    } else if (token.cached != nullptr) {
      const device uchar* head = token.cached + bytesOf(plane.type, piece.first);
      bits = loadQuad(head, plane.type, piece.index, token.dim);
      bits = convertQuad(bits, plane.type, token.denseType);
    }
    storeQuad(piece.dense, token.denseType, piece.index, token.dim, bits);
  }
}
