// A hash finds only a chunk whose tokens are known. To find the stored chunk from which a prompt
// departs in the middle, each place has a list of the passages that were lately stored there.
// It is a hint: when processes race and one's update is lost, so is less than a chunk of a hit.

import { Passage } from '../passage';
import { CHUNK_TOKENS, MEDIUM_WORDS, mediumOf, type Place, wordsOf } from './address';
import type { Connection } from './connection';
import { newEntry, payloadOf } from './entry';

const MAX_BRANCHES = 16;
const MAX_WORDS = MAX_BRANCHES * (1 + CHUNK_TOKENS * (1 + MEDIUM_WORDS));
/** A branch begins with one word: its count of tokens, plus this for each of its media. */
const PER_MEDIUM = 256;

/** The latest first. */
export async function readBranches(
  source: Pick<Connection, 'read'>,
  { branchesKey, own }: Place,
): Promise<Passage[]> {
  const payload = await source.read(branchesKey);
  if (typeof payload === 'string') return [];
  const { buffer } = new Uint8Array(payload.subarray(0, MAX_WORDS * 4));
  const words = new Uint32Array(buffer, 0, Math.floor(buffer.byteLength / 4));
  const branches: Passage[] = [];
  let at = 0;
  const take = (count: number): Uint32Array => words.subarray(at, (at += count));
  while (at < words.length && branches.length < MAX_BRANCHES) {
    const [head] = take(1);
    const [length, count] = [head % PER_MEDIUM, Math.floor(head / PER_MEDIUM)];
    if (length > CHUNK_TOKENS || at + length + count * MEDIUM_WORDS > words.length) break;
    const tokens = take(length);
    const media = Array.from({ length: count }, () => mediumOf(take(MEDIUM_WORDS)));
    branches.push(new Passage(own.start, tokens, media));
  }
  return branches;
}

export async function writeBranches(
  connection: Connection,
  { branchesKey }: Place,
  branches: readonly Passage[],
): Promise<void> {
  if (branches.length === 0) return connection.delete([branchesKey]);
  const words = Uint32Array.from(
    branches
      .slice(0, MAX_BRANCHES)
      .flatMap(({ tokens, media }) => [
        tokens.length + PER_MEDIUM * media.length,
        ...tokens,
        ...media.flatMap((medium) => [...wordsOf(medium)]),
      ]),
  );
  const entry = newEntry(words.byteLength);
  payloadOf(entry).set(new Uint8Array(words.buffer));
  await connection.write(branchesKey, entry);
}

/** Puts a chunk first in its place's list, instead of those that it continues. */
export async function addBranch(
  connection: Connection,
  place: Place,
  chunk: Passage,
): Promise<void> {
  const known = await readBranches(connection, place);
  const others = known.filter((branch) => branch.sharedEnd(chunk) < branch.end);
  await writeBranches(connection, place, [chunk, ...others]);
}
