// All of a decoder's arithmetic but attention, in plain JavaScript.

/** A list of rows: one for each token, or for each output of a weight. */
export type Matrix = Float32Array[];

/** Views of `values`, `width` at a time. */
export function rowsOf(values: Float32Array, width: number): Matrix {
  return Array.from({ length: values.length / width }, (_, row) =>
    values.subarray(row * width, (row + 1) * width),
  );
}

/**
 * Each row of `inputs` times the transpose of `weight`. Nearly all the time goes here, so each value
 * that is loaded serves four sums. They run in the same order whatever the batch.
 */
export function multiply(inputs: Matrix, weight: Matrix): Matrix {
  const outputs = inputs.map(() => new Float32Array(weight.length));
  const last = weight.length - 1;
  for (let row = 0; row <= last; row += 4) {
    // Past the end, the last row is repeated, and typed arrays ignore the extra writes.
    const a = weight[row];
    const b = weight[Math.min(row + 1, last)];
    const c = weight[Math.min(row + 2, last)];
    const d = weight[Math.min(row + 3, last)];
    for (let t = 0; t < inputs.length; t++) {
      const x = inputs[t];
      let sumA = 0;
      let sumB = 0;
      let sumC = 0;
      let sumD = 0;
      for (let i = 0; i < x.length; i++) {
        const value = x[i];
        sumA += value * a[i];
        sumB += value * b[i];
        sumC += value * c[i];
        sumD += value * d[i];
      }
      outputs[t][row] = sumA;
      outputs[t][row + 1] = sumB;
      outputs[t][row + 2] = sumC;
      outputs[t][row + 3] = sumD;
    }
  }
  return outputs;
}

export function add(x: Float32Array, y: Float32Array): Float32Array {
  return x.map((value, i) => value + y[i]);
}

/** RMS normalization of each run of `gain.length` values: the whole of `x`, or each of its heads. */
export function normalize(x: Float32Array, gain: Float32Array, epsilon: number): Float32Array {
  const out = x.slice();
  for (const run of rowsOf(out, gain.length)) {
    const meanSquare = run.reduce((sum, value) => sum + value * value, 0) / run.length;
    const scale = 1 / Math.sqrt(meanSquare + epsilon);
    for (let i = 0; i < run.length; i++) run[i] *= scale * gain[i];
  }
  return out;
}

/** RoPE: in each head, turns the pair of value `i` of each half by `position * frequencies[i]`. */
export function rotate(x: Float32Array, position: number, frequencies: number[]): Float32Array {
  const out = new Float32Array(x.length);
  const half = frequencies.length;
  frequencies.forEach((frequency, pair) => {
    const cos = Math.cos(position * frequency);
    const sin = Math.sin(position * frequency);
    for (let i = pair; i < x.length; i += 2 * half) {
      out[i] = x[i] * cos - x[i + half] * sin;
      out[i + half] = x[i] * sin + x[i + half] * cos;
    }
  });
  return out;
}

export function swiglu(gate: Float32Array, up: Float32Array): Float32Array {
  return gate.map((value, i) => (value / (1 + Math.exp(-value))) * up[i]);
}

export function argmax(values: Float32Array): number {
  return values.reduce((best, value, i) => (value > values[best] ? i : best), 0);
}
