// A hash finds only a chunk whose tokens are known. To find the stored chunk from which a prompt
// departs in the middle, each chunk's place has a list of the tokens that were lately stored there.
// It is a hint: when processes race and one's update is lost, so is less than a chunk of a hit.

import { type Addresses, CHUNK_TOKENS } from './address';
import type { Connection } from './connection';
import { newEntry, payloadOf } from './entry';

const MAX_BRANCHES = 16;

export function commonLength(a: Uint32Array, b: Uint32Array): number {
  let length = 0;
  while (length < a.length && a[length] === b[length]) length++;
  return length;
}

/** The latest first. The payload is each one's length followed by its tokens, all as u32. */
export async function readBranches(
  connection: Connection,
  addresses: Addresses,
  chunk: number,
): Promise<Uint32Array[]> {
  const payload = await connection.read(addresses.branchesKey(chunk));
  if (typeof payload === 'string') return [];
  const most = MAX_BRANCHES * (1 + CHUNK_TOKENS) * 4;
  const { buffer } = new Uint8Array(payload.subarray(0, most));
  const words = new Uint32Array(buffer, 0, Math.floor(buffer.byteLength / 4));
  const branches: Uint32Array[] = [];
  for (let at = 0; at < words.length && words[at] <= CHUNK_TOKENS; at += 1 + words[at]) {
    branches.push(words.subarray(at + 1, at + 1 + words[at]));
  }
  return branches;
}

/** Puts the prompt's chunk first in its list, in place of those that it continues. */
export async function addBranch(
  connection: Connection,
  addresses: Addresses,
  chunk: number,
): Promise<void> {
  const own = addresses.tokensOf(chunk);
  const known = await readBranches(connection, addresses, chunk);
  const others = known.filter((tokens) => commonLength(tokens, own) < tokens.length);
  const kept = [own, ...others].slice(0, MAX_BRANCHES);
  const words = Uint32Array.from(kept.flatMap((tokens) => [tokens.length, ...tokens]));
  const entry = newEntry(words.byteLength);
  payloadOf(entry).set(new Uint8Array(words.buffer));
  await connection.write(addresses.branchesKey(chunk), entry);
}
