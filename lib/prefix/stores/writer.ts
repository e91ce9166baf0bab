// Writes to a store what it lacks of a prompt.

import type { Image } from '../../sequence/image';
import { download, type PlaneRange } from '../../sequence/transfer';
import { MetalKVError } from '../../util/errors';
import { forEachOverlapped, pacer } from '../../util/io/pacing';
import type { Prompt } from '../prompt';
import { Addresses, keysOf, lastChunkOf, type Part } from './address';
import { addBranch } from './branches';
import type { Connection } from './connection';
import { newEntry, payloadOf } from './entry';

/** A prompt that took more of a store than this would push out its own start. */
const MAX_SHARE = 3 / 4;
/** What a store may spend on an entry besides its payload. */
const ENTRY_OVERHEAD = 4096;

/** A prompt to write, and its state from position 0. */
export class Job {
  readonly bytes: number;
  /** Once it is set, the image's pages may belong to somebody else. */
  released = false;

  constructor(
    readonly image: Image,
    readonly prompt: Prompt,
  ) {
    this.bytes = image.byteLength;
  }

  async download(ranges: readonly PlaneRange[], target: Uint8Array): Promise<void> {
    this.assertHeld();
    await download(this.image.context, this.image.layers, ranges, target);
    this.assertHeld();
  }

  private assertHeld(): void {
    if (this.released) throw new MetalKVError('ERR_DISPOSED', 'The write was dropped');
  }
}

/** A chunk or a checkpoint, with the small entry that leads a look-up to it. */
interface Unit {
  readonly parts: readonly Part[];
  readonly signKey: string;
  writeSign(): Promise<void>;
}

/** False if some of the prompt was left out. */
export async function writePrompt(connection: Connection, job: Job): Promise<boolean> {
  const { image, prompt } = job;
  const specs = image.layers.map(({ spec }) => spec);
  const addresses = new Addresses(specs, image.geometry, prompt);
  if (!hasWholeWindows(image)) return false;
  const { units, complete } = await unitsThatFit(connection, addresses);
  if (!complete && addresses.needsCheckpoints) return false;

  const keys = units.flatMap(({ signKey, parts }) => [signKey, ...keysOf(parts)]);
  const present = await connection.has(keys);
  const absent = new Set(keys.filter((_, i) => !present[i]));
  if (absent.size > 0) {
    // What is there already must not be evicted to make room for the rest.
    await connection.touch(keys.filter((_, i) => present[i]));
    await forEachOverlapped(units, (unit) => writeUnit(connection, job, unit, absent));
  }
  await connection.touch(keys);
  return complete;
}

/** A ring from another engine's file can hold less than its window. */
function hasWholeWindows({ layers, end }: Image): boolean {
  return layers.every(({ spec, rows }) => spec.retention.covers(rows[0].oldest, end));
}

function* unitsOf(connection: Connection, addresses: Addresses): Generator<Unit> {
  const { length } = addresses.tokens;
  for (let chunk = 0; chunk <= lastChunkOf(length); chunk++) {
    yield {
      parts: addresses.chunkParts(chunk),
      signKey: addresses.branchesKey(chunk),
      writeSign: () => addBranch(connection, addresses, chunk),
    };
  }
  if (!addresses.needsCheckpoints) return;
  const signKey = addresses.markKey(lastChunkOf(length));
  const writeSign = (): Promise<void> => connection.write(signKey, newEntry(0));
  yield { parts: addresses.checkpointParts(length), signKey, writeSign };
}

async function unitsThatFit(
  connection: Connection,
  addresses: Addresses,
): Promise<{ units: Unit[]; complete: boolean }> {
  const pause = pacer();
  const units: Unit[] = [];
  let room = connection.maxBytes * MAX_SHARE;
  for (const unit of unitsOf(connection, addresses)) {
    room -= unit.parts.reduce((sum, { bytes }) => sum + bytes + ENTRY_OVERHEAD, 2 * ENTRY_OVERHEAD);
    if (room < 0) return { units, complete: false };
    units.push(unit);
    await pause();
  }
  return { units, complete: true };
}

async function writeUnit(
  connection: Connection,
  job: Job,
  unit: Unit,
  absent: ReadonlySet<string>,
): Promise<void> {
  const parts = unit.parts.filter(({ key }) => absent.has(key));
  // Part 0 goes last, since it stands for the whole.
  for (const { key, ranges, bytes } of parts.reverse()) {
    const entry = newEntry(bytes);
    if (bytes > 0) await job.download(ranges, payloadOf(entry));
    await connection.write(key, entry);
  }
  if (parts.length > 0 || absent.has(unit.signKey)) await unit.writeSign();
}
