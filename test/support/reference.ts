// Plain float64 arithmetic to compare the kernels with. It shares nothing with lib/.

import { chunks } from './lists';

export const dot = (a, b) => a.reduce((sum, value, i) => sum + value * b[i], 0);

/** One head's attention over lists of key and value vectors. */
export function attendHead(query, keys, values, options) {
  const { scale, softcap = 0, sinkLogit = -Infinity, biases } = options;
  const logits = keys.map((key, j) => {
    const raw = dot(query, key) * scale;
    return (softcap ? softcap * Math.tanh(raw / softcap) : raw) + (biases?.[j] ?? 0);
  });
  const top = logits.reduce((a, b) => Math.max(a, b), sinkLogit);
  const weights = logits.map((logit) => Math.exp(logit - top));
  const total = weights.reduce((a, b) => a + b, Math.exp(sinkLogit - top));
  return values[0].map((_, d) => weights.reduce((sum, w, j) => sum + w * values[j][d], 0) / total);
}

/**
 * Grouped-query attention of one token. Keys and values are flat lists, one for each position. With
 * `alibiSlopes`, `distances` has each key's position less the query's.
 */
export function attendToken(query, keys, values, options) {
  const { kvHeads, headDim, sinkLogits, alibiSlopes, distances } = options;
  const heads = chunks(query, headDim);
  const valueDim = values[0].length / kvHeads;
  return heads.flatMap((head, h) => {
    const group = Math.floor(h / (heads.length / kvHeads));
    return attendHead(
      head,
      keys.map((key) => key.slice(group * headDim, (group + 1) * headDim)),
      values.map((value) => value.slice(group * valueDim, (group + 1) * valueDim)),
      {
        scale: headDim ** -0.5,
        sinkLogit: sinkLogits?.[h],
        biases: alibiSlopes && distances.map((distance) => alibiSlopes[h] * distance),
        ...options,
      },
    );
  });
}

/** Heads of `dim` values, one after another, turned by RoPE through `by` positions. */
export function turned(values, dim, { frequencies, interleaved = false, offset = 0 }, by) {
  return chunks(values, dim).flatMap((head) => {
    const result = [...head];
    Array.from(frequencies).forEach((frequency, i) => {
      const a = offset + (interleaved ? 2 * i : i);
      const b = a + (interleaved ? 1 : frequencies.length);
      const [cos, sin] = [Math.cos(by * frequency), Math.sin(by * frequency)];
      result[a] = head[a] * cos - head[b] * sin;
      result[b] = head[a] * sin + head[b] * cos;
    });
    return result;
  });
}

const isOdd = (bits) => bits > 0 && isOdd(bits >> 1) !== (bits % 2 === 1);

/** Each block of values times the orthonormal Hadamard matrix of that size. */
export function hadamard(values, size) {
  return chunks(values, size).flatMap((block) =>
    block.map(
      (_, i) => block.reduce((sum, x, j) => (isOdd(i & j) ? sum - x : sum + x), 0) / size ** 0.5,
    ),
  );
}

const FORMATS = {
  f32: { fraction: 23, minExponent: -126, max: 3.4028234663852886e38 },
  f16: { fraction: 10, minExponent: -14, max: 65504 },
  bf16: { fraction: 7, minExponent: -126, max: 3.3895313892515355e38 },
};

const toEven = (x) => (Math.abs(x % 1) === 0.5 ? 2 * Math.round(x / 2) : Math.round(x));

/** `value` as the nearest number of a float type, or the next one in the direction of `round`. */
export function roundTo(dtype, value, round = toEven) {
  if (value === 0 || !Number.isFinite(value)) return value;
  const { fraction, minExponent, max } = FORMATS[dtype];
  let exponent = Math.max(minExponent, Math.floor(Math.log2(Math.abs(value))) - 1);
  while (2 ** (exponent + 1) <= Math.abs(value)) exponent++;
  const step = 2 ** (exponent - fraction);
  const size = Math.abs(round(value / step) * step);
  return Math.sign(value) * (size > max ? Infinity : size);
}

/** The number that 16 bits of f16 or bf16 stand for. */
export function fromBits(dtype, bits) {
  const { fraction, minExponent } = FORMATS[dtype];
  const sign = bits & 0x8000 ? -1 : 1;
  const exponent = (bits & 0x7fff) >> fraction;
  const rest = bits % 2 ** fraction;
  if (exponent === 0x7fff >> fraction) return rest ? NaN : sign * Infinity;
  const mantissa = exponent === 0 ? rest : rest + 2 ** fraction;
  return sign * mantissa * 2 ** (Math.max(exponent - 1, 0) + minExponent - fraction);
}

/** The codes, scale and bias of one group of ordinary values. */
export function quantizeGroup(values, dtype, scaleDtype) {
  const levels = dtype === 'q8' ? 255 : 15;
  const { fround } = Math;
  const bias = roundTo(scaleDtype, Math.min(...values), Math.floor);
  const step = fround(fround(Math.max(...values) - bias) * fround(1 / levels));
  const scale = roundTo(scaleDtype, step, Math.ceil);
  const codeOf = (value) => Math.min(levels, toEven(fround(fround(value - bias) / scale)));
  return { scale, bias, codes: values.map((value) => (scale ? codeOf(value) : 0)) };
}

/** What a cache holds after storing `values`. */
export function stored(values, dtype, { groupSize = 64, scaleDtype = 'f16', ...more } = {}) {
  if (dtype in FORMATS) return Array.from(values, (value) => roundTo(dtype, value));
  if (more.rotate) {
    const codes = stored(hadamard(values, more.headDim), dtype, { groupSize, scaleDtype });
    return hadamard(codes, more.headDim);
  }
  return chunks(values, groupSize).flatMap((group) => {
    const { codes, scale, bias } = quantizeGroup(group, dtype, scaleDtype);
    return codes.map((code) => Math.fround(code * scale + bias));
  });
}
