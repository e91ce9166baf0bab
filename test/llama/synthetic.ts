// Writes llama.cpp sequence states of any shape, and shares no code with the parser. A row depends
// only on its cache, layer and position, so states of one geometry agree wherever they overlap.

import { createCipheriv } from 'node:crypto';

export interface CacheSpec {
  /** For each stream, the position of each cell in physical order. */
  streams: number[][];
  layers?: number;
  keyBytes?: number;
  /** 0 for a cache without V. */
  valueBytes?: number;
  elementBytes?: number;
  transposed?: boolean;
  cellExtBytes?: number;
  layerExtBytes?: number;
  /** The positions whose rows differ from the usual ones, in their last byte alone. */
  changed?: (position: number) => boolean;
}

export interface StateSpec extends CacheSpec {
  header?: 'memory' | 'file' | 'none';
  secondCache?: CacheSpec;
  tail?: Uint8Array;
}

const DEFAULTS = {
  layers: 3,
  keyBytes: 64,
  valueBytes: 48,
  elementBytes: 2,
  transposed: false,
  cellExtBytes: 0,
  layerExtBytes: 0,
};

/** The K and V bytes of one cell, in the default geometry. */
export const CELL_BYTES = DEFAULTS.layers * (DEFAULTS.keyBytes + DEFAULTS.valueBytes);

const F16 = 1;

export function words(...values: number[]): Uint8Array {
  return new Uint8Array(Uint32Array.from(values).buffer);
}

/** Random-looking bytes. A longer result for the same seed begins with the shorter one. */
export function noise(length: number, ...seed: number[]): Buffer {
  const key = Buffer.alloc(16);
  key.set(words(...seed));
  return createCipheriv('aes-128-ctr', key, Buffer.alloc(16)).update(Buffer.alloc(length));
}

export function buildState(spec: StateSpec): Buffer {
  return Buffer.concat([...stateChunks(spec)]);
}

/** The state in pieces, for one too large to hold. */
export function* stateChunks(spec: StateSpec): Generator<Uint8Array> {
  const { header = 'memory', secondCache, tail = Buffer.from('an opaque tail') } = spec;
  if (header === 'memory') yield words(0x4c4c414d, 0);
  if (header === 'file') {
    const tokens = spec.streams.flat().length;
    yield words(0x67677371, 3, tokens);
    yield noise(4 * tokens);
  }
  yield* cacheChunks(spec, 0);
  if (secondCache) yield* cacheChunks({ ...spec, ...secondCache }, 1);
  yield tail;
}

function* cacheChunks(spec: CacheSpec, cache: number): Generator<Uint8Array> {
  const shape = { ...DEFAULTS, ...spec };
  yield words(spec.streams.length);
  for (const [stream, positions] of spec.streams.entries()) {
    yield words(positions.length);
    if (positions.length === 0) continue;
    yield cellTable(positions, stream, shape.cellExtBytes);
    yield words(Number(shape.transposed), shape.layers);
    yield Buffer.alloc(shape.layerExtBytes, 1);

    const makeLine = lineMaker(positions);
    for (const [side, rowBytes] of [shape.keyBytes, shape.valueBytes].entries()) {
      const isTransposed = side === 1 && shape.transposed;
      const unitBytes = isTransposed ? shape.elementBytes : rowBytes;
      const lines = rowBytes / unitBytes;
      for (let layer = 0; layer < shape.layers && rowBytes > 0; layer++) {
        yield words(F16, unitBytes, isTransposed ? lines : 0);
        for (let line = 0; line < lines; line++) {
          const bytes = makeLine(unitBytes, [cache, side, layer, line]);
          if (line === lines - 1 && spec.changed) change(bytes, positions, spec.changed);
          yield bytes;
        }
      }
    }
  }
}

function cellTable(positions: number[], sequence: number, extBytes: number): Uint8Array {
  const cellWords = 3 + extBytes / 4;
  const table = new Int32Array(positions.length * cellWords);
  for (const [cell, position] of positions.entries()) {
    table.fill(position, cell * cellWords, (cell + 1) * cellWords);
    table[cell * cellWords + 1] = 1;
    table[(cell + 1) * cellWords - 1] = sequence;
  }
  return new Uint8Array(table.buffer);
}

/** Gives a function that makes one line of a plane: `unitBytes` bytes for each cell. */
function lineMaker(positions: number[]): (unitBytes: number, seed: number[]) => Buffer {
  const end = positions.reduce((a, b) => (a > b ? a : b)) + 1;
  const isInOrder = positions.every((position, cell) => position === cell);
  return (unitBytes, seed) => {
    const byPosition = noise(end * unitBytes, ...seed);
    if (isInOrder) return byPosition;
    const line = Buffer.alloc(positions.length * unitBytes);
    for (let cell = 0, at = 0; cell < positions.length; cell++) {
      for (let i = 0; i < unitBytes; i++) line[at++] = byPosition[positions[cell] * unitBytes + i];
    }
    return line;
  };
}

function change(line: Buffer, positions: number[], changed: (position: number) => boolean): void {
  const unitBytes = line.length / positions.length;
  for (const [cell, position] of positions.entries()) {
    if (changed(position)) line[(cell + 1) * unitBytes - 1] ^= 1;
  }
}

const sized = (bytes: Uint8Array = words()) => [words(bytes.length, 0), bytes];

/** What a server appends: checkpoints, each a number of tokens and its states, and a draft's state. */
export function appendixOf(
  checkpoints: [number, Uint8Array, Uint8Array?][],
  draft?: Uint8Array,
): Buffer {
  const parts = checkpoints.flatMap(([tokens, model, draftModel]) => [
    words(tokens, 0, 0, tokens - 1),
    ...[model, draftModel, undefined].flatMap((state) => sized(state)),
  ]);
  if (parts.length > 0) parts.unshift(words(0x504b4353, 1, checkpoints.length));
  if (draft) parts.push(words(0x54464453, 1), ...sized(draft), ...sized());
  return Buffer.concat(parts);
}
