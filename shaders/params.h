// What the host and the kernels agree on. It is compiled as both C++ and Metal, so its structs hold
// only fixed-width scalars, which the two lay out alike.
#pragma once

#ifdef __METAL_VERSION__
#include <metal_stdlib>
#define METALKV_CONSTANT constant constexpr
#else
#include <cstdint>
#define METALKV_CONSTANT inline constexpr
#endif

namespace gpu {

// Every buffer that a dispatch touches is bound whole and once, in one of its first `kSlots`
// arguments. Pages and tensors may then share a buffer without two arguments being aliases.
METALKV_CONSTANT uint32_t kSlots = 24;

enum ArgumentIndex {
  kParamsIndex = 24,
  kSegmentsIndex = 25,
  kTasksIndex = 26,
  kQueriesIndex = 27,
  kNodesIndex = 28,
  kScratchIndex = 29,
  kArgumentCount = 30,
};

// A slot in the top byte, and a byte offset below it.
typedef uint64_t Address;
METALKV_CONSTANT uint32_t kSlotShift = 56;
METALKV_CONSTANT Address kNoAddress = 0xffffffffffffffffUL;
METALKV_CONSTANT uint32_t kNone = 0xffffffffU;

// Function constants, all of type uint.
enum ConstantIndex {
  kShuffleIndex = 0,
  kFirstTypeIndex = 1,
  kFirstScaleTypeIndex = 2,
  kSecondTypeIndex = 3,
  kSecondScaleTypeIndex = 4,
  kLatentIndex = 5,
  kValueChunksIndex = 6,
  kVectorsIndex = 7,
  kKeyLanesIndex = 8,
  kValueLanesIndex = 9,
  kValueSharesIndex = 10,
  kValueSlicesIndex = 11,
  kCrewIndex = 12,
  kStripsIndex = 13,
  kConstantCount = 14,
};

// The numbers of metalkv::DType.
METALKV_CONSTANT uint32_t kF32 = 0;
METALKV_CONSTANT uint32_t kF16 = 1;
METALKV_CONSTANT uint32_t kBF16 = 2;
METALKV_CONSTANT uint32_t kQ8 = 4;
METALKV_CONSTANT uint32_t kQ4 = 5;

// Threads that shuffle values among themselves, and the most that reduce together.
METALKV_CONSTANT uint32_t kShuffleWidth = 32;
METALKV_CONSTANT uint32_t kMaxLanes = 128;

// One token of one plane of a cache.
struct Plane {
  uint32_t type;
  uint32_t scaleType;
  uint32_t groupShift;  // log2 of the values that share a scale and a bias
  uint32_t heads;
  uint32_t dim;
  uint32_t codeBytes;  // where the scales and biases begin
  uint32_t tokenBytes;
  uint32_t rotationBlock;  // 0 if it is not rotated
};

// [rows, columns, heads, dim] in either layout. Strides are in bytes.
struct Tensor {
  Address start;  // kNoAddress for a tensor that was not given
  uint64_t rowStride;
  uint64_t columnStride;
  uint64_t headStride;
  uint32_t type;
  uint32_t dim;
};

// ---- Store, ring and shift

// The tokens of a dispatch are numbered through its segments, in order.
struct MoveSegment {
  Address planes[3];  // kNoAddress for padding, which is fetched as zeros
  uint32_t start;     // the number of its first token
  uint32_t row;
  uint32_t column;
  uint32_t position;
};

struct MoveParams {
  Plane planes[3];
  Tensor tensors[3];
  uint32_t segmentCount;
  uint32_t tokens;
  uint32_t lanes;  // threads that share one token of one plane
  uint32_t ringCapacity;
  uint32_t ringSinks;
  uint32_t unused;
};

// The most values of a rotated token that one threadgroup moves.
METALKV_CONSTANT uint32_t kRotatedValues = 1024;

// ---- Relocate

// As metalkv::Angle.
struct Angle {
  float cosine;
  float sine;
};

struct RelocateParams {
  Plane plane;  // the first of each MoveSegment
  uint32_t segmentCount;
  uint32_t tokens;
  uint32_t lanes;  // threads that share one token of floats
  // As in metalkv::Rope.
  uint32_t pairs;
  uint32_t offset;
  uint32_t interleaved;
  // A threadgroup quantizes this part of so many heads again.
  uint32_t partFirst;
  uint32_t partCount;
  uint32_t heads;
};

// ---- Copy

METALKV_CONSTANT uint32_t kCopyBytesPerThread = 64;

// Each threadgroup copies one block. The blocks of a dispatch are numbered through its segments.
struct CopySegment {
  Address source;
  Address target;
  uint64_t bytes;
  uint32_t start;  // the number of its first block
  uint32_t unused;
};

struct CopyParams {
  uint32_t segmentCount;
};

// ---- Attention

// A tile is a block of query vectors against a block of tokens, taken a chunk of values at a time.
// It fits half of the 32 KB of threadgroup memory, since Metal's shader validation doubles it.
METALKV_CONSTANT uint32_t kTileVectors = 16;
METALKV_CONSTANT uint32_t kTileTokens = 32;
METALKV_CONSTANT uint32_t kTileChunk = 64;
METALKV_CONSTANT uint32_t kMaxValueChunks = 8;  // longer values are shared between threadgroups

// The streaming kernel. A quad is four floats.
METALKV_CONSTANT uint32_t kStreamVectors = 32;
METALKV_CONSTANT uint32_t kStreamLaneVectors = 8;  // that one lane works on at a time
METALKV_CONSTANT uint32_t kStreamSumQuads = 16;    // in one lane
METALKV_CONSTANT uint32_t kStreamSimdgroups = 4;
METALKV_CONSTANT uint32_t kStreamTokens = 16;  // the least share of a crew

// The matrix kernel. A SIMD group holds this many strips, each of eight query vectors.
METALKV_CONSTANT uint32_t kMatrixStrips = 4;
METALKV_CONSTANT uint32_t kStripValues = 32;
METALKV_CONSTANT uint32_t kMatrixTokens = 16;

// The tokens of each run are numbered from 0 through its segments, in order of position.
struct KeySegment {
  Address planes[2];
  uint32_t start;  // the number of its first token
  uint32_t count;
  uint32_t position;
  uint32_t unused;
};

METALKV_CONSTANT uint32_t kSinkLogits = 0xfffffffeU;

// As metalkv::TreeNode.
struct TreeNode {
  uint32_t parent;
  uint32_t depth;
  uint32_t enter;
  uint32_t exit;
};

// Where a run's tree is.
struct TreePlace {
  uint32_t start;  // the stored position of its first token; kNone if there is no tree
  uint32_t firstNode;
};

struct Query {
  uint32_t row;
  uint32_t column;
  // It sees the logical positions below `end` that are sinks, or at least `first`.
  uint32_t first;
  uint32_t end;
  uint32_t node;       // in its run's tree, if there is one
  uint32_t position;   // the logical one of its own token
  uint32_t sinkShift;  // the positions between the sinks and its window
  // The rest are offsets in the scratch floats, or kNone. Each has an entry for each head.
  uint32_t prior;   // the peak and total behind the result so far; or kSinkLogits
  uint32_t carry;   // where to leave them for a later round
  uint32_t means;   // the result so far, if `out` is too narrow to hold it between rounds
  uint32_t turned;  // its vectors, if these tokens need them in another basis than the tensor's
};

// Consecutive queries, against one partition of the tokens that they see.
struct AttendTask {
  uint32_t firstQuery;
  uint32_t queries;
  TreePlace tree;
  // Every one of the queries sees the stored positions from `commonFirst` to before `commonEnd`.
  uint32_t commonFirst;
  uint32_t commonEnd;
  uint32_t firstSegment;
  uint32_t segmentCount;
  // Visits [begin, end) go to token `visit` below `sinkEnd`, and to `visit + skip` from there on.
  // With indices, a visit is to a place in the query's list.
  uint32_t begin;
  uint32_t end;
  uint32_t sinkEnd;
  uint32_t skip;
  // Where in the scratch floats a partition leaves its result; kNone if it is the only one.
  uint32_t partial;
  uint32_t partitions;  // for the merge: how many results lie there, one after another
};

// A partial result is its peak, its total, then its weighted sum of values.
METALKV_CONSTANT uint32_t kSoftmaxFloats = 2;

struct AttendParams {
  Plane planes[2];
  Tensor queries[2];
  Tensor out;
  Tensor sinkLogits;
  Tensor slopes;
  Tensor indices;
  uint32_t heads;      // query heads
  uint32_t groupSize;  // query heads for each KV head
  uint32_t blocks;     // threadgroups that share the query vectors of one task and KV head
  uint32_t sinks;
  float scale;
  float softcap;
  uint32_t cursorTokens;  // so many tokens of either plane take less than 4 GiB
  uint32_t unused;
};

struct TurnParams {
  Tensor vectors;
  uint32_t block;  // of the Hadamard matrix; 0 for none
  // RoPE's pair i is the value at firstValue + i * pairStride, and the one pairGap after it.
  uint32_t pairs;
  uint32_t firstValue;
  uint32_t pairStride;
  uint32_t pairGap;
  uint32_t unused;
};

// ---- Top-k

METALKV_CONSTANT uint32_t kSortBlock = 2048;  // candidates that fit threadgroup memory

// One query.
struct TopKTask {
  uint32_t row;
  uint32_t column;
  TreePlace tree;
  uint32_t node;
  uint32_t firstSegment;
  uint32_t segmentCount;
  uint32_t candidates;  // where they lie in the scratch memory, counted in candidates
  uint32_t count;
};

struct TopKParams {
  Plane keys;
  Tensor queries;
  Tensor weights;  // its dim is the number of heads
  Tensor out;      // its dim is k
  // One step of choosing. It takes the first `keptBlocks` of every `spanBlocks`.
  uint32_t spanBlocks;
  uint32_t keptBlocks;
  uint32_t partnerMask;  // block b is merged with block b ^ partnerMask; with 0 it is sorted
  uint32_t unused;
};

}  // namespace gpu
