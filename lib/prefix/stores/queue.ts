// Inserts that wait to be written. They hold device memory, so they are bounded and can be dropped.

import { setImmediate } from 'node:timers/promises';
import type { Context } from '../../device/context';
import type { Reclaimer } from '../../memory/pool';
import type { Connection } from './connection';
import { type Job, writePrompt } from './writer';

const MAX_JOBS = 256;
/** Of the device's memory limit. */
const MAX_SHARE = 1 / 2;

/** Runs jobs one at a time, in order. */
export class WriteQueue implements Reclaimer {
  /** Of the jobs' pages. One that several hold is counted for each. */
  private bytes = 0;
  /** Those that hold their chains, oldest first. */
  private readonly jobs = new Set<Job>();
  /** Resolves when the last task that has been given a turn has ended. */
  private last: Promise<unknown> = Promise.resolve();

  constructor(
    private readonly context: Context,
    private readonly connection: Connection,
  ) {}

  get length(): number {
    return this.jobs.size;
  }

  /** Takes over the job. Older jobs give way if the queue is full. */
  add(job: Job): void {
    const { reclaimers, options } = this.context.pool;
    const isFull = (): boolean =>
      this.length >= MAX_JOBS || this.bytes + job.bytes > options.limitBytes * MAX_SHARE;
    while (isFull() && this.dropWaiting());
    this.jobs.add(job);
    this.bytes += job.bytes;
    // It joins last, so the prefixes in memory go first: they share most of these pages.
    reclaimers.add(this);
    void this.inTurn(() => this.run(job));
  }

  /** Runs a task after all that is queued now, and before all that comes later. */
  inTurn(task: () => Promise<void>): Promise<void> {
    const result = this.last.then(task);
    this.last = result.catch(() => {});
    return result;
  }

  /** Resolves when all that is queued now has ended. */
  async flush(): Promise<void> {
    await this.last;
  }

  evictOne(): boolean {
    if (this.dropWaiting()) return true;
    const [first] = this.jobs;
    return this.remove(first);
  }

  clear(): void {
    for (const job of this.jobs) this.remove(job);
  }

  private async run(job: Job): Promise<void> {
    await setImmediate(); // The request that inserted goes on first.
    try {
      if (!job.released) this.remove(job, await writePrompt(this.connection, job));
    } catch (error) {
      if (!job.released) this.connection.report(error);
      this.remove(job);
    }
  }

  /** The first job is spared: if each new one displaced it, none would ever end. */
  private dropWaiting(): boolean {
    const [, waiting] = this.jobs;
    return this.remove(waiting);
  }

  private remove(job: Job | undefined, written = false): boolean {
    if (!job || !this.jobs.delete(job)) return false;
    if (!written) this.connection.totals.dropped++;
    this.bytes -= job.bytes;
    if (this.length === 0) this.context.pool.reclaimers.delete(this);
    job.release();
    return true;
  }
}
