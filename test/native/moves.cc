// Writes, fetches and copies give exactly the bits of the reference.
#include "moves.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "cpu/host.h"
#include "cpu/kernels.h"

namespace metalkv::test {
namespace {

float awkwardValue(Fixture& f, float size, bool wild) {
  if (!wild || !f.oneIn(8)) return f.unitValue() * size;
  const uint32_t tie = f.oneOf({0x1000U, 0x8000U});
  return f.oneOf({floatOf(f.anyBits()), floatOf((f.anyBits() & ~(2 * tie - 1)) | tie),
                  floatOf(f.anyBits() & 0x807fffff), floatOf(f.anyBits() | 0x7f800000), 0.0F, -0.0F,
                  INFINITY, -INFINITY, 65520.0F, 0x1p-25F, 0x1p-100F});
}

void clean(std::vector<float>& values, DType scaleType) {
  const float limit = scaleType == DType::F16 ? 65504 : 0x1p118F;
  for (float& value : values) {
    value = std::fabs(value) >= 0x1p-100F ? std::clamp(value, -limit, limit) : 0;
  }
}

std::vector<float> rotatedAsStored(std::vector<float> values, const Format& format) {
  if (!format.rotated) return values;
  clean(values, format.scaleType);
  for (size_t apart = 1; apart < format.rotationBlock(); apart *= 2) {
    for (size_t i = 0; i < values.size(); i++) {
      if ((i & apart) != 0) continue;
      const float first = values[i];
      values[i] = first + values[i + apart];
      values[i + apart] = first - values[i + apart];
    }
  }
  for (float& value : values) value *= static_cast<float>(1 / std::sqrt(format.rotationBlock()));
  clean(values, format.scaleType);
  return values;
}

// The values of one column of a tensor, head after head.
Bytes columnOf(const Dense& dense, uint32_t row, uint32_t column) {
  Bytes bytes;
  for (uint32_t head = 0; head < dense.heads; head++) {
    bytes.insert(bytes.end(), elementOf(dense, row, column, head, 0),
                 elementOf(dense, row, column, head, dense.dim));
  }
  return bytes;
}

Format plainFormat(const Dense& dense) {
  return {.dtype = dense.dtype, .heads = dense.heads, .dim = dense.dim};
}

Bytes recode(const std::byte* token, const Format& from, const Format& to) {
  if (from.dtype == to.dtype) return {token, token + to.tokenBytes()};
  Bytes bytes(to.tokenBytes());
  writeValues(bytes.data(), to, readValues(token, from));
  return bytes;
}

void fillAwkwardly(Fixture& f, const Dense& dense) {
  const Format vector = headFormat(dense);
  for (uint64_t at = 0; at < dense.bytes(); at += vector.tokenBytes()) {
    writeToken(dense.data() + at, vector, awkwardValues(f, dense.dim));
  }
}

// Random planes, and rows that each cover a random part of the columns.
struct Move {
  std::vector<Format> formats;
  std::vector<PlaneMove> planes;
  std::vector<Segment> segments;
  std::vector<uint32_t> leftPad;

  explicit Move(Fixture& f) {
    const uint32_t rows = f.between(1, 3);
    const uint32_t columns = f.oneOf({1U, 5U, 40U, 150U});
    for (uint32_t count = f.between(1, kMaxPlanes); count > 0; count--) {
      const Format format = formats.emplace_back(storedFormat(f, f.oneOf({1U, 2U, 9U})));
      planes.push_back(
          {format, f.dense(f.floatType(), f.layout(), rows, columns, format.heads, format.dim)});
    }
    for (uint32_t row = 0; row < rows; row++) {
      leftPad.push_back(f.between(0, columns / 2));
      const uint32_t count = columns - leftPad[row] - f.between(0, columns / 3);
      f.addSegments(segments, formats, row, f.between(0, 50), leftPad[row], count);
    }
  }
};

void expectStored(const std::byte* token, const PlaneMove& plane, uint32_t row, uint32_t column) {
  const Bytes expected =
      recode(columnOf(plane.dense, row, column).data(), plainFormat(plane.dense), plane.format);
  expect(std::equal(expected.begin(), expected.end(), token),
         "a stored token has the reference's bits");
}

void writes(Fixture& f) {
  const Move move(f);
  for (const PlaneMove& plane : move.planes) fillAwkwardly(f, plane.dense);
  const WriteOp op{move.planes, move.segments, {}};
  if (f.oneIn(5)) {
    cpu::write(op);
  } else {
    f.run(op);
  }
  for (uint32_t row = 0; row < move.leftPad.size(); row++) {
    for (const Token& token : tokensOf(move.segments, move.formats, row)) {
      for (size_t i = 0; i < move.planes.size(); i++) {
        expectStored(token.planes[i], move.planes[i], row, token.column);
      }
    }
  }
}

void ringWrites(Fixture& f) {
  const uint32_t sinks = f.between(0, 4);
  const uint32_t turning = f.between(1, 60);
  const uint32_t position = f.oneOf({0U, f.between(0, 200), kMaxPosition - 100});
  const uint32_t count = f.between(1, turning + (position < sinks ? sinks - position : 0));
  const Format format = storedFormat(f, 2);
  const PlaneMove plane{format, f.dense(f.floatType(), f.layout(), 1, count + 1, 2, format.dim)};
  fillAwkwardly(f, plane.dense);
  Buffer* ring = f.buffer((sinks + turning) * format.tokenBytes());
  f.run(WriteOp{{plane}, {{ring, {}, count, 0, position, 1}}, Ring{sinks + turning, sinks}});

  for (uint32_t i = 0; i < count; i++) {
    const uint32_t at = position + i;
    std::byte* slot =
        ring->data() + (at < sinks ? at : sinks + (at - sinks) % turning) * format.tokenBytes();
    expectStored(slot, plane, 0, i + 1);
    std::memset(slot, 0xff, format.tokenBytes());
  }
  const Bytes rest(ring->data(), ring->data() + ring->size());
  expect(rest == Bytes(rest.size(), std::byte{0xff}), "other slots are untouched");
}

void fetches(Fixture& f) {
  const Move move(f);
  for (uint32_t row = 0; row < move.leftPad.size(); row++) {
    for (const Token& token : tokensOf(move.segments, move.formats, row)) {
      for (size_t i = 0; i < move.formats.size(); i++) {
        const Format& format = move.formats[i];
        writeToken(token.planes[i], format, awkwardValues(f, format.width()));
        // Files may hold negative scales.
        if (isQuantized(format.dtype) && f.oneIn(3)) {
          token.planes[i][format.codeBytes() + bytesOf(format.scaleType) - 1] ^= std::byte{0x80};
        }
      }
    }
  }
  f.run(FetchOp{move.planes, move.segments, move.leftPad});

  for (uint32_t row = 0; row < move.leftPad.size(); row++) {
    const std::vector<Token> tokens = tokensOf(move.segments, move.formats, row);
    const uint32_t pad = move.leftPad[row];
    for (size_t i = 0; i < move.planes.size(); i++) {
      const Dense& dense = move.planes[i].dense;
      for (uint32_t column = 0; column < dense.columns; column++) {
        Bytes expected(plainFormat(dense).tokenBytes(),
                       column < pad ? std::byte{0} : std::byte{0xff});
        if (column >= pad && column - pad < tokens.size()) {
          expected = recode(tokens[column - pad].planes[i], move.formats[i], plainFormat(dense));
        }
        expect(columnOf(dense, row, column) == expected,
               "a fetched column has the reference's bits");
      }
    }
  }
}

// Both the routine that attention uses, and the steps that the other tests expect.
void rotations(Fixture& f) {
  for (const uint32_t dim : {32U, 64U, 96U, 128U, 192U, 512U}) {
    const Format format{DType::Q8, DType::F32, 32, 3, dim, true};
    const uint32_t block = format.rotationBlock();
    std::vector<float> values(format.width());
    std::generate(values.begin(), values.end(), [&] { return f.unitValue(); });
    std::vector<float> rotated = values;
    cpu::fastestKernels().rotation.rotate(rotated.data(), rotated.size(), block);
    expect(rotated == rotatedAsStored(values, format), "a rotation takes the documented steps");
    for (uint32_t i = 0; i < values.size(); i++) {
      double sum = 0;
      for (uint32_t j = 0; j < block; j++) {
        sum += (std::popcount(i & j) % 2 == 0 ? 1.0 : -1.0) * values[i / block * block + j];
      }
      expect(std::fabs(sum / std::sqrt(block) - rotated[i]) < 2e-6,
             "a rotation multiplies by Sylvester's matrix");
    }
  }
}

// Every 16-bit value, and as f32 each of those with the floats at and around the tie above it.
Bytes edgeValues(DType dtype, DType near) {
  Bytes bytes;
  const auto add = [&](uint32_t bits) {
    const auto* start = reinterpret_cast<const std::byte*>(&bits);
    bytes.insert(bytes.end(), start, start + bytesOf(dtype));
  };
  for (uint32_t half = 0; half <= 0xffff; half++) {
    if (dtype != DType::F32) {
      add(half);
      continue;
    }
    const uint32_t next = half + 1;
    const float low = readFloat(reinterpret_cast<const std::byte*>(&half), near);
    const float high = readFloat(reinterpret_cast<const std::byte*>(&next), near);
    const uint32_t tie = bitsOfFloat(low / 2 + high / 2);
    for (const uint32_t bits : {bitsOfFloat(low), tie - 1, tie, tie + 1}) add(bits);
  }
  return bytes;
}

void conversions(Fixture& f) {
  for (const DType from : {DType::F32, DType::F16, DType::BF16}) {
    for (const DType to : {DType::F32, DType::F16, DType::BF16}) {
      const Bytes source = edgeValues(from, to == DType::F32 ? DType::BF16 : to);
      const uint32_t count = from == DType::F32 ? 4 << 16 : 1 << 16;
      Bytes expected(size_t{count} * bytesOf(to));
      for (size_t i = 0; i < count; i++) {
        convertFloat(&source[i * bytesOf(from)], from, &expected[i * bytesOf(to)], to);
      }

      const Dense dense = f.dense(from, Layout::BTHD, 1, 1, 1, count);
      std::copy(source.begin(), source.end(), dense.data());
      Buffer* target = f.buffer(expected.size());
      f.run(WriteOp{
          {{{.dtype = to, .heads = 1, .dim = count}, dense}}, {{target, {}, 1, 0, 0, 0}}, {}});
      expect(std::equal(expected.begin(), expected.end(), target->data()),
             "a write converts exactly");

      Bytes unaligned(expected.size() + 1);
      cpu::convert(source.data(), from, &unaligned[1], to, count);
      expect(std::equal(expected.begin(), expected.end(), &unaligned[1]),
             "the host converts exactly");
    }
  }
}

void copies(Fixture& f) {
  CopyOp op;
  for (uint32_t count = f.between(1, 4); count > 0; count--) {
    const uint64_t bytes = uint64_t{2} * f.between(1, f.oneOf({10U, 1000000U}));
    const Copy copy{f.buffer(bytes + 6), 6, f.buffer(bytes + 4), 2, bytes};
    for (uint64_t i = 0; i < bytes; i++) {
      copy.source->data()[6 + i] = static_cast<std::byte>(i % 251);
    }
    op.copies.push_back(copy);
  }
  f.run(op);
  for (const Copy& copy : op.copies) {
    const std::byte* target = copy.target->data() + 2;
    expect(std::memcmp(copy.source->data() + 6, target, copy.bytes) == 0, "the bytes are copied");
    expect(target[-1] == std::byte{0xff} && target[copy.bytes] == std::byte{0xff},
           "their neighbours are untouched");
  }
}

}  // namespace

std::vector<float> awkwardValues(Fixture& f, uint64_t count) {
  const float size = f.oneOf({1.0F, 1.0F, 0.0F, 1e-6F, 1e-29F, 3e4F, 1e38F});
  const float shift = f.oneOf({0.0F, 0.0F, 5 * size, -0.5F});
  const bool wild = f.oneIn(2);
  std::vector<float> values(count);
  for (float& value : values) {
    value = shift == 0 ? awkwardValue(f, size, wild) : awkwardValue(f, size, wild) + shift;
  }
  return values;
}

Format storedFormat(Fixture& f, uint32_t heads) {
  Format format = f.format(heads);
  format.rotated = isQuantized(format.dtype) && f.oneIn(2);
  if (format.rotated && f.oneIn(3)) format.dim = format.groupSize * f.oneOf({3U, 4U});
  return format;
}

std::vector<float> readValues(const std::byte* token, const Format& format) {
  return rotatedAsStored(readToken(token, format), format);
}

void writeValues(std::byte* token, const Format& format, const std::vector<float>& values) {
  writeToken(token, format, rotatedAsStored(values, format));
}

std::vector<Test> moveTests() {
  return {{"writes convert and quantize", writes, 40},
          {"ring writes wrap behind the sinks", ringWrites, 40},
          {"fetches convert, dequantize and pad", fetches, 40},
          {"rotations are Hadamard's", rotations, 1},
          {"conversions round every tie to even", conversions, 1},
          {"copies move their bytes and no others", copies, 8}};
}

}  // namespace metalkv::test
