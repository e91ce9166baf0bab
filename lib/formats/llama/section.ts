// A child state is a sequence of sections. Comparing, encoding and decoding all walk a section in
// the same tiles, so memory stays bounded however large the section is.

import { Runs } from './runs';
import { CHUNK_BYTES, type Source, type Steps } from './steps';

/** Parent bytes that are worth reading in vain to save a read. */
export const READ_SLACK_BYTES = 32 * 1024;

/**
 * `lines` lines of `cells` units of `unitBytes` bytes. The parent has the same at `parentOffset`,
 * but with `parentCells` units to a line. In every line, the cells in `runs` are shared: they are
 * the parent's cells that `runs` names. The others are literal.
 */
export interface Section {
  lines: number;
  cells: number;
  unitBytes: number;
  parentOffset: number;
  parentCells: number;
  runs: Runs;
}

/** A contiguous piece of a section, of at most `CHUNK_BYTES`: whole lines, or part of one. */
export interface Tile extends Section {
  /** Where it starts in its section. */
  offset: number;
  firstCell: number;
}

export function literalSection(length: number): Section {
  return {
    lines: 1,
    cells: length,
    unitBytes: 1,
    parentOffset: 0,
    parentCells: 0,
    runs: new Runs(),
  };
}

export function copySection(parentOffset: number, length: number): Section {
  const runs = new Runs().add(0, 0, length);
  return { ...literalSection(length), parentOffset, parentCells: length, runs };
}

export function byteLength({ lines, cells, unitBytes }: Section): number {
  return lines * cells * unitBytes;
}

export function literalLength({ lines, cells, unitBytes, runs }: Section): number {
  return lines * (cells - runs.total) * unitBytes;
}

export function* tilesOf(section: Section): Generator<Tile> {
  const { lines, cells, unitBytes, parentCells, runs } = section;
  const cellStep = Math.floor(CHUNK_BYTES / unitBytes);
  const lineStep = Math.max(1, Math.floor(cellStep / Math.max(cells, parentCells)));
  for (let line = 0; line < lines; line += lineStep) {
    for (let cell = 0; cell < cells; cell += cellStep) {
      yield {
        lines: Math.min(lineStep, lines - line),
        cells: Math.min(cellStep, cells - cell),
        unitBytes,
        parentOffset: section.parentOffset + line * parentCells * unitBytes,
        parentCells,
        runs: cells <= cellStep ? runs : runs.slice(cell, cell + cellStep),
        offset: (line * cells + cell) * unitBytes,
        firstCell: cell,
      };
    }
  }
}

/** Visits the tile's literal ranges in order: `at` in the tile, `packedAt` among its literals. */
export function forEachLiteral(
  { lines, cells, unitBytes, runs }: Tile,
  visit: (at: number, packedAt: number, length: number) => void,
): void {
  let packedAt = 0;
  for (let line = 0; line < lines; line++) {
    for (let run = 0; run <= runs.length; run++) {
      const start = run === 0 ? 0 : runs.cellEnd(run - 1);
      const length = ((run === runs.length ? cells : runs.cell(run)) - start) * unitBytes;
      if (length > 0) visit((line * cells + start) * unitBytes, packedAt, length);
      packedAt += length;
    }
  }
}

/** Visits the tile's shared ranges: `at` in the tile, `parentAt` in `parentBytes`. */
export function* forEachShared(
  tile: Tile,
  parent: Source,
  visit: (at: number, parentBytes: Uint8Array, parentAt: number, length: number) => void,
): Steps<void> {
  const { lines, cells, unitBytes, parentOffset, parentCells, runs } = tile;
  for (let firstRun = 0; firstRun < runs.length;) {
    const { endRun, low, high } = nextRead(tile, firstRun);
    const length = ((lines - 1) * parentCells + high - low) * unitBytes;
    const bytes = yield* parent.read(parentOffset + low * unitBytes, length);
    for (let line = 0; line < lines; line++) {
      for (let run = firstRun; run < endRun; run++) {
        const at = (line * cells + runs.cell(run)) * unitBytes;
        const parentAt = (line * parentCells + runs.value(run) - low) * unitBytes;
        visit(at, bytes, parentAt, runs.count(run) * unitBytes);
      }
    }
    firstRun = endRun;
  }
}

/** The runs from `firstRun` on that one read of the parent's cells `[low, high)` should serve. */
function nextRead(
  { unitBytes, parentCells, runs }: Tile,
  firstRun: number,
): { endRun: number; low: number; high: number } {
  const lineFitsChunk = parentCells * unitBytes <= CHUNK_BYTES;
  let low = runs.value(firstRun);
  let high = runs.valueEnd(firstRun);
  let wanted = high - low;
  let endRun = firstRun + 1;
  for (; endRun < runs.length; endRun++) {
    const widerLow = Math.min(low, runs.value(endRun));
    const widerHigh = Math.max(high, runs.valueEnd(endRun));
    wanted += runs.count(endRun);
    const isSparse = (widerHigh - widerLow - 2 * wanted) * unitBytes > READ_SLACK_BYTES;
    if (isSparse && !lineFitsChunk) break;
    low = widerLow;
    high = widerHigh;
  }
  return { endRun, low, high };
}
