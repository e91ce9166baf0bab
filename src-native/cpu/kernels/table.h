// Instantiates every kernel for one instruction set.
#pragma once

#include "cpu/kernels/band.h"
#include "cpu/kernels/convert.h"
#include "cpu/kernels/tile.h"

namespace metalkv::cpu {

template <class Isa, size_t kRows>
constexpr BandKernels kBandKernels = {
    .score = {scoreBand<Isa, DType::F32, kRows>, scoreBand<Isa, DType::F16, kRows>,
              scoreBand<Isa, DType::BF16, kRows>, nullptr, scoreBand<Isa, DType::Q8, kRows>,
              scoreBand<Isa, DType::Q4, kRows>},
    .gather = {gatherBand<Isa, DType::F32, kRows>, gatherBand<Isa, DType::F16, kRows>,
               gatherBand<Isa, DType::BF16, kRows>, nullptr, gatherBand<Isa, DType::Q8, kRows>,
               gatherBand<Isa, DType::Q4, kRows>},
    .weigh = weighBand<Isa, kRows>,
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
    .quantize = quantize<Isa>,
    .dequantize = dequantize<Isa>,
    .softcap = softcap<Isa>,
    .bands = {kBandKernels<Isa, 1>, kBandKernels<Isa, 2>, kBandKernels<Isa, kBandRows>},
    .tile =
        {
            .score = scoreTile<Isa>,
            .weigh = weighTile<Isa>,
            .gather = gatherTile<Isa>,
            .addRectified = addRectified<Isa>,
            .transpose = transpose<Isa>,
        },
};

}  // namespace metalkv::cpu
