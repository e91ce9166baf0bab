// What the tests of moves and of relocations share.
#pragma once

#include <cstddef>
#include <vector>

#include "fixture.h"

namespace metalkv::test {

using Bytes = std::vector<std::byte>;

// Mostly ordinary values of one size, with ties, zeros, subnormals, infinities and NaNs among them.
std::vector<float> awkwardValues(Fixture& f, uint64_t count);

// Any format. Half of the quantized ones are rotated, in blocks of every size.
Format storedFormat(Fixture& f, uint32_t heads);

// As readToken and writeToken, but they hide a rotation, by the steps of docs/architecture.md.
std::vector<float> readValues(const std::byte* token, const Format& format);
void writeValues(std::byte* token, const Format& format, const std::vector<float>& values);

}  // namespace metalkv::test
