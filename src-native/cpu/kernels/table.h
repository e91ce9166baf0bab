// Instantiates every kernel for one instruction set.
#pragma once

#include "cpu/kernels/band.h"
#include "cpu/kernels/convert.h"
#include "cpu/kernels/rotate.h"
#include "cpu/kernels/tile.h"

namespace metalkv::cpu {

template <class Isa, size_t kMembers>
constexpr BandKernels kBandKernels = {
    .score = {scoreBands<Isa, DType::F32, kMembers>, scoreBands<Isa, DType::F16, kMembers>,
              scoreBands<Isa, DType::BF16, kMembers>, nullptr, scoreBands<Isa, DType::Q8, kMembers>,
              scoreBands<Isa, DType::Q4, kMembers>},
    .gather = {gatherBands<Isa, DType::F32, kMembers>, gatherBands<Isa, DType::F16, kMembers>,
               gatherBands<Isa, DType::BF16, kMembers>, nullptr,
               gatherBands<Isa, DType::Q8, kMembers>, gatherBands<Isa, DType::Q4, kMembers>},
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
