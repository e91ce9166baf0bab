// Finds how far a store has a prompt, without reading its state.

import { groupsOf } from '../../util/io/pacing';
import { type Addresses, CHUNK_TOKENS, lastChunkOf } from './address';
import { commonLength, readBranches } from './branches';
import type { Connection } from './connection';

const CHUNKS_PER_PROBE = 32;

/** The stored chunks along a prompt. */
export interface Route {
  /** How many of the prompt's tokens they have. */
  readonly matched: number;
  /** The tokens of the last, which may stop short of the prompt's or depart from them. */
  readonly tail?: Uint32Array;
  /** Whether a chunk that would have matched more was stored once, and is gone. */
  readonly lostChunk: boolean;
}

/** `from`, `from - 1`, … down to `to`. */
function countDown(from: number, to: number): number[] {
  return Array.from({ length: Math.max(0, from - to + 1) }, (_, i) => from - i);
}

/** The chunks before the one that has position `from` are taken for granted. */
export async function findRoute(
  connection: Connection,
  addresses: Addresses,
  from: number,
): Promise<Route> {
  const chunk = await firstAbsentChunk(connection, addresses, Math.floor(from / CHUNK_TOKENS));
  const start = chunk * CHUNK_TOKENS;
  const own = addresses.tokensOf(chunk);
  if (own.length === 0) return { matched: start, lostChunk: false };

  const known = Math.max(0, from - start);
  const endings = countDown(own.length, known + 1).map((length) => own.subarray(0, length));
  const firstPresent = async (candidates: Uint32Array[]): Promise<Uint32Array | undefined> => {
    const keys = candidates.map((tokens) => addresses.chunkKey(chunk, tokens));
    return candidates[(await connection.has(keys)).indexOf(true)];
  };
  const [branches, ending] = await Promise.all([
    readBranches(connection, addresses, chunk),
    firstPresent(endings),
  ]);
  const commonOf = (tokens?: Uint32Array): number => (tokens ? commonLength(tokens, own) : 0);
  const longer = branches
    .filter((tokens) => commonOf(tokens) > Math.max(commonOf(ending), known))
    .sort((a, b) => commonOf(b) - commonOf(a));
  const tail = (await firstPresent(longer)) ?? ending;
  const lostChunk = commonOf(longer.at(0)) > commonOf(tail);
  return { matched: start + commonOf(tail), tail, lostChunk };
}

/** Of the prompt's whole chunks, from `first` on. If all are there, their number. */
async function firstAbsentChunk(
  connection: Connection,
  addresses: Addresses,
  first: number,
): Promise<number> {
  const whole = Math.floor(addresses.tokens.length / CHUNK_TOKENS);
  for (const chunks of groupsOf(countDown(whole - 1, first).reverse(), CHUNKS_PER_PROBE)) {
    const present = await connection.has(chunks.map((chunk) => addresses.chunkKey(chunk)));
    if (present.includes(false)) return chunks[present.indexOf(false)];
  }
  return whole;
}

/** The last position in `(after, reach]` from which every layer can go on, or else `after`. */
export async function findResumePoint(
  connection: Connection,
  addresses: Addresses,
  after: number,
  reach: number,
): Promise<number> {
  if (reach <= after || !addresses.needsCheckpoints) return Math.max(after, reach);
  const backwards = countDown(lastChunkOf(reach), lastChunkOf(after + 1));
  for (const chunks of groupsOf(backwards, CHUNKS_PER_PROBE)) {
    const marked = await connection.has(chunks.map((chunk) => addresses.markKey(chunk)));
    for (const chunk of chunks.filter((_, i) => marked[i])) {
      const start = chunk * CHUNK_TOKENS;
      const positions = countDown(
        Math.min(reach, start + CHUNK_TOKENS),
        Math.max(after, start) + 1,
      );
      const present = await connection.has(positions.map((at) => addresses.checkpointKey(at)));
      if (present.includes(true)) return positions[present.indexOf(true)];
    }
  }
  return after;
}
