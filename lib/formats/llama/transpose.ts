/** This many rows at a time stay in the processor's nearest cache. */
const BLOCK = 32;

/** Writes the columns of `source`, which has `rows` rows, as the rows of `target`. */
export function transpose(
  source: Uint8Array,
  target: Uint8Array,
  rows: number,
  elementBytes: number,
): void {
  const Values = elementBytes === 4 ? Int32Array : Uint16Array;
  const count = source.length / elementBytes;
  const from = new Values(source.buffer as ArrayBuffer, source.byteOffset, count);
  const to = new Values(target.buffer as ArrayBuffer, target.byteOffset, count);
  const columns = count / rows;
  for (let top = 0; top < rows; top += BLOCK) {
    const bottom = Math.min(top + BLOCK, rows);
    for (let column = 0; column < columns; column++) {
      for (let row = top; row < bottom; row++) {
        to[column * rows + row] = from[row * columns + column];
      }
    }
  }
}
