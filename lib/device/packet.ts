// Writes the lists of numbers that src-native/binding/decode.cc reads: one packet an operation.

import type { ByteRange, Extent } from '../memory/page';
import type { Block } from '../memory/slab';
import type { HostArray } from './addon';
import { type Layout, type Plane, type TensorType, TYPE_CODES } from './dtype';

/** A tensor of `[rows, columns, heads, dim]` in a block, or in an array of the caller's. */
export interface Dense {
  readonly source: Block | HostArray;
  /** Bytes from the start of the block. */
  readonly offset: number;
  readonly dtype: TensorType;
  readonly layout: Layout;
  readonly rows: number;
  readonly columns: number;
  readonly heads: number;
  readonly dim: number;
}

/** Extents of one row. The first token is at `column` of the dense tensors; the others follow it. */
export interface RowExtents {
  readonly row: number;
  readonly column: number;
  readonly extents: readonly Extent[];
}

/** A `Rope` that has been checked against its head. */
export interface Rotary {
  readonly frequencies: readonly number[];
  readonly interleaved: boolean;
  readonly offset: number;
}

const HOST_BUFFER = -1;

export class Packet {
  fields = new Float64Array(1024);
  length = 0;
  arrays: HostArray[] = [];

  add(value: number): this {
    if (this.length === this.fields.length) this.grow();
    this.fields[this.length++] = value;
    return this;
  }

  clear(): void {
    this.length = 0;
    this.arrays = [];
  }

  plane(plane: Plane): this {
    for (const field of plane.fields) this.add(field);
    return this;
  }

  address(block: Block, offset: number): this {
    return this.add(block.slab.buffer).add(block.offset + offset);
  }

  dense({ source, offset, dtype, layout, rows, columns, heads, dim }: Dense): this {
    this.add(TYPE_CODES[dtype]).add(layout === 'BHTD' ? 1 : 0);
    this.add(rows).add(columns).add(heads).add(dim);
    if (!ArrayBuffer.isView(source)) return this.address(source, offset);
    this.arrays.push(source);
    return this.add(HOST_BUFFER);
  }

  optionalDense(dense: Dense | undefined): this {
    return dense ? this.add(1).dense(dense) : this.add(0);
  }

  optionalRope(rope: Rotary | undefined): this {
    return rope ? this.add(1).rope(rope) : this.add(0);
  }

  rope(rope: Rotary): this {
    this.add(+rope.interleaved).add(rope.offset).add(rope.frequencies.length);
    for (const frequency of rope.frequencies) this.add(frequency);
    return this;
  }

  ranges(ranges: readonly ByteRange[]): this {
    this.add(ranges.length);
    for (const { block, offset, bytes } of ranges) this.add(bytes).address(block, offset);
    return this;
  }

  /** The extents as segments of `planeCount` planes, from the page's plane `firstPlane`. */
  segments(
    rows: readonly RowExtents[],
    firstPlane: number,
    planeCount: number,
    hasColumns: boolean,
  ): this {
    this.add(rows.reduce((count, { extents }) => count + extents.length, 0));
    for (const { row, column: firstColumn, extents } of rows) {
      let column = firstColumn;
      for (const { page, slot, start, end } of extents) {
        const { block, shape } = page;
        this.add(end - start)
          .add(row)
          .add(start)
          .add(column)
          .add(block.slab.buffer);
        for (let plane = firstPlane; plane < firstPlane + planeCount; plane++) {
          this.add(block.offset + shape.offsetOf(plane, slot));
        }
        if (hasColumns) column += end - start;
      }
    }
    return this;
  }

  /** Apart, so that `add` is small enough to be inlined wherever it is called. */
  private grow(): void {
    const larger = new Float64Array(2 * this.length);
    larger.set(this.fields);
    this.fields = larger;
  }
}
