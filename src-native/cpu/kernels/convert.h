// Conversion and quantization of runs of values.
#pragma once

#include "cpu/kernels/vector.h"

namespace metalkv::cpu {

template <class Isa, DType kFrom, DType kTo>
METALKV_INLINE void convertVector(const std::byte* source, std::byte* target, uint64_t index) {
  storeFloats<Isa, kTo>(target + index * bytesOf(kTo),
                        loadFloats<Isa, kFrom>(source + index * bytesOf(kFrom)));
}

template <class Isa, DType kFrom, DType kTo>
METALKV_INLINE void convertRun(const std::byte* source, std::byte* target, uint64_t count) {
  if (count < Isa::kLanes) {
    for (size_t i = 0; i < count; i++) {
      storeFloat<kTo>(target + i * bytesOf(kTo), loadFloat<kFrom>(source + i * bytesOf(kFrom)));
    }
    return;
  }
  // The last vector may overlap the one before it.
  const uint64_t last = count - Isa::kLanes;
  for (uint64_t i = 0; i < last; i += Isa::kLanes) {
    convertVector<Isa, kFrom, kTo>(source, target, i);
  }
  convertVector<Isa, kFrom, kTo>(source, target, last);
}

template <class Isa, DType kFrom>
void widen(std::span<const std::byte* const> tokens, size_t offset, size_t count, float* target,
           size_t stride) {
  for (const std::byte* token : tokens) {
    convertRun<Isa, kFrom, DType::F32>(token + offset, reinterpret_cast<std::byte*>(target), count);
    target += stride;
  }
}

// NaN and tiny values become +0, and the rest are clamped to the limit.
template <class Isa>
METALKV_INLINE Vec<Isa> loadCleaned(const float* source, float limit) {
  const Vec<Isa> raw = load<Isa>(source);
  const Vec<Isa> kept = magnitudeOf<Isa>(raw) >= kQuantizeFloor ? raw : Vec<Isa>{};
  return Isa::max(splat<Isa>(-limit), Isa::min(splat<Isa>(limit), kept));
}

template <class Isa>
METALKV_INLINE Affine fitValues(const Format& format, const float* values, float levels) {
  const float limit = quantizeLimit(format.scaleType);
  Vec<Isa> low = splat<Isa>(limit);
  Vec<Isa> high = -low;
  for (uint32_t i = 0; i < format.groupSize; i += Isa::kLanes) {
    const Vec<Isa> cleaned = loadCleaned<Isa>(values + i, limit);
    low = Isa::min(low, cleaned);
    high = Isa::max(high, cleaned);
  }
  return fitGroup(-Isa::largest(-low), Isa::largest(high), levels, format.scaleType);
}

template <class Isa>
void quantize(const Format& format, const float* values, uint32_t count, std::byte* codes,
              Affine* affines) {
  const bool nibbles = format.dtype == DType::Q4;
  const float levels = nibbles ? 15 : 255;
  const float limit = quantizeLimit(format.scaleType);
  const size_t groupSize = format.groupSize;
  const size_t groups = count / groupSize;

  // Fitting a group is one long chain of steps. In a loop of their own, the chains overlap.
  for (size_t group = 0; group < groups; group++) {
    affines[group] = fitValues<Isa>(format, values + group * groupSize, levels);
  }
  for (size_t group = 0; group < groups; group++) {
    const float bias = affines[group].bias;
    const float scale = affines[group].scale == 0 ? kInfinity : affines[group].scale;
    for (size_t i = group * groupSize; i < (group + 1) * groupSize; i += Isa::kLanes) {
      const Vec<Isa> steps = (loadCleaned<Isa>(values + i, limit) - bias) / scale;
      const Vec<Isa> rounded = Isa::min(splat<Isa>(levels), steps) + kRounder;
      const auto code = reinterpret_cast<typename Isa::Bits>(rounded) & 0xff;
      if (nibbles) {
        Isa::storeLow4(codes + i / 2, code);
      } else {
        Isa::storeLow8(codes + i, code);
      }
    }
  }
}

template <class Isa, DType kType>
void decodeGroups(const std::byte* codes, const Affine* affines, uint32_t groups,
                  uint32_t groupSize, float* values) {
  for (uint32_t group = 0; group < groups; group++) {
    const Vec<Isa> scale = splat<Isa>(affines[group].scale);
    const Vec<Isa> bias = splat<Isa>(affines[group].bias);
    for (uint32_t i = 0; i < groupSize; i += Isa::kLanes) {
      store<Isa>(values, kType == DType::Q8 ? Isa::decodeQ8(codes, scale, bias)
                                            : Isa::decodeQ4(codes, scale, bias));
      values += Isa::kLanes;
      codes += Isa::kLanes * bitsOf(kType) / 8;
    }
  }
}

template <class Isa>
void dequantize(const Format& format, const std::byte* codes, const Affine* affines, uint32_t count,
                float* values) {
  const auto decode =
      format.dtype == DType::Q4 ? decodeGroups<Isa, DType::Q4> : decodeGroups<Isa, DType::Q8>;
  decode(codes, affines, count / format.groupSize, format.groupSize, values);
}

}  // namespace metalkv::cpu
