// One encoder for each operation. None waits for the GPU, unless the table buffer is full.
#pragma once

#include <span>

#include "core/ops.h"
#include "metal/attend-kernels.h"
#include "metal/context.h"

namespace metalkv::mtl {

void encode(Context& context, const WriteOp& op);
void encode(Context& context, const FetchOp& op);
void encode(Context& context, const CopyOp& op);
void encode(Context& context, const AttendOp& op);
void encode(Context& context, const TopKOp& op);
void encode(Context& context, const RelocateOp& op);

void encode(Context& context, const AttendOp& op, AttendKernels& kernels);

// Builds what writes, fetches and copies need for these planes.
void prepareMoves(Pipelines& pipelines, std::span<const Format> planes);

// Builds what top-k needs for keys of this type.
void prepareTopK(Pipelines& pipelines, DType keys);

}  // namespace metalkv::mtl
