// Keeps a directory under its limit, without locks and without an index.
//
// A survey lists the directory, removes the least recently used entries, and grants an allowance:
// bytes that this process may write before it looks again at what the others have written.

import { unlink } from 'node:fs/promises';
import { join } from 'node:path';
import { untilAborted } from '../../util/abort';
import { sweepTemporaryFiles } from '../../util/io/temporary';
import { type EntryFile, findEntry, INCOMING, pathOf, unlessAbsent } from './directory';
import { FILES_AT_ONCE, listEntries } from './listing';
import { OldestEntries } from './oldest';
import { ContainedStall } from './prefix-store';

/**
 * The allowance that a survey grants, as a share of the limit. Each other process can pass the limit
 * by two of them: one that it spends while we list the directory, and its next.
 */
const ALLOWANCE_SHARE = 1 / 32;
/** A survey of this many entries takes so long that writes go on beside it. */
const MANY_ENTRIES = 4096;
/** A survey remembers this many times the bytes that it wants: others' writes need room too. */
const CANDIDATES = 8;

export class Quota {
  /** The bytes of all the writes that have begun, and how far that may grow. */
  private spent = 0;
  private ceiling = 0;
  /** Of the latest survey, as far as it has come. */
  private entriesSeen = 0;
  /** The next survey starts when this much is left: enough to last until it ends, if that can be. */
  private reserve = 0;
  private survey: Promise<void> | undefined;
  private readonly writes = new Set<Promise<void>>();
  /** The keys that were written during the survey. `spent` counts them, so its listing must not. */
  private readonly fresh = new Set<string>();
  /** Wakes the writes that wait for the ceiling to rise. */
  private readonly waiting = new Set<() => void>();
  private readonly allowance: number;

  constructor(
    private readonly directory: string,
    private readonly maxBytes: number,
  ) {
    this.allowance = maxBytes * ALLOWANCE_SHARE;
  }

  /** Runs `write` once there is room for `bytes`, which are at most the limit. */
  async spend(
    key: string,
    bytes: number,
    write: () => Promise<void>,
    signal?: AbortSignal,
  ): Promise<void> {
    while (this.spent + bytes > this.ceiling) await this.waitForRoom(bytes, signal);
    this.spent += bytes;
    if (this.survey) this.fresh.add(key);
    const writing = write();
    this.writes.add(writing);
    if (this.entriesSeen >= MANY_ENTRIES && this.ceiling - this.spent < this.reserve) {
      // If it fails, so will the survey of the first write that has to wait, which reports it.
      this.startSurvey(0).catch(() => {});
    }
    await writing.finally(() => this.writes.delete(writing));
  }

  private async waitForRoom(bytes: number, signal?: AbortSignal): Promise<void> {
    let wake = (): void => {};
    const woken = new Promise<void>((resolve) => this.waiting.add((wake = resolve)));
    try {
      await untilAborted(Promise.race([this.startSurvey(bytes), woken]), signal);
    } catch (error) {
      if (!signal?.aborted) throw error;
      throw new ContainedStall('ERR_IO', `There is no room in '${this.directory}' yet`);
    } finally {
      this.waiting.delete(wake);
    }
  }

  private setCeiling(ceiling: number): void {
    this.ceiling = ceiling;
    for (const wake of this.waiting) wake();
  }

  /** Joins the one that is under way, if there is one. */
  private startSurvey(bytes: number): Promise<void> {
    return (this.survey ??= this.makeRoom(Math.max(bytes, this.allowance)).finally(() => {
      this.survey = undefined;
      this.fresh.clear();
    }));
  }

  /** Evicts until `wanted` more bytes fit under the limit, and grants them as they come free. */
  private async makeRoom(wanted: number): Promise<void> {
    const spentBefore = this.spent;
    await Promise.allSettled(this.writes);
    await sweepTemporaryFiles(join(this.directory, INCOMING));
    // One pass is enough, unless the directory is far over the limit.
    for (let mostToEvict = CANDIDATES * wanted; ;) {
      const { total, oldest } = await this.list(mostToEvict);
      const goal = this.spent + wanted;
      this.reserve = Math.max(
        this.allowance / 4,
        Math.min(this.allowance, 2 * (this.spent - spentBefore)),
      );
      let reach = spentBefore + this.maxBytes - total;
      // If the others have used up the room, what is left of the old allowance stays usable.
      const grant = (): void => this.setCeiling(Math.max(this.ceiling, Math.min(reach, goal)));
      const hasMore = total > mostToEvict;
      for (grant(); reach < goal && oldest.length > 0; grant()) {
        reach += await this.evict(oldest, goal - reach);
      }
      if (reach >= goal || !hasMore) return;
      mostToEvict = goal - reach + CANDIDATES * wanted;
    }
  }

  /** The bytes of all entries, and the oldest, as many as add up to `bytes`. */
  private async list(bytes: number): Promise<{ total: number; oldest: EntryFile[] }> {
    const oldest = new OldestEntries(bytes);
    let total = 0;
    this.entriesSeen = 0;
    for await (const entries of listEntries(this.directory)) {
      for (const entry of entries) {
        if (this.fresh.has(entry.key)) continue;
        total += entry.footprint;
        oldest.add(entry);
      }
      this.entriesSeen += entries.length;
      // A new process starts on the room that the last one's survey left free.
      const isFirst = this.ceiling === 0;
      if (isFirst && this.entriesSeen >= MANY_ENTRIES) this.setCeiling(this.allowance);
    }
    return { total, oldest: await oldest.takeAll() };
  }

  /** Removes a few entries from the end of `oldest`, no more than `bytes` need. Gives the bytes freed. */
  private async evict(oldest: EntryFile[], bytes: number): Promise<number> {
    const removals: Promise<number>[] = [];
    for (let entry; bytes > 0 && removals.length < FILES_AT_ONCE && (entry = oldest.pop());) {
      bytes -= entry.footprint;
      removals.push(this.removeUnlessUsed(entry));
    }
    return (await Promise.all(removals)).reduce((sum, freed) => sum + freed, 0);
  }

  /** The listing may be many seconds old. An entry that another process has removed counts as freed. */
  private async removeUnlessUsed({ key, footprint, usedAt }: EntryFile): Promise<number> {
    const now = await findEntry(this.directory, key);
    if (now && now.usedAt !== usedAt) return 0;
    await unlessAbsent(unlink(pathOf(this.directory, key)));
    return footprint;
  }
}
