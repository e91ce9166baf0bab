// Writes the state of one sequence, with its cells in order of position.

import type { FileHandle } from 'node:fs/promises';
import type { Range } from '../../memory/page';
import { writeFully } from '../../util/io/file';
import { forEachOverlapped, rotatingBuffers } from '../../util/io/pacing';
import { encodeWords } from './bytes';
import { type CacheLayout, elementBytesOf, type Rows, SIDES, type StateLayout } from './layout';
import { FILE_MAGIC } from './state';
import { transpose } from './transpose';

/** The most rows that are moved at once. Fewer would cut a transposed V into many short pieces. */
const PARCEL_BYTES = 4 * 2 ** 20;

export interface StateContents {
  readonly tokens: ArrayLike<number>;
  /** The positions to write of each cache. None is empty. */
  readonly ranges: readonly Range[];
  /** Fills `target` with those rows, one after another. A few calls run at once. */
  readRows(rows: Rows, target: Uint8Array): Promise<void>;
  /** What follows the caches, such as recurrent state. */
  readonly tail?: Uint8Array;
}

/** Rows, and where they go: a piece of each of `lines` lines that lie `lineBytes` apart. */
interface Parcel {
  /** What lies between the rows before and these, such as a header. It is written with them. */
  readonly lead: Uint8Array;
  readonly rows: Rows;
  readonly offset: number;
  readonly lines: number;
  readonly lineBytes: number;
  readonly unitBytes: number;
}

/** Fills an empty file, in a bounded amount of memory. `layout` is that of a file. */
export async function writeStateFile(
  file: FileHandle,
  layout: StateLayout,
  contents: StateContents,
): Promise<void> {
  const outline = new Outline(layout, contents);
  const [rowBuffers, fileBuffers] = [rotatingBuffers(), rotatingBuffers()];
  await forEachOverlapped(outline.parcels, async (parcel) => {
    const { lead, rows, offset, lines, lineBytes, unitBytes } = parcel;
    const pieceBytes = (rows.end - rows.start) * unitBytes;
    const buffer = fileBuffers(lead.length + lines * pieceBytes);
    buffer.set(lead);
    const stored = buffer.subarray(lead.length);
    const plain = lines === 1 ? stored : rowBuffers(stored.length);
    await contents.readRows(rows, plain);
    if (lines > 1) transpose(plain, stored, rows.end - rows.start, unitBytes);
    if (pieceBytes === lineBytes) return writeFully(file, buffer, offset - lead.length);
    await writeFully(file, lead, offset - lead.length);
    for (let line = 0; line < lines; line++) {
      const piece = stored.subarray(line * pieceBytes, (line + 1) * pieceBytes);
      await writeFully(file, piece, offset + line * lineBytes);
    }
  });
  const last = outline.takeConstants();
  await writeFully(file, last, outline.size - last.length);
  if (contents.tail) await writeFully(file, contents.tail, outline.size);
}

/** Where all before the tail lies in the file. docs/formats.md draws it. */
class Outline {
  readonly parcels: Parcel[] = [];
  size = 0;
  /** What has been added since the last rows. */
  private readonly constants: Uint8Array[] = [];

  constructor(
    private readonly layout: StateLayout,
    private readonly contents: StateContents,
  ) {
    const { tokens } = contents;
    this.add(encodeWords([FILE_MAGIC, layout.version as number, tokens.length]));
    this.add(encodeWords(tokens));
    layout.caches.forEach((cache, index) => this.addCache(cache, index));
  }

  takeConstants(): Uint8Array {
    return Buffer.concat(this.constants.splice(0));
  }

  private add(bytes: Uint8Array): void {
    this.constants.push(bytes);
    this.size += bytes.length;
  }

  /** The cells go in the first stream. An engine loads them into whichever its sequence uses. */
  private addCache(cache: CacheLayout, index: number): void {
    const { streams, transposedValues, rotation } = cache;
    const range = this.contents.ranges[index];
    this.add(encodeWords([streams, range.end - range.start]));
    this.add(this.cellTable(range));
    const sizes = rotation ? [rotation.keys, rotation.values] : [];
    this.add(encodeWords([Number(transposedValues), cache.keys.length, ...sizes]));
    for (const side of SIDES) {
      const isTransposed = transposedValues && side === 'values';
      cache[side].forEach((format, layer) => {
        const unitBytes = isTransposed ? elementBytesOf(format) : format.rowBytes;
        const lines = format.rowBytes / unitBytes;
        this.add(encodeWords([format.type, unitBytes, isTransposed ? lines : 0]));
        this.addRows({ cache: index, side, layer, ...range }, lines, unitBytes);
      });
    }
    this.add(encodeWords(new Int32Array(streams - 1)));
  }

  private addRows(all: Rows, lines: number, unitBytes: number): void {
    const lineBytes = (all.end - all.start) * unitBytes;
    const step = Math.floor(PARCEL_BYTES / (lines * unitBytes));
    for (let start = all.start; start < all.end; start += step) {
      const rows = { ...all, start, end: Math.min(start + step, all.end) };
      const offset = this.size + (start - all.start) * unitBytes;
      this.parcels.push({ lead: this.takeConstants(), rows, offset, lines, lineBytes, unitBytes });
    }
    this.size += lines * lineBytes;
  }

  /** Each cell is in sequence 0. Its extension has its position as x and y, and then its token. */
  private cellTable({ start, end }: Range): Uint8Array {
    const extWords = this.layout.cellExtBytes / 4;
    const table = new Int32Array((end - start) * (3 + extWords));
    for (let position = start, at = 0; position < end; position++, at += 3 + extWords) {
      table[at] = position;
      table[at + 1] = 1;
      if (extWords > 0) table.fill(position, at + 2, at + 4);
      if (extWords > 2) table[at + 4] = this.contents.tokens[position];
    }
    return new Uint8Array(table.buffer);
  }
}
