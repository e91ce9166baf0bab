// Writes to a store what it lacks of a prompt.

import type { Image, LayerImage } from '../../sequence/image';
import type { Retention } from '../../sequence/retention';
import { download, type PlaneRange, releaseAll } from '../../sequence/transfer';
import { MetalKVError } from '../../util/errors';
import { forEachOverlapped, pacer } from '../../util/io/pacing';
import { Chain } from '../chain';
import { Addresses, keysOf, lastChunkOf, type Part } from './address';
import { addBranch, archivesAlong } from './branches';
import type { Connection } from './connection';
import { newEntry, payloadOf } from './entry';

/** A prompt that took more of a store than this would push out its own start. */
const MAX_SHARE = 3 / 4;
/** What a store may spend on an entry besides its payload. */
const ENTRY_OVERHEAD = 4096;

/** A prompt's state that is to be written. */
export class Job {
  readonly chain: Chain;
  readonly bytes: number;
  released = false;

  /** Takes its own share of all that `source` has. */
  constructor(source: Chain) {
    this.chain = new Chain(source.scheme, source.prompt);
    this.chain.absorb(source, source.end);
    this.bytes = this.chain.bytes;
  }

  /** Holds the pages that it reads, as the job may be dropped while the device is awaited. */
  async download(ranges: readonly PlaneRange[], target: Uint8Array): Promise<void> {
    if (this.released) throw new MetalKVError('ERR_DISPOSED', 'The write was dropped');
    const { context } = this.chain.scheme.bare;
    context.driver.assertUsable();
    // The planes of a layer follow one another, and mostly want the same positions.
    const held: LayerImage[] = [];
    const inHeld = ranges.map((range, i) => {
      const { layer, start, end } = range;
      const last = i > 0 && ranges[i - 1];
      if (!last || last.layer !== layer || last.start !== start || last.end !== end) {
        held.push(this.chain.excerpt(layer, start, end));
      }
      return { ...range, layer: held.length - 1 };
    });
    try {
      await download(context, held, inHeld, target);
    } finally {
      releaseAll(context, held);
    }
  }

  release(): void {
    this.released = true;
    this.chain.release();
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
  const { scheme, prompt, end, checkpoint } = job.chain;
  const addresses = new Addresses(scheme, prompt, end);
  if (checkpoint && !isWhole(checkpoint.image, 'window')) return false;
  const copies = scheme.hasExactCopies ? job.chain.checkpointAt(end) : undefined;
  const withCopies = copies !== undefined && isWhole(copies.image, 'exact');
  const { units, complete } = await unitsThatFit(
    connection,
    unitsOf(connection, addresses, withCopies),
  );
  if (!complete && scheme.needsCheckpoints) return false;

  const keys = units.flatMap(({ signKey, parts }) => [signKey, ...keysOf(parts)]);
  const present = await connection.present(keys);
  const absent = new Set(keys);
  for (const key of present) absent.delete(key);
  if (absent.size > 0) {
    // What is there already must not be evicted to make room for the rest.
    await connection.touch(present);
    await forEachOverlapped(units, (unit) => writeUnit(connection, job, unit, absent));
  }
  await connection.touch([...keys, ...(await archivesAlong(connection, addresses, end))]);
  return complete;
}

/** A window from another engine's file can hold less than its size, and so can exact copies. */
function isWhole({ layers, end }: Image, kind: Retention['kind']): boolean {
  return layers.every(
    ({ spec: { retention }, rows }) =>
      retention.kind !== kind || rows.every(({ oldest }) => retention.covers(oldest, end)),
  );
}

function* unitsOf(
  connection: Connection,
  addresses: Addresses,
  withCopies: boolean,
): Generator<Unit> {
  const { end } = addresses.passage;
  for (let chunk = 0; chunk <= lastChunkOf(end); chunk++) {
    const place = addresses.at(chunk);
    yield {
      parts: place.chunkParts(place.own),
      signKey: place.branchesKey,
      writeSign: () => addBranch(connection, place, place.own),
    };
  }
  const { place, ending } = addresses.endingAt(end);
  const writeSign = (): Promise<void> => connection.write(place.markKey, newEntry(0));
  const sign = { signKey: place.markKey, writeSign };
  if (withCopies) yield { parts: place.exactParts(ending), ...sign };
  if (addresses.scheme.needsCheckpoints) yield { parts: place.checkpointParts(ending), ...sign };
}

async function unitsThatFit(
  connection: Connection,
  all: Iterable<Unit>,
): Promise<{ units: Unit[]; complete: boolean }> {
  const pause = pacer();
  const units: Unit[] = [];
  let room = connection.maxBytes * MAX_SHARE;
  for (const unit of all) {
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
  // Part 0 stands for the whole, so it is written last. If it is absent, the others may be what a
  // deletion has left, and are written anew.
  const isNew = absent.has(unit.parts[0].key);
  const parts = unit.parts.filter(({ key }) => isNew || absent.has(key));
  if (parts.length === 0 && absent.has(unit.signKey)) return unit.writeSign();
  for (const [i, { key, ranges, bytes }] of parts.reverse().entries()) {
    const entry = newEntry(bytes);
    if (bytes > 0) await job.download(ranges, payloadOf(entry));
    // The sign goes first, so that a deletion can find all that has been written.
    if (i === 0) await unit.writeSign();
    await connection.write(key, entry);
  }
}
