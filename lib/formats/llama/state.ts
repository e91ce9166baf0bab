// Finds the structure of a llama.cpp sequence state. Several things about a state are flagged
// nowhere, so each possible layout is tried, and the one that explains the most bytes is kept.
// A wrong guess can cost sharing but never correctness: the codec compares the bytes themselves.

import { type ByteRange, encodeWords, viewOf } from './bytes';
import {
  type Cache,
  CacheReader,
  type Layout,
  MAX_STREAMS,
  parsePlaneHeader,
  PLANE_HEADER_BYTES,
} from './cache-reader';
import { type CellTable, readCellTable } from './cell-table';
import {
  DEEPSEEK_HEADER_BYTES,
  hasDeepSeekMagic,
  ORDINARY_CACHES,
  readCompressedCaches,
} from './deepseek';
import { Malformed, orMalformed } from './malformed';
import { type Source, startsWith, type Steps } from './steps';

export const FILE_MAGIC = 0x67677371;
const FILE_HEADER_BYTES = 12;
const MEMORY_MAGICS = [0xaf143cd8, 0x4c4c414d];
const MEMORY_HEADER_BYTES = 8;

/** Files that are easily taken for a state. */
const LOOKALIKES = new Map([
  [0x46554747, 'it is a GGUF model'],
  [0x6767736e, 'it is a session file of a whole context, not the state of one sequence'],
]);

const CELL_EXT_BYTES = [0, 8, 12];

/** Any caches past these count as tail. */
const MAX_CACHES = 4;

/** How a state begins. */
export type StateHeader =
  /** Written to a file. `tokens` is `null` where a server has packed other data among them. */
  | { kind: 'file'; version: number; tokens: number | null }
  /** Taken from memory with `llama_state_seq_get_data`. */
  | { kind: 'memory'; sequenceId: number }
  /** Taken from memory by an older build. */
  | { kind: 'none' };

interface Preamble {
  header: StateHeader;
  /** Empty except in a file. The first cache starts at its end. */
  tokens: ByteRange;
}

export interface State extends Preamble {
  isDeepSeek: boolean;
  cellExtBytes: number;
  caches: Cache[];
  /** Where the last cache ends. */
  tailOffset: number;
}

/** The structure of the state from `start` on, or why it has none. Reads only headers and cell tables. */
export function* parseState(
  source: Source,
  cellExtHint?: number,
  start = 0,
): Steps<State | Malformed> {
  const state = yield* guessStructure(source, start, cellExtHint);
  if (state instanceof Malformed) return state;
  // This fails only if a file has changed since the guess.
  return yield* orMalformed(readPositions(source, state));
}

function* readPositions(source: Source, state: State): Steps<State> {
  for (const stream of state.caches.flatMap((cache) => (cache.compressed ? [] : cache.streams))) {
    if (stream) yield* readCellTable(source, stream, state.cellExtBytes, stream.positions);
  }
  return state;
}

function* guessStructure(
  source: Source,
  start: number,
  cellExtHint?: number,
): Steps<State | Malformed> {
  const preamble = yield* readPreamble(source, start);
  if (preamble instanceof Malformed) return preamble;
  const isDeepSeek = yield* hasDeepSeekMagic(source, preamble.tokens.end);
  const read = isDeepSeek ? readDeepSeekCaches : readCaches;

  let best: State | undefined;
  const failures: Malformed[] = [];
  for (const cellExtBytes of cellExtHint === undefined ? CELL_EXT_BYTES : [cellExtHint]) {
    const tables = new Map<number, CellTable>();
    for (const hasRotation of [false, true]) {
      const guess = { source, tables, cellExtBytes, hasRotation };
      const caches = yield* read(guess, preamble.tokens.end);
      if (caches instanceof Malformed) {
        failures.push(caches);
        continue;
      }
      const state = { ...preamble, isDeepSeek, cellExtBytes, caches, tailOffset: endOf(caches) };
      const isWhole = state.tailOffset === source.size;
      if (isWhole && mostSequences(state) <= 1) return state;
      if (!isWhole && !hasRows(caches)) failures.push(new Malformed('it holds no K or V rows'));
      else if (!best || isLikelier(state, best)) best = state;
    }
  }
  return best ?? failures.reduce((a, b) => (b.records > a.records ? b : a));
}

/** Too short an extension can fit by chance, but then its bytes pass for lists of sequences. */
function isLikelier(a: State, b: State): boolean {
  if (a.tailOffset !== b.tailOffset) return a.tailOffset > b.tailOffset;
  return mostSequences(a) < mostSequences(b);
}

function mostSequences({ caches }: State): number {
  return Math.max(...caches.flatMap(({ streams }) => streams.map((s) => s?.mostSequences ?? 0)));
}

function* readPreamble(source: Source, start: number): Steps<Preamble | Malformed> {
  const size = source.size - start;
  if (size === 0) return new Malformed('it is empty');
  if (size < MEMORY_HEADER_BYTES) return new Malformed('it is shorter than any header');
  const view = viewOf(yield* source.read(start, Math.min(size, FILE_HEADER_BYTES + 4)));
  const magic = view.getUint32(0, true);
  const between = (offset: number, end = offset) => ({ offset: start + offset, end: start + end });

  if (magic === FILE_MAGIC) {
    const words = size < FILE_HEADER_BYTES ? 0 : view.getUint32(8, true);
    const end = FILE_HEADER_BYTES + 4 * words;
    if (end > size) return new Malformed('it is cut short inside its header');
    const isPacked = words > 0 && view.getInt32(FILE_HEADER_BYTES, true) === -1;
    return {
      header: { kind: 'file', version: view.getUint32(4, true), tokens: isPacked ? null : words },
      tokens: between(FILE_HEADER_BYTES, end),
    };
  }
  if (MEMORY_MAGICS.includes(magic)) {
    return {
      header: { kind: 'memory', sequenceId: view.getInt32(4, true) },
      tokens: between(MEMORY_HEADER_BYTES),
    };
  }
  const isStreamCount = magic >= 1 && magic <= MAX_STREAMS;
  if (isStreamCount) return { header: { kind: 'none' }, tokens: between(0) };

  const hex = magic.toString(16).padStart(8, '0');
  return new Malformed(LOOKALIKES.get(magic) ?? `it begins with an unknown magic number, 0x${hex}`);
}

interface Guess extends Omit<Layout, 'hasValues'> {
  source: Source;
  tables: Map<number, CellTable>;
}

function* readDeepSeekCaches(guess: Guess, offset: number): Steps<Cache[] | Malformed> {
  const caches = yield* readCaches(guess, offset + DEEPSEEK_HEADER_BYTES, ORDINARY_CACHES);
  if (caches instanceof Malformed) return caches;
  return [...caches, ...(yield* readCompressedCaches(guess.source, endOf(caches)))];
}

/** From one to `limit` caches, each with or without V, that reach as far as possible. */
function* readCaches(guess: Guess, offset: number, limit = MAX_CACHES): Steps<Cache[] | Malformed> {
  const withValues = yield* readCachesAs(true, guess, offset, limit);
  const reached = withValues instanceof Malformed ? 0 : endOf(withValues);
  if (reached === guess.source.size) return withValues;

  const without = yield* readCachesAs(false, guess, offset, limit);
  if (without instanceof Malformed || endOf(without) <= reached) return withValues;
  // A cache that is cut short or damaged in its V must not pass for one without V.
  if (!hasRows(without.slice(1)) && (yield* valuesFollow(guess.source, without[0]))) {
    return withValues;
  }
  return without;
}

function* readCachesAs(
  hasValues: boolean,
  guess: Guess,
  offset: number,
  limit: number,
): Steps<Cache[] | Malformed> {
  const reader = new CacheReader(guess.source, offset, { ...guess, hasValues }, guess.tables);
  const first = yield* orMalformed(reader.read());
  if (first instanceof Malformed) return first;
  if (limit === 1 || first.end === guess.source.size) return [first];
  if (yield* recurrentStateFollows(guess.source, first)) return [first];
  const rest = yield* readCaches(guess, first.end, limit - 1);
  return rest instanceof Malformed ? [first] : [first, ...rest];
}

function* valuesFollow(source: Source, cache: Cache): Steps<boolean> {
  const stream = cache.streams.at(-1);
  if (!stream || cache.end + PLANE_HEADER_BYTES > source.size) return false;
  const header = viewOf(yield* source.read(cache.end, PLANE_HEADER_BYTES));
  if (!parsePlaneHeader(header, stream.transposedValues)) return false;
  if (yield* recurrentStateFollows(source, cache)) return false;
  // The header of a compressed cache reads as that of a transposed plane.
  return (yield* readCompressedCaches(source, cache.end)).length === 0;
}

/**
 * Recurrent state begins with one cell, at the last position and in no sequence, and a flag of 0.
 * That can also be read as a cache, or as a plane of f16.
 */
function* recurrentStateFollows(source: Source, { streams, end }: Cache): Steps<boolean> {
  const stream = streams.findLast((stream) => stream !== null);
  if (!stream) return false;
  return yield* startsWith(source, end, encodeWords([1, stream.lastPosition, 0, 0]));
}

function hasRows(caches: Cache[]): boolean {
  return caches.some((cache) => cache.streams.some((stream) => stream?.keys.length));
}

function endOf(caches: Cache[]): number {
  return caches[caches.length - 1].end;
}
