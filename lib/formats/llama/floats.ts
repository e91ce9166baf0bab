// The bits of f16 and bf16, which Node 20 has no arrays for. Narrowing rounds to nearest even.

const float = new Float32Array(1);
const bits = new Int32Array(float.buffer);

const INFINITY = 0x7f800000;
/** The difference between the exponent biases of f32 and f16, in its place in an f32. */
const REBIAS = (127 - 15) << 23;

export function fromF16(half: number): number {
  const magnitude = half & 0x7fff;
  if (magnitude < 0x400) return (half & 0x8000 ? -magnitude : magnitude) * 2 ** -24;
  const widened = magnitude >= 0x7c00 ? (magnitude << 13) | INFINITY : (magnitude << 13) + REBIAS;
  bits[0] = ((half & 0x8000) << 16) | widened;
  return float[0];
}

export function toF16(value: number): number {
  float[0] = value;
  const sign = (bits[0] >>> 16) & 0x8000;
  const magnitude = bits[0] & 0x7fffffff;
  if (magnitude > INFINITY) return sign | 0x7e00;
  if (magnitude >= REBIAS + (1 << 23)) {
    return sign | Math.min(roundOff(magnitude - REBIAS, 13), 0x7c00);
  }
  // Next to 0.5, an f32 has the steps of a subnormal f16, so the addition does the rounding.
  float[0] = Math.abs(float[0]) + 0.5;
  return sign | (bits[0] & 0x7ff);
}

export function fromBf16(half: number): number {
  bits[0] = half << 16;
  return float[0];
}

export function toBf16(value: number): number {
  float[0] = value;
  return Number.isNaN(value) ? 0x7fc0 : roundOff(bits[0], 16);
}

/** Drops the lowest `count` bits. */
function roundOff(word: number, count: number): number {
  return (word + (1 << (count - 1)) - 1 + ((word >>> count) & 1)) >>> count;
}
