import { fromBf16, fromF16, toBf16, toF16 } from '../../lib/formats/llama/floats';
import { range } from '../support/lists';
import { fromBits, roundTo } from '../support/reference';

describe.each([
  ['f16', fromF16, toF16],
  ['bf16', fromBf16, toBf16],
])('%s', (dtype, widen, narrow) => {
  const all = range(0, 2 ** 16);

  test('every value is widened exactly', () => {
    expect(all.filter((bits) => !Object.is(widen(bits), fromBits(dtype, bits)))).toEqual([]);
  });

  test('values on, between and beyond them are rounded to nearest even', () => {
    const between = (bits, part) => widen(bits) + part * (widen(bits + 1) - widen(bits));
    const values = all.flatMap((bits) => [0, 0.499, 0.5, 0.501].map((part) => between(bits, part)));
    const wrong = [...values, 65_519, 65_520, -1e30, 1e-30, 3.4e38, Infinity]
      .map(Math.fround)
      .filter((value) => !Object.is(widen(narrow(value)), roundTo(dtype, value)));
    expect(wrong).toEqual([]);
  });
});
