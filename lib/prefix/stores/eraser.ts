// Removes a prompt's state from a store, from a position on.

import { bytesOfRange } from '../../sequence/transfer';
import { pacer } from '../../util/io/pacing';
import type { Passage } from '../passage';
import { type Addresses, CHUNK_TOKENS, type Place } from './address';
import { addBranch, readBranches, writeBranches } from './branches';
import type { Connection } from './connection';
import { newEntry, payloadOf } from './entry';
import { endingsOf } from './lookup';

/**
 * Removes every chunk and checkpoint that a restore of the prompt, or of one that continues it, could
 * take state from at `from` or later. It goes on past gaps, which a later insert would close.
 */
export async function erase(
  connection: Connection,
  addresses: Addresses,
  from: number,
): Promise<void> {
  if (from >= addresses.passage.end) return;
  const pause = pacer();
  const places = [addresses.at(Math.floor(from / CHUNK_TOKENS))];
  for (let place; (place = places.pop()); await pause()) {
    const { own } = place;
    const branches = await readBranches(connection, place);
    const doomed = branches.filter((branch) => branch.sharedEnd(own) > from);
    const endings = [own, ...doomed].flatMap((chunk) => endingsOf(chunk, from));
    const chunks = await present(connection, endings, (ending) => place.chunkKey(ending));
    const checkpoints = addresses.scheme.needsCheckpoints
      ? await present(connection, endings, (ending) => place.checkpointKey(ending))
      : [];
    const copies = addresses.scheme.hasExactCopies
      ? await present(connection, endings, (ending) => place.exactKey(ending))
      : [];

    const head =
      from > own.start && chunks.length > 0 && (await keepHead(connection, place, chunks[0], from));
    const parts = [
      ...chunks.flatMap((chunk) => place.chunkParts(chunk)),
      ...checkpoints.flatMap((ending) => place.checkpointParts(ending)),
      ...copies.flatMap((ending) => place.exactParts(ending)),
    ];
    // Its own chunk goes even if it seems absent, so that a store which is partly down says so.
    await connection.delete([...new Set([...parts.map(({ key }) => key), place.chunkKey(own)])]);
    if (doomed.length > 0) {
      await writeBranches(
        connection,
        place,
        branches.filter((branch) => !doomed.includes(branch)),
      );
    }
    if (head) await addBranch(connection, place, head);

    if (isWhole(own)) places.push(addresses.at(own.end / CHUNK_TOKENS));
    else {
      for (const chunk of doomed.filter(
        (branch) => isWhole(branch) && branch.sharedEnd(own) === own.end,
      )) {
        places.push(place.after(chunk, chunk.slice(chunk.end, chunk.end)));
      }
    }
  }
}

const isWhole = ({ tokens }: Passage): boolean => tokens.length === CHUNK_TOKENS;

/** Those of `endings` whose key the store has, each once. */
async function present(
  connection: Connection,
  endings: readonly Passage[],
  keyOf: (ending: Passage) => string,
): Promise<Passage[]> {
  const byKey = new Map(endings.map((ending) => [keyOf(ending), ending]));
  const found = await connection.has([...byKey.keys()]);
  return [...byKey.values()].filter((_, i) => found[i]);
}

/** Stores a chunk's tokens before `end` as a chunk of their own, and gives it, if they can be read. */
async function keepHead(
  connection: Connection,
  place: Place,
  chunk: Passage,
  end: number,
): Promise<Passage | undefined> {
  const kept: Uint8Array[] = [];
  for (const { key, ranges, bytes } of place.chunkParts(chunk)) {
    const payload = await connection.read(key, newEntry(bytes));
    if (typeof payload === 'string') return undefined;
    let at = 0;
    for (const range of ranges) {
      const before = { ...range, end: Math.max(range.start, Math.min(range.end, end)) };
      kept.push(payload.subarray(at, at + bytesOfRange(before)));
      at += bytesOfRange(range);
    }
  }
  const head = chunk.slice(chunk.start, end);
  let rest = Buffer.concat(kept);
  // Part 0 goes last, since it stands for the whole.
  for (const { key, bytes } of place.chunkParts(head).reverse()) {
    const entry = newEntry(bytes);
    payloadOf(entry).set(rest.subarray(rest.length - bytes));
    rest = rest.subarray(0, rest.length - bytes);
    await connection.write(key, entry);
  }
  return head;
}
