#include "reference.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace metalkv::test {
namespace {

// Rounds to a value that `dtype` holds, or to infinity. `round` takes a double to an integer.
template <class Round>
float roundTo(DType dtype, float value, Round round) {
  if (dtype == DType::F32 || value == 0 || std::isinf(value)) return value;
  const bool half = dtype == DType::F16;
  const int exponent = std::max(std::ilogb(value), half ? -14 : -126);
  const double step = std::ldexp(1.0, exponent - (half ? 10 : 7));
  const double rounded = round(value / step) * step;
  const bool overflows = std::fabs(rounded) >= (half ? 0x1p16 : 0x1p128);
  return overflows ? std::copysign(INFINITY, value) : static_cast<float>(rounded);
}

uint16_t encodeHalf(DType dtype, float value) {
  const uint32_t bits = bitsOfFloat(value);
  const uint32_t sign = (bits >> 16) & 0x8000;
  if (std::isnan(value)) {
    return dtype == DType::F16 ? sign | 0x7e00 | ((bits & 0x7fffff) >> 13) : (bits >> 16) | 0x40;
  }
  const float size = std::fabs(roundTo(dtype, value, [](double x) { return std::rint(x); }));
  if (dtype == DType::BF16) return sign | (bitsOfFloat(size) >> 16);
  if (std::isinf(size)) return sign | 0x7c00;
  const int exponent = size < 0x1p-14F ? -14 : std::ilogb(size);
  return sign | (((exponent + 14) << 10) + static_cast<int>(std::ldexp(size, 10 - exponent)));
}

float clean(float value, DType scaleType) {
  if (std::isnan(value) || std::fabs(value) < 0x1p-100F) return 0;
  const float limit = scaleType == DType::F16 ? 65504 : 0x1p126F;
  return std::clamp(value, -limit, limit);
}

size_t affineOffset(const Format& format, size_t index) {
  return format.codeBytes() + index / format.groupSize * 2 * bytesOf(format.scaleType);
}

void writeGroup(std::byte* token, const Format& format, const float* values, size_t first) {
  std::vector<float> group(values + first, values + first + format.groupSize);
  for (float& value : group) value = clean(value, format.scaleType);
  const auto [low, high] = std::minmax_element(group.begin(), group.end());
  const float levels = format.dtype == DType::Q8 ? 255 : 15;
  const float bias = roundTo(format.scaleType, *low, [](double x) { return std::floor(x); });
  float scale = (*high - bias) * (1.0F / levels);
  scale = scale < 0x1p-100F
              ? 0
              : roundTo(format.scaleType, scale, [](double x) { return std::ceil(x); });

  std::byte* affine = token + affineOffset(format, first);
  writeFloat(affine, format.scaleType, scale);
  writeFloat(affine + bytesOf(format.scaleType), format.scaleType, bias);
  for (size_t i = first; i < first + group.size(); i++) {
    const float steps = scale == 0 ? 0 : std::rint((group[i - first] - bias) / scale);
    const auto code = static_cast<std::byte>(static_cast<int>(std::clamp(steps, 0.0F, levels)));
    if (format.dtype == DType::Q8) {
      token[i] = code;
    } else {
      token[i / 2] = i % 2 == 0 ? code : token[i / 2] | code << 4;
    }
  }
}

}  // namespace

float floatOf(uint32_t bits) {
  float value = 0;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

uint32_t bitsOfFloat(float value) {
  uint32_t bits = 0;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

float readFloat(const std::byte* source, DType dtype) {
  uint32_t bits = 0;
  std::memcpy(&bits, source, bytesOf(dtype));
  if (dtype != DType::F16) return floatOf(dtype == DType::BF16 ? bits << 16 : bits);

  const uint32_t sign = (bits & 0x8000) << 16;
  const int exponent = static_cast<int>(bits >> 10) & 31;
  const uint32_t mantissa = bits & 0x3ff;
  if (exponent == 31) {
    return floatOf(sign | (mantissa == 0 ? 0x7f800000 : 0x7fc00000 | mantissa << 13));
  }
  const auto units = static_cast<float>(exponent == 0 ? mantissa : mantissa + 1024);
  return floatOf(sign | bitsOfFloat(std::ldexp(units, std::max(exponent, 1) - 25)));
}

void writeFloat(std::byte* target, DType dtype, float value) {
  const uint32_t bits = dtype == DType::F32 ? bitsOfFloat(value) : encodeHalf(dtype, value);
  std::memcpy(target, &bits, bytesOf(dtype));
}

void convertFloat(const std::byte* source, DType from, std::byte* target, DType to) {
  if (from == to) {
    std::memcpy(target, source, bytesOf(to));
  } else {
    writeFloat(target, to, readFloat(source, from));
  }
}

std::vector<float> readToken(const std::byte* token, const Format& format) {
  std::vector<float> values(format.width());
  for (size_t i = 0; i < values.size(); i++) {
    if (!isQuantized(format.dtype)) {
      values[i] = readFloat(token + i * bytesOf(format.dtype), format.dtype);
      continue;
    }
    const std::byte code =
        format.dtype == DType::Q8 ? token[i] : (token[i / 2] >> (i % 2 * 4)) & std::byte{15};
    const std::byte* affine = token + affineOffset(format, i);
    values[i] = std::fma(static_cast<float>(std::to_integer<int>(code)),
                         readFloat(affine, format.scaleType),
                         readFloat(affine + bytesOf(format.scaleType), format.scaleType));
  }
  return values;
}

void writeToken(std::byte* token, const Format& format, const std::vector<float>& values) {
  if (isQuantized(format.dtype)) {
    for (size_t i = 0; i < values.size(); i += format.groupSize) {
      writeGroup(token, format, values.data(), i);
    }
  } else {
    for (size_t i = 0; i < values.size(); i++) {
      writeFloat(token + i * bytesOf(format.dtype), format.dtype, values[i]);
    }
  }
}

}  // namespace metalkv::test
