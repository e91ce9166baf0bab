// Cuts an attention into parts that each read one set of planes with one set of queries.
#pragma once

#include <utility>
#include <vector>

#include "core/ops.h"

namespace metalkv {

inline bool hasParts(const AttendOp& op) { return op.exact || op.sinkRope; }

// Up to three: the sinks, whose queries are turned by `sinkRope`; the body; the exact tokens. No
// part has `exact`. A backend attends each, and joins their softmaxes as it does those of split-K.
// All have the same queries, runs, output and sink logits, which count once.
inline std::vector<AttendOp> partsOf(AttendOp op) {
  std::optional<ExactPlanes> exact = std::exchange(op.exact, std::nullopt);
  std::optional<Rope> rope = std::exchange(op.sinkRope, std::nullopt);
  std::vector<Segment> segments = std::exchange(op.segments, {});
  const uint32_t exactTokens = exact ? exact->tokens : 0;

  std::vector<AttendOp> parts;
  parts.reserve(3);
  if (rope) {
    AttendOp& sinks = parts.emplace_back(op);
    sinks.portion = {true, false, !exact, exactTokens};
    sinks.sinkRope = std::move(rope);
    for (const Segment& segment : segments) {
      // In a tree that begins among the sinks, a sink may be stored after them.
      const bool beginsAmongSinks = op.runs[segment.row].position < op.sinks;
      if (segment.position < op.sinks || beginsAmongSinks) sinks.segments.push_back(segment);
    }
  }
  const bool hasSinks = parts.empty();
  AttendOp& body = parts.emplace_back(op);
  body.portion = {hasSinks, true, !exact, exactTokens};
  body.segments = std::move(segments);
  if (exact) {
    op.portion = {false, false, true, exactTokens};
    op.planes = std::move(exact->planes);
    op.segments = std::move(exact->segments);
    parts.push_back(std::move(op));
  }
  return parts;
}

}  // namespace metalkv
