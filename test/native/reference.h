// Numbers and stored tokens, written from their definitions and sharing no code with the backend.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/format.h"

namespace metalkv::test {

float floatOf(uint32_t bits);
uint32_t bitsOfFloat(float value);

float readFloat(const std::byte* source, DType dtype);
void writeFloat(std::byte* target, DType dtype, float value);

// Equal types keep their bits, even those of a signalling NaN.
void convertFloat(const std::byte* source, DType from, std::byte* target, DType to);

std::vector<float> readToken(const std::byte* token, const Format& format);
void writeToken(std::byte* token, const Format& format, const std::vector<float>& values);

}  // namespace metalkv::test
