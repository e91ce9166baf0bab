// Finds how far a store has a prompt, without reading its state.

import { untilAborted } from '../../util/abort';
import { groupsOf } from '../../util/io/pacing';
import type { Passage } from '../passage';
import { type Addresses, CHUNK_TOKENS, lastChunkOf } from './address';
import { readBranches } from './branches';
import type { Connection } from './connection';

const CHUNKS_PER_PROBE = 32;

/** What a look-up and a restore need of a connection. */
export type Source = Pick<Connection, 'has' | 'read'>;

/** Once `signal` is aborted, its calls reject at once, and no new one reaches the store. */
export function sourceOf(connection: Connection, signal: AbortSignal | undefined): Source {
  const call = async <T>(start: () => Promise<T>): Promise<T> => {
    signal?.throwIfAborted();
    return untilAborted(start(), signal);
  };
  return {
    has: (keys) => call(() => connection.has(keys)),
    read: (key, spare) => call(() => connection.read(key, spare)),
  };
}

/** The stored chunks along a prompt. */
export interface Route {
  /** How many of the prompt's tokens they have. */
  readonly matched: number;
  /** The last, if it stops short of the prompt's own or departs from it. */
  readonly tail?: Passage;
  /** Whether a chunk that would have matched more was stored once, and is gone. */
  readonly lostChunk: boolean;
}

/** `from`, `from - 1`, … down to `to`. */
function countDown(from: number, to: number): number[] {
  return Array.from({ length: Math.max(0, from - to + 1) }, (_, i) => from - i);
}

/** The beginnings of a chunk that end in `(after, upTo]`, the longest first. */
export function endingsOf(chunk: Passage, after: number, upTo = chunk.end): Passage[] {
  const ends = countDown(Math.min(upTo, chunk.end), Math.max(after, chunk.start) + 1);
  return ends.map((end) => chunk.slice(chunk.start, end));
}

/** The first of `candidates` whose key the store has. */
async function firstPresent(
  source: Source,
  candidates: readonly Passage[],
  keyOf: (candidate: Passage) => string,
): Promise<Passage | undefined> {
  return candidates[(await source.has(candidates.map(keyOf))).indexOf(true)];
}

/** The tokens before `from` are taken for granted. */
async function findRoute(source: Source, addresses: Addresses, from: number): Promise<Route> {
  const place = addresses.at(await firstAbsentChunk(source, addresses, from));
  const { own } = place;
  const known = Math.max(from, own.start);
  if (known >= own.end) return { matched: known, lostChunk: false };

  const keyOf = (chunk: Passage): string => place.chunkKey(chunk);
  const [branches, ending] = await Promise.all([
    readBranches(source, place),
    firstPresent(source, endingsOf(own, known), keyOf),
  ]);
  const reachOf = (chunk?: Passage): number => chunk?.sharedEnd(own) ?? known;
  const longer = branches
    .filter((branch) => reachOf(branch) > reachOf(ending))
    .sort((a, b) => reachOf(b) - reachOf(a));
  const tail = (await firstPresent(source, longer, keyOf)) ?? ending;
  return { matched: reachOf(tail), tail, lostChunk: reachOf(longer.at(0)) > reachOf(tail) };
}

/** Of the prompt's whole chunks, from the one that has position `from`. If all are there, their number. */
async function firstAbsentChunk(
  source: Source,
  addresses: Addresses,
  from: number,
): Promise<number> {
  const whole = Math.floor(addresses.passage.end / CHUNK_TOKENS);
  for (let first = Math.floor(from / CHUNK_TOKENS); first < whole; first += CHUNKS_PER_PROBE) {
    const count = Math.min(CHUNKS_PER_PROBE, whole - first);
    const places = Array.from({ length: count }, (_, i) => addresses.at(first + i));
    const present = await source.has(places.map((place) => place.chunkKey(place.own)));
    if (present.includes(false)) return first + present.indexOf(false);
  }
  return whole;
}

/** The last position in `(after, upTo]` from which every layer can go on, or else `after`. */
export async function findResumePoint(
  source: Source,
  addresses: Addresses,
  after: number,
  upTo: number,
): Promise<number> {
  if (upTo <= after) return after;
  if (!addresses.scheme.needsCheckpoints)
    return Math.max(after, addresses.passage.outsideMedia(upTo));
  const backwards = countDown(lastChunkOf(upTo), lastChunkOf(after + 1));
  for (const chunks of groupsOf(backwards, CHUNKS_PER_PROBE)) {
    const places = chunks.map((chunk) => addresses.at(chunk));
    const marked = await source.has(places.map(({ markKey }) => markKey));
    for (const place of places.filter((_, i) => marked[i])) {
      const endings = endingsOf(place.own, after, upTo);
      const last = await firstPresent(source, endings, (ending) => place.checkpointKey(ending));
      if (last) return last.end;
    }
  }
  return after;
}

/** What a store has of a prompt in one scheme. */
export interface Finding {
  readonly addresses: Addresses;
  readonly route: Route;
  /** The last position from which every layer can go on. */
  readonly reusable: number;
}

/** Looks for a position in `(after, limit]`, given the ranges up to `from`. */
export async function lookUp(
  source: Source,
  addresses: Addresses,
  { from, after, limit }: { from: number; after: number; limit: number },
): Promise<Finding> {
  const route = await findRoute(source, addresses, from);
  const reusable = await findResumePoint(source, addresses, after, Math.min(route.matched, limit));
  return { addresses, route, reusable };
}
