// Removes a prompt's state from a store, from a position on.

import { bytesOfRange } from '../../sequence/transfer';
import { pacer } from '../../util/io/pacing';
import type { Passage } from '../passage';
import type { Scheme } from '../scheme';
import { type Addresses, CHUNK_TOKENS, type Place } from './address';
import { addBranch, readAllBranches, removeBranches } from './branches';
import type { Connection } from './connection';
import { newEntry, payloadOf } from './entry';
import { endingsOf } from './lookup';

/**
 * Removes the chunks and checkpoints that hold state from `from` on, of the prompt and of all listed
 * prompts that share its token there. It goes on past gaps, which a later insert would close.
 */
export async function erase(
  connection: Connection,
  addresses: Addresses,
  from: number,
): Promise<void> {
  if (from >= addresses.passage.end) return;
  const { scheme } = addresses;
  const pause = pacer();
  const isDoomedAt = (place: Place) => (branch: Passage) => branch.sharedEnd(place.own) > from;
  const places = [addresses.at(Math.floor(from / CHUNK_TOKENS))];
  for (const place of places) {
    const { own } = place;
    const doomed = (await readAllBranches(connection, place)).filter(isDoomedAt(place));
    // Of the prompt's own chunk and of each other, any beginning may have been stored too.
    for (const chunk of [own, ...doomed]) {
      await eraseEndings(connection, scheme, place, chunk, from);
      await pause();
    }
    // Its own entries go even if they seem absent, so that a store which is partly down says so,
    // and drops the copies that it made while it was.
    await connection.delete([
      place.chunkKey(own),
      ...(scheme.needsCheckpoints ? [place.checkpointKey(own)] : []),
      ...(scheme.hasExactCopies ? [place.exactKey(own)] : []),
    ]);

    if (isWhole(own)) places.push(addresses.at(own.end / CHUNK_TOKENS));
    for (const chunk of doomed) {
      if (!isWhole(chunk) || chunk.sharedEnd(own) === chunk.end) continue;
      places.push(place.after(chunk, chunk.slice(chunk.end, chunk.end)));
    }
  }
  // The lists go last, the deepest first, so that a call that failed can find its way again.
  for (const place of places.reverse()) {
    await ifWritable(connection, removeBranches(connection, place, isDoomedAt(place)));
  }
}

/** Removes what was stored for each beginning of a chunk that reaches past `from`. */
async function eraseEndings(
  connection: Connection,
  { needsCheckpoints, hasExactCopies }: Scheme,
  place: Place,
  chunk: Passage,
  from: number,
): Promise<void> {
  const endings = endingsOf(chunk, from);
  const present = async (keyOf: (ending: Passage) => string): Promise<Passage[]> => {
    const found = await connection.has(endings.map(keyOf));
    return endings.filter((_, i) => found[i]);
  };
  const chunks = await present((ending) => place.chunkKey(ending));
  const checkpoints = needsCheckpoints ? await present((end) => place.checkpointKey(end)) : [];
  const copies = hasExactCopies ? await present((ending) => place.exactKey(ending)) : [];

  if (from > chunk.start && chunks.length > 0) {
    await ifWritable(connection, keepHead(connection, place, chunks[0], from));
  }
  const parts = [
    ...chunks.flatMap((ending) => place.chunkParts(ending)),
    ...checkpoints.flatMap((ending) => place.checkpointParts(ending)),
    ...copies.flatMap((ending) => place.exactParts(ending)),
  ];
  await connection.delete(parts.map(({ key }) => key));
}

/** A full store refuses writes, but can still delete. Without these, only a few tokens are lost. */
function ifWritable(connection: Connection, writing: Promise<void>): Promise<void> {
  return writing.catch((error) => connection.report(error));
}

const isWhole = ({ tokens }: Passage): boolean => tokens.length === CHUNK_TOKENS;

/** Stores a chunk's tokens before `end` as a chunk of their own, if they can be read. */
async function keepHead(
  connection: Connection,
  place: Place,
  chunk: Passage,
  end: number,
): Promise<void> {
  const head = chunk.slice(chunk.start, end);
  const [isStored] = await connection.has([place.chunkKey(head)]);
  if (isStored) return addBranch(connection, place, head);
  const kept: Uint8Array[] = [];
  for (const { key, ranges, bytes } of place.chunkParts(chunk)) {
    const payload = await connection.read(key, newEntry(bytes));
    if (typeof payload === 'string') return;
    let at = 0;
    for (const range of ranges) {
      const before = { ...range, end: Math.max(range.start, Math.min(range.end, end)) };
      kept.push(payload.subarray(at, at + bytesOfRange(before)));
      at += bytesOfRange(range);
    }
  }
  let rest = Buffer.concat(kept);
  // Part 0 goes last, since it stands for the whole.
  for (const { key, bytes } of place.chunkParts(head).reverse()) {
    const entry = newEntry(bytes);
    payloadOf(entry).set(rest.subarray(rest.length - bytes));
    rest = rest.subarray(0, rest.length - bytes);
    await connection.write(key, entry);
  }
  await addBranch(connection, place, head);
}
