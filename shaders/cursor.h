// From the visits of a task to the tokens that they reach.
#pragma once

#include "vectors.h"
#include "visibility.h"

struct CachedToken {
  uint position;  // kNone if there is no token, and then the planes are null
  const device uchar* planes[2];
};

inline CachedToken noToken() {
  const CachedToken none = {kNone, {nullptr, nullptr}};
  return none;
}

// Remembers a stretch of adjacent tokens. Within it, an address takes only 32-bit arithmetic.
struct Cursor {
  const device KeySegment* segments;
  uint segmentCount;
  uint sinkEnd;
  uint skip;
  uint start;  // the number of the stretch's first token
  uint count;
  CachedToken first;
};

inline Cursor cursorOf(const device KeySegment* allSegments, const device AttendTask& task) {
  const Cursor cursor = {
      allSegments + task.firstSegment, task.segmentCount, task.sinkEnd, task.skip, 0, 0, noToken()};
  return cursor;
}

inline CachedToken tokenOf(thread const Slots& slots, constant AttendParams& params,
                           const device KeySegment& segment, uint offset) {
  // Both planes lie in one buffer.
  const device uchar* buffer = bufferIn(slots, slotOf(segment.planes[0]));
  CachedToken token = noToken();
  token.position = segment.position + offset;
  UNROLL for (uint which = 0; which < 2; ++which) {
    token.planes[which] = buffer + (offsetOf(segment.planes[which]) +
                                    ulong(offset) * params.planes[which].tokenBytes);
  }
  return token;
}

// For a task without indices.
inline CachedToken visitToken(thread const Slots& slots, constant AttendParams& params,
                              thread Cursor& cursor, uint visit) {
  const uint number = visit < cursor.sinkEnd ? visit : visit + cursor.skip;
  if (number - cursor.start >= cursor.count) {
    const device KeySegment& segment =
        cursor.segments[findSegment(cursor.segments, cursor.segmentCount, number)];
    const uint offset = number - segment.start;
    cursor.start = number;
    cursor.count = min(segment.count - offset, uint(params.cursorTokens));
    cursor.first = tokenOf(slots, params, segment, offset);
  }
  const uint ahead = number - cursor.start;
  const CachedToken token = {cursor.first.position + ahead,
                             {cursor.first.planes[0] + ahead * params.planes[0].tokenBytes,
                              cursor.first.planes[1] + ahead * params.planes[1].tokenBytes}};
  return token;
}

// The last segment that begins at or before `position`, or else the first.
inline uint findPosition(const device KeySegment* segments, uint count, uint position) {
  uint found = 0;
  while (count > 1) {
    const uint lower = count / 2;
    if (segments[found + lower].position <= position) found += lower;
    count -= lower;
  }
  return found;
}

// For any task and any visit. With indices, the task has only this one query.
inline CachedToken locate(thread const Slots& slots, constant AttendParams& params,
                          thread const Viewers& viewers, thread Cursor& cursor, uint visit,
                          uint end) {
  if (visit >= end) return noToken();
  if (params.indices.start == kNoAddress) return visitToken(slots, params, cursor, visit);

  // Read as unsigned, a negative index is later than every query.
  const device Query& query = viewers.queries[0];
  const device uchar* list = pointerTo(slots, params.indices, query.row, query.column, 0);
  const uint logical = reinterpret_cast<const device uint*>(list)[visit];
  if (!inSight(query, viewers.sinks, logical)) return noToken();
  const uint position = storedFor(viewers.tree, query.node, logical);
  const device KeySegment& segment =
      cursor.segments[findPosition(cursor.segments, cursor.segmentCount, position)];
  if (position - segment.position >= segment.count) return noToken();
  return tokenOf(slots, params, segment, position - segment.position);
}
