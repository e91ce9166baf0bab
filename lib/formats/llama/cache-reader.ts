// Reads one cache of a llama.cpp sequence state, under a given guess at its layout.
// docs/formats.md draws the layout.

import { viewOf } from './bytes';
import { type CellTable, readCellTable } from './cell-table';
import { cutShort, Malformed } from './malformed';
import { Runs } from './runs';
import type { Source, Steps } from './steps';

// Far above any real value. They are what makes a wrong guess at the layout fail quickly.
export const MAX_STREAMS = 256;
export const MAX_LAYERS = 1024;
const MAX_GGML_TYPE = 255;

/** Also a rule of the delta format. `CHUNK_BYTES` must not be less. */
export const MAX_ROW_BYTES = 2 * 2 ** 20;

export const PLANE_HEADER_BYTES = 12;

/**
 * The keys or values of one layer: `lines` lines, each with `unitBytes` bytes for every cell. Plain
 * rows make one line; a transposed V has a line for each element of a row.
 */
export interface Plane {
  /** The ggml type. */
  type: number;
  offset: number;
  lines: number;
  unitBytes: number;
}

/** The sizes of the Hadamard matrices that keys and values were multiplied by. 0 means none. */
export interface Rotation {
  readonly keys: number;
  readonly values: number;
}

const ROTATION_BYTES = 8;

/** A stream that has cells. Its range is that of its cell table. */
export interface Stream extends CellTable {
  /** Each cell's position. Empty until the layout is settled: a wrong guess could make it huge. */
  positions: Runs;
  transposedValues: boolean;
  /** Recorded from version 4 on. */
  rotation: Rotation | null;
  keys: Plane[];
  values: Plane[];
}

export interface Cache {
  /** `null` for a stream without cells. */
  streams: (Stream | null)[];
  end: number;
  /** Set if its rows each stand for several tokens. */
  compressed?: true;
}

/** What a state does not say about itself. */
export interface Layout {
  cellExtBytes: number;
  hasRotation: boolean;
  hasValues: boolean;
}

/** A plane's shape, or `null` if these bytes cannot be a plane's header. */
export function parsePlaneHeader(
  header: DataView,
  transposed: boolean,
): Omit<Plane, 'offset'> | null {
  const type = header.getUint32(0, true);
  const unitBytes = transposed ? header.getUint32(4, true) : Number(header.getBigUint64(4, true));
  const lines = transposed ? header.getUint32(8, true) : 1;
  const rowBytes = lines * unitBytes;
  const isPlausible = type <= MAX_GGML_TYPE && rowBytes > 0 && rowBytes <= MAX_ROW_BYTES;
  return isPlausible ? { type, lines, unitBytes } : null;
}

export class CacheReader {
  private records = 0;

  /** `tables` remembers cell tables by offset, between guesses with the same `cellExtBytes`. */
  constructor(
    private readonly source: Source,
    private offset: number,
    private readonly layout: Layout,
    private readonly tables: Map<number, CellTable>,
  ) {}

  /** Throws `Malformed`. */
  *read(): Steps<Cache> {
    const streamCount = yield* this.u32('the stream count', 1, MAX_STREAMS);
    const streams: (Stream | null)[] = [];
    while (streams.length < streamCount) streams.push(yield* this.stream());
    return { streams, end: this.offset };
  }

  private *stream(): Steps<Stream | null> {
    const cells = yield* this.u32('the cell count', 0, 2 ** 32);
    if (cells === 0) return null;
    const { source, offset, layout } = this;
    const table =
      this.tables.get(offset) ??
      (yield* readCellTable(source, { offset, cells }, layout.cellExtBytes));
    this.tables.set(table.offset, table);
    this.offset = table.end;
    this.records += cells;

    const transposedValues = (yield* this.u32('the flag for transposed V', 0, 1)) === 1;
    const layers = yield* this.u32('the layer count', 0, MAX_LAYERS);
    const rotation = layout.hasRotation ? yield* this.rotation() : null;
    const keys = yield* this.planes('K', layers, cells, false);
    const valueLayers = this.layout.hasValues ? layers : 0;
    const values = yield* this.planes('V', valueLayers, cells, transposedValues);
    return { ...table, positions: new Runs(), transposedValues, rotation, keys, values };
  }

  private *rotation(): Steps<Rotation> {
    const at = this.skip('the stream header', ROTATION_BYTES);
    const sizes = viewOf(yield* this.source.read(at, ROTATION_BYTES));
    return { keys: sizes.getUint32(0, true), values: sizes.getUint32(4, true) };
  }

  private *planes(name: string, count: number, cells: number, transposed: boolean): Steps<Plane[]> {
    const planes: Plane[] = [];
    for (let layer = 0; layer < count; layer++) {
      const what = `${name} of layer ${layer}`;
      const at = this.skip(what, PLANE_HEADER_BYTES);
      const header = viewOf(yield* this.source.read(at, PLANE_HEADER_BYTES));
      const shape = parsePlaneHeader(header, transposed);
      if (!shape) throw this.malformed(`${what}, at byte ${at}, has no valid type and row size`);
      this.records++;
      planes.push({ ...shape, offset: this.skip(what, cells * shape.lines * shape.unitBytes) });
    }
    return planes;
  }

  private *u32(what: string, min: number, max: number): Steps<number> {
    const at = this.skip(what, 4);
    const value = viewOf(yield* this.source.read(at, 4)).getUint32(0, true);
    if (value >= min && value <= max) return value;
    throw this.malformed(`${what}, at byte ${at}, is ${value} and not from ${min} to ${max}`);
  }

  /** Moves past `length` bytes, and returns where they start. */
  private skip(what: string, length: number): number {
    const start = this.offset;
    this.offset += length;
    if (this.offset > this.source.size) throw this.malformed(cutShort(what, this.source));
    return start;
  }

  private malformed(message: string): Malformed {
    return new Malformed(message, this.records);
  }
}
