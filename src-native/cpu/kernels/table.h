// Instantiates every kernel for one instruction set.
#pragma once

#include "cpu/kernels/band.h"
#include "cpu/kernels/convert.h"
#include "cpu/kernels/tile.h"

namespace metalkv::cpu {

template <class Isa, size_t kRows>
constexpr BandKernels kBandKernels = {
    .score = {scoreBands<Isa, DType::F32, kRows>, scoreBands<Isa, DType::F16, kRows>,
              scoreBands<Isa, DType::BF16, kRows>, nullptr, scoreBands<Isa, DType::Q8, kRows>,
              scoreBands<Isa, DType::Q4, kRows>},
    .gather = {gatherBands<Isa, DType::F32, kRows>, gatherBands<Isa, DType::F16, kRows>,
               gatherBands<Isa, DType::BF16, kRows>, nullptr, gatherBands<Isa, DType::Q8, kRows>,
               gatherBands<Isa, DType::Q4, kRows>},
    .weigh = weighBands<Isa, kRows>,
};

template <class Isa>
constexpr Kernels kKernels = {
    .name = Isa::kName,
    .lanes = Isa::kLanes,
    .tileRows = kTileRows<Isa>,
    .converters = {{
        {nullptr, convertRun<Isa, DType::F32, DType::F16>,
         convertRun<Isa, DType::F32, DType::BF16>},
        {convertRun<Isa, DType::F16, DType::F32>, nullptr,
         convertRun<Isa, DType::F16, DType::BF16>},
        {convertRun<Isa, DType::BF16, DType::F32>, convertRun<Isa, DType::BF16, DType::F16>,
         nullptr},
    }},
    .widen = {widen<Isa, DType::F32>, widen<Isa, DType::F16>, widen<Isa, DType::BF16>},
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
