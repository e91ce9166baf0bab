import { allocate } from './bytes';

const FIELDS = 3;

/**
 * Gives values to some cells, as runs in ascending order of cell: cell `cell(i) + n` has the value
 * `value(i) + n`, for each `n` below `count(i)`. The values are positions, or cells of a parent.
 *
 * A state of millions of cells is usually one run. The table is kept off the JavaScript heap, so a
 * badly fragmented one cannot exhaust it.
 */
export class Runs {
  length = 0;
  /** The number of cells in all runs. */
  total = 0;
  private table = new Float64Array(FIELDS);

  cell(run: number): number {
    return this.table[FIELDS * run];
  }

  value(run: number): number {
    return this.table[FIELDS * run + 1];
  }

  count(run: number): number {
    return this.table[FIELDS * run + 2];
  }

  /** One past the run's last cell. */
  cellEnd(run: number): number {
    return this.cell(run) + this.count(run);
  }

  /** One past the run's last value. */
  valueEnd(run: number): number {
    return this.value(run) + this.count(run);
  }

  /** The smallest half-open range that holds every value. There must be one. */
  valueRange(): { start: number; end: number } {
    const range = { start: Infinity, end: -Infinity };
    for (let run = 0; run < this.length; run++) {
      range.start = Math.min(range.start, this.value(run));
      range.end = Math.max(range.end, this.valueEnd(run));
    }
    return range;
  }

  /** Appends a run, or lengthens the last one if this continues it. */
  add(cell: number, value: number, count: number): this {
    this.total += count;
    const last = this.length - 1;
    if (last >= 0 && this.cellEnd(last) === cell && this.valueEnd(last) === value) {
      this.table[FIELDS * last + 2] += count;
      return this;
    }
    const at = FIELDS * this.length++;
    if (at === this.table.length) {
      const grown = new Float64Array(allocate(2 * this.table.byteLength).buffer);
      grown.set(this.table);
      this.table = grown;
    }
    this.table[at] = cell;
    this.table[at + 1] = value;
    this.table[at + 2] = count;
    return this;
  }

  /** The part that covers the cells `[start, end)`, with `start` as its cell 0. */
  slice(start: number, end: number): Runs {
    const part = new Runs();
    for (let run = this.firstEndingAfter(start); run < this.length && this.cell(run) < end; run++) {
      const first = Math.max(this.cell(run), start);
      const count = Math.min(this.cellEnd(run), end) - first;
      part.add(first - start, this.value(run) + first - this.cell(run), count);
    }
    return part;
  }

  /** The cells that `keep` accepts. It is asked once for each, in order. */
  filter(keep: (cell: number, value: number) => boolean): Runs {
    const kept = new Runs();
    for (let run = 0; run < this.length; run++) {
      const shift = this.value(run) - this.cell(run);
      for (let cell = this.cell(run), end = this.cellEnd(run); cell < end; cell++) {
        if (keep(cell, cell + shift)) kept.add(cell, cell + shift, 1);
      }
    }
    return kept;
  }

  /** The mapping from values to cells, or `null` if two cells have the same value. */
  inverse(): Runs | null {
    const order = new Uint32Array(this.length).map((_, run) => run);
    order.sort((a, b) => this.value(a) - this.value(b));
    const inverse = new Runs();
    let end = -Infinity;
    for (const run of order) {
      if (this.value(run) < end) return null;
      inverse.add(this.value(run), this.cell(run), this.count(run));
      end = this.valueEnd(run);
    }
    return inverse;
  }

  equals(other: Runs): boolean {
    if (other === this) return true;
    if (other.length !== this.length) return false;
    return this.table.subarray(0, FIELDS * this.length).every((n, i) => n === other.table[i]);
  }

  private firstEndingAfter(cell: number): number {
    let low = 0;
    for (let high = this.length; low < high;) {
      const middle = (low + high) >>> 1;
      if (this.cellEnd(middle) > cell) high = middle;
      else low = middle + 1;
    }
    return low;
  }
}
