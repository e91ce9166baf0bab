// A hash finds only a chunk whose tokens are known. To find the stored chunk from which a prompt
// departs in the middle, each place has a list of the passages that were lately stored there.
// It is a hint: when processes race and one's update is lost, so is less than a chunk of a hit.
//
// Older passages move on to the place's archives. Only a deletion reads those, to find every prompt
// that goes on from what it deletes.

import { pacer } from '../../util/io/pacing';
import { Passage } from '../passage';
import {
  type Addresses,
  CHUNK_TOKENS,
  lastChunkOf,
  MEDIUM_WORDS,
  mediumOf,
  type Place,
  wordsOf,
} from './address';
import type { Connection } from './connection';
import { newEntry, payloadOf } from './entry';

const MAX_BRANCHES = 16;
const MAX_ARCHIVED = 256;
const MAX_BRANCH_WORDS = 1 + CHUNK_TOKENS * (1 + MEDIUM_WORDS);
/** A branch begins with one word: its count of tokens, plus this for each of its media. */
const PER_MEDIUM = 256;

type Source = Pick<Connection, 'read'>;

/** The latest first. */
export function readBranches(source: Source, place: Place): Promise<Passage[]> {
  return readList(source, place, place.branchesKey);
}

/** The latest, and those in the archives. */
export async function readAllBranches(connection: Connection, place: Place): Promise<Passage[]> {
  const keys = await listKeysOf(connection, place);
  return (await Promise.all(keys.map((key) => readList(connection, place, key)))).flat();
}

/** Puts a chunk first in its place's list, instead of those that it continues. */
export async function addBranch(
  connection: Connection,
  place: Place,
  chunk: Passage,
): Promise<void> {
  const [oldest] = await putFirst(connection, place, place.branchesKey, chunk);
  if (oldest) await putFirst(connection, place, place.archiveKeyOf(oldest), oldest);
}

export async function removeBranches(
  connection: Connection,
  place: Place,
  isGone: (branch: Passage) => boolean,
): Promise<void> {
  for (const key of await listKeysOf(connection, place)) {
    const branches = await readList(connection, place, key);
    const left = branches.filter((branch) => !isGone(branch));
    if (left.length < branches.length) await writeList(connection, key, left);
  }
}

/** The archives that may list a prompt's chunks up to `end`. They have to last as long as those do. */
export async function archivesAlong(
  connection: Connection,
  addresses: Addresses,
  end: number,
): Promise<string[]> {
  const pause = pacer();
  const keys: string[] = [];
  for (let chunk = 0; chunk <= lastChunkOf(end); chunk++) {
    const place = addresses.at(chunk);
    keys.push(place.archiveKeyOf(place.own));
    await pause();
  }
  return connection.present(keys);
}

function listKeysOf(connection: Connection, place: Place): Promise<string[]> {
  return connection.present([place.branchesKey, ...place.archiveKeys]);
}

function capacityOf({ branchesKey }: Place, key: string): number {
  return key === branchesKey ? MAX_BRANCHES : MAX_ARCHIVED;
}

/** Gives what has fallen off the end of the list. */
async function putFirst(
  connection: Connection,
  place: Place,
  key: string,
  chunk: Passage,
): Promise<Passage[]> {
  const known = await readList(connection, place, key);
  const branches = [chunk, ...known.filter((branch) => branch.sharedEnd(chunk) < branch.end)];
  const fallen = branches.splice(capacityOf(place, key));
  await writeList(connection, key, branches);
  return fallen;
}

async function readList(source: Source, place: Place, key: string): Promise<Passage[]> {
  const payload = await source.read(key);
  if (typeof payload === 'string') return [];
  const most = capacityOf(place, key);
  const { buffer } = new Uint8Array(payload.subarray(0, most * MAX_BRANCH_WORDS * 4));
  const words = new Uint32Array(buffer, 0, Math.floor(buffer.byteLength / 4));
  const branches: Passage[] = [];
  let at = 0;
  const take = (count: number): Uint32Array => words.subarray(at, (at += count));
  while (at < words.length && branches.length < most) {
    const [head] = take(1);
    const [length, count] = [head % PER_MEDIUM, Math.floor(head / PER_MEDIUM)];
    if (length > CHUNK_TOKENS || at + length + count * MEDIUM_WORDS > words.length) break;
    const tokens = take(length);
    const media = Array.from({ length: count }, () => mediumOf(take(MEDIUM_WORDS)));
    branches.push(new Passage(place.own.start, tokens, media));
  }
  return branches;
}

async function writeList(
  connection: Connection,
  key: string,
  branches: readonly Passage[],
): Promise<void> {
  if (branches.length === 0) return connection.delete([key]);
  const words = branches.flatMap(({ tokens, media }) => [
    Uint32Array.of(tokens.length + PER_MEDIUM * media.length),
    tokens,
    ...media.map(wordsOf),
  ]);
  const entry = newEntry(words.reduce((sum, { byteLength }) => sum + byteLength, 0));
  const payload = payloadOf(entry);
  let at = 0;
  for (const { buffer, byteOffset, byteLength } of words) {
    payload.set(new Uint8Array(buffer, byteOffset, byteLength), at);
    at += byteLength;
  }
  await connection.write(key, entry);
}
