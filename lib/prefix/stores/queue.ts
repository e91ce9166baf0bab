// Inserts that wait to be written. They pin device memory, so they are bounded and can be dropped.

import { setImmediate } from 'node:timers/promises';
import type { Context } from '../../device/context';
import type { Reclaimer } from '../../memory/pool';
import { releaseAll } from '../../sequence/transfer';
import type { Connection } from './connection';
import { type Job, writePrompt } from './writer';

const MAX_JOBS = 256;
/** Of the device's memory limit. */
const MAX_SHARE = 1 / 2;

/** Runs jobs one at a time, in order. */
export class WriteQueue implements Reclaimer {
  /** Of the jobs' pages. One that several hold is counted for each. */
  bytes = 0;
  /** Those that hold their images, oldest first. */
  private readonly jobs = new Set<Job>();
  private running: Promise<void> | undefined;

  constructor(
    private readonly context: Context,
    private readonly connection: Connection,
  ) {}

  get length(): number {
    return this.jobs.size;
  }

  /** Takes over the job's image. Older jobs give way if the queue is full. */
  add(job: Job): void {
    const { reclaimers, options } = this.context.pool;
    const isFull = (): boolean =>
      this.length >= MAX_JOBS || this.bytes + job.bytes > options.limitBytes * MAX_SHARE;
    while (isFull() && this.dropWaiting());
    this.jobs.add(job);
    this.bytes += job.bytes;
    // It joins last, so the prefixes in memory go first: they share most of these pages.
    reclaimers.add(this);
    this.running ??= this.runFirst();
  }

  /** Resolves when the jobs that are queued now have ended. */
  async flush(): Promise<void> {
    const awaited = [...this.jobs];
    do await this.running;
    while (awaited.some((job) => !job.released));
  }

  evictOne(): boolean {
    if (this.dropWaiting()) return true;
    const [first] = this.jobs;
    return this.remove(first);
  }

  clear(): void {
    for (const job of this.jobs) this.remove(job);
  }

  private async runFirst(): Promise<void> {
    await setImmediate(); // The request that inserted goes on first.
    const [job] = this.jobs;
    try {
      if (job) this.remove(job, await writePrompt(this.connection, job));
    } catch (error) {
      if (!job.released) this.connection.report(error);
      this.remove(job);
    }
    this.running = this.length > 0 ? this.runFirst() : undefined;
  }

  /** The first job is spared: if each new one displaced it, none would ever end. */
  private dropWaiting(): boolean {
    const [, waiting] = this.jobs;
    return this.remove(waiting);
  }

  private remove(job: Job | undefined, written = false): boolean {
    if (!job || !this.jobs.delete(job)) return false;
    if (!written) this.connection.totals.dropped++;
    job.released = true;
    this.bytes -= job.bytes;
    if (this.length === 0) this.context.pool.reclaimers.delete(this);
    releaseAll(this.context, [job.image]);
    return true;
  }
}
