import { type ByteRange, viewOf } from './bytes';
import { cutShort, Malformed } from './malformed';
import type { Runs } from './runs';
import { CHUNK_BYTES, type Source, type Steps } from './steps';

const MAX_SEQUENCES_PER_CELL = 256;

/** A cell's position and the number of its sequences. Its extension and their ids follow. */
const CELL_HEADER_BYTES = 8;

export interface CellTable extends ByteRange {
  cells: number;
  /** The highest position of any cell. */
  lastPosition: number;
  /** The most sequences that any cell belongs to. */
  mostSequences: number;
}

/** Measures a table, and adds its cells to `positions` if that is given. Throws `Malformed`. */
export function* readCellTable(
  source: Source,
  { offset, cells }: { offset: number; cells: number },
  extBytes: number,
  positions?: Runs,
): Steps<CellTable> {
  const table = { offset, end: offset, cells: 0, lastPosition: 0, mostSequences: 0 };
  while (table.cells < cells) {
    // No cell is shorter than this allows, so the chunk never reaches past the table.
    const leastBytes = (cells - table.cells) * (CELL_HEADER_BYTES + extBytes);
    if (table.end + leastBytes > source.size) {
      throw new Malformed(cutShort('the cell table', source), table.cells);
    }
    const chunk = yield* source.read(table.end, Math.min(leastBytes, CHUNK_BYTES));
    extend(table, viewOf(chunk), extBytes, positions);
  }
  return table;
}

/** Adds the cells that begin in `chunk`, which starts at the table's end. */
function extend(table: CellTable, chunk: DataView, extBytes: number, positions?: Runs): void {
  let at = 0;
  for (; at + CELL_HEADER_BYTES <= chunk.byteLength; table.cells++) {
    const position = chunk.getInt32(at, true);
    const sequences = chunk.getUint32(at + 4, true);
    if (position < 0 || sequences > MAX_SEQUENCES_PER_CELL) {
      const cell = `cell ${table.cells}, at byte ${table.end + at}`;
      throw new Malformed(
        `${cell}, has position ${position} and ${sequences} sequences`,
        table.cells,
      );
    }
    positions?.add(table.cells, position, 1);
    if (position > table.lastPosition) table.lastPosition = position;
    if (sequences > table.mostSequences) table.mostSequences = sequences;
    at += CELL_HEADER_BYTES + extBytes + 4 * sequences;
  }
  table.end += at;
}
