// Instantiates every kernel for one instruction set.
#pragma once

#include "cpu/kernels/band.h"
#include "cpu/kernels/convert.h"
#include "cpu/kernels/gather-codes.h"
#include "cpu/kernels/rotate.h"
#include "cpu/kernels/score-codes.h"
#include "cpu/kernels/tile.h"

namespace metalkv::cpu {

template <class Isa, size_t kMembers>
constexpr BandKernels kBandKernels = {
    .score = {scoreFloats<Isa, DType::F32, kMembers>, scoreFloats<Isa, DType::F16, kMembers>,
              scoreFloats<Isa, DType::BF16, kMembers>, nullptr,
              scoreCodes<Isa, DType::Q8, kMembers>, scoreCodes<Isa, DType::Q4, kMembers>},
    .gather = {gatherFloats<Isa, DType::F32, kMembers>, gatherFloats<Isa, DType::F16, kMembers>,
               gatherFloats<Isa, DType::BF16, kMembers>, nullptr,
               gatherCodes<Isa, DType::Q8, kMembers>, gatherCodes<Isa, DType::Q4, kMembers>},
    .round = roundQueries<Isa, kMembers>,
    .weigh = weighBands<Isa, kMembers>,
};

template <class Isa>
constexpr Kernels kKernels = {
    .name = Isa::kName,
    .lanes = Isa::kLanes,
    .tileMembers = kTileMembers<Isa>,
    .converters = {{
        {nullptr, convertRun<Isa, DType::F32, DType::F16>,
         convertRun<Isa, DType::F32, DType::BF16>},
        {convertRun<Isa, DType::F16, DType::F32>, nullptr,
         convertRun<Isa, DType::F16, DType::BF16>},
        {convertRun<Isa, DType::BF16, DType::F32>, convertRun<Isa, DType::BF16, DType::F16>,
         nullptr},
    }},
    .widen = {widen<Isa, DType::F32>, widen<Isa, DType::F16>, widen<Isa, DType::BF16>},
    .rotation = kRotationKernels<Isa>,
    .quantize = quantize<Isa>,
    .dequantize = dequantize<Isa>,
    .softcap = softcap<Isa>,
    .bands = {kBandKernels<Isa, 1>, kBandKernels<Isa, 2>, kBandKernels<Isa, 3>,
              kBandKernels<Isa, 4>},
    .tile =
        {
            .score = scoreTile<Isa>,
            .hide = hideScores<Isa>,
            .weigh = weighTile<Isa>,
            .gather = gatherTile<Isa>,
            .addRectified = addRectified<Isa>,
            .isFinite = isFinite<Isa>,
            .transpose = transpose<Isa>,
        },
};

}  // namespace metalkv::cpu
