// A delta's plan lists the child's sections, as instructions made of LEB128 numbers.

import { allocate } from './bytes';
import { MAX_ROW_BYTES } from './cache-reader';
import { damaged, type DeltaHeader } from './header';
import { Runs } from './runs';
import { byteLength, copySection, literalLength, literalSection, type Section } from './section';

const LITERAL = 0;
const COPY = 1;
const CELLS = 2;
const PLANE = 3;

/** Enough for 2^53. */
const MAX_NUMBER_BYTES = 8;

/** What a `CELLS` instruction sets. The planes of a stream nearly always have the same. */
type CellMap = Pick<Section, 'cells' | 'parentCells' | 'runs'>;

/** Builds a plan from the shared parts of a child, given in order. The gaps become literals. */
export class PlanWriter {
  literalBytes = 0;
  /** The K and V bytes that come from the parent. */
  sharedBytes = 0;
  private bytes = allocate(256);
  private length = 0;
  private covered = 0;
  private map?: CellMap;

  copy(offset: number, parentOffset: number, length: number): void {
    if (length === 0) return;
    this.literalUpTo(offset);
    this.write(COPY, parentOffset, length);
    this.covered += length;
  }

  plane(offset: number, section: Section): void {
    if (section.runs.total === 0) return;
    this.literalUpTo(offset);
    this.useMap(section);
    this.write(PLANE, section.parentOffset, section.lines, section.unitBytes);
    this.covered += byteLength(section);
    this.literalBytes += literalLength(section);
    this.sharedBytes += byteLength(section) - literalLength(section);
  }

  finish(stateBytes: number): Uint8Array {
    this.literalUpTo(stateBytes);
    return this.bytes.subarray(0, this.length);
  }

  private literalUpTo(offset: number): void {
    if (offset === this.covered) return;
    this.write(LITERAL, offset - this.covered);
    this.literalBytes += offset - this.covered;
    this.covered = offset;
  }

  private useMap({ cells, parentCells, runs }: CellMap): void {
    const { map } = this;
    if (map?.cells === cells && map.parentCells === parentCells && map.runs.equals(runs)) return;
    this.map = { cells, parentCells, runs };
    this.write(CELLS, cells, parentCells, runs.length);
    for (let run = 0; run < runs.length; run++) {
      const gap = runs.cell(run) - (run === 0 ? 0 : runs.cellEnd(run - 1));
      this.write(gap, runs.value(run), runs.count(run));
    }
  }

  private write(...numbers: number[]): void {
    if (this.length + numbers.length * MAX_NUMBER_BYTES > this.bytes.length) {
      const grown = allocate(2 * this.bytes.length);
      grown.set(this.bytes);
      this.bytes = grown;
    }
    for (let rest of numbers) {
      for (; rest >= 128; rest = Math.floor(rest / 128)) {
        this.bytes[this.length++] = 128 + (rest % 128);
      }
      this.bytes[this.length++] = rest;
    }
  }
}

class PlanReader {
  private at = 0;

  constructor(private readonly bytes: Uint8Array) {}

  get isDone(): boolean {
    return this.at >= this.bytes.length;
  }

  number(min = 0, max = Number.MAX_SAFE_INTEGER): number {
    let value = 0;
    for (let i = 0, scale = 1; i < MAX_NUMBER_BYTES && !this.isDone; i++, scale *= 128) {
      const byte = this.bytes[this.at++];
      value += (byte % 128) * scale;
      if (byte >= 128) continue;
      if (value >= min && value <= max) return value;
      break;
    }
    throw damaged(`its plan has an impossible number before byte ${this.at}`);
  }

  cellMap(): CellMap {
    const cells = this.number(1);
    const parentCells = this.number(1);
    const runs = new Runs();
    for (let left = this.number(1), end = 0; left > 0; left--) {
      const cell = end + this.number();
      const parentCell = this.number();
      const room = Math.min(cells - cell, parentCells - parentCell, parentCells - runs.total);
      const count = this.number(1, room);
      runs.add(cell, parentCell, count);
      end = cell + count;
    }
    return { cells, parentCells, runs };
  }
}

export function* sectionsOf(plan: Uint8Array): Generator<Section> {
  const reader = new PlanReader(plan);
  let map: CellMap | undefined;
  while (!reader.isDone) {
    const instruction = reader.number(LITERAL, PLANE);
    if (instruction === LITERAL) {
      yield literalSection(reader.number(1));
    } else if (instruction === COPY) {
      yield copySection(reader.number(), reader.number(1));
    } else if (instruction === CELLS) {
      map = reader.cellMap();
    } else {
      if (!map) throw damaged('its plan has a plane before any cells');
      const parentOffset = reader.number();
      yield {
        ...map,
        parentOffset,
        lines: reader.number(1),
        unitBytes: reader.number(1, MAX_ROW_BYTES),
      };
    }
  }
}

/**
 * Throws unless the plan agrees with the header. Following one that passes reads only inside the
 * inputs, and writes no more than their two sizes together.
 */
export function checkPlan(plan: Uint8Array, header: DeltaHeader): void {
  let stateBytes = 0;
  let literalBytes = 0;
  let parentBytesUsed = 0;
  for (const section of sectionsOf(plan)) {
    const parentLength = section.lines * section.parentCells * section.unitBytes;
    parentBytesUsed += parentLength;
    if (Math.max(section.parentOffset + parentLength, parentBytesUsed) > header.parentBytes) {
      throw damaged('its plan asks for more than the parent holds');
    }
    stateBytes += byteLength(section);
    literalBytes += literalLength(section);
  }
  if (stateBytes !== header.stateBytes || literalBytes !== header.literalBytes) {
    throw damaged('its plan does not add up to the sizes in its header');
  }
}
