// A PrefixStore with time-outs, checked entries and counters.

import { types } from 'node:util';
import { expected, messageOf, MetalKVError } from '../../util/errors';
import { forEachOverlapped, groupsOf } from '../../util/io/pacing';
import { printable } from '../../util/printable';
import { faultOf, payloadOf, seal } from './entry';
import { ContainedStall, type PrefixStore, type StoreStats } from './prefix-store';

const DEFAULT_TIMEOUT_MS = 5000;
/** How long a call that timed out and has not ended makes later ones fail at once. */
const PAUSE_MS = 5000;
const TICKS = 10;
const KEYS_PER_CALL = 256;

class Timeout extends MetalKVError {}

/** Its methods reject when the store fails. Whoever gives up because of that calls `report`. */
export class Connection {
  readonly totals: Omit<StoreStats, 'queued'> = {
    hits: 0,
    misses: 0,
    tokensLoaded: 0,
    bytesRead: 0,
    bytesWritten: 0,
    damaged: 0,
    missing: 0,
    errors: 0,
    timeouts: 0,
    dropped: 0,
    lastError: null,
  };
  readonly maxBytes: number;
  private readonly timeout: number;
  private pausedUntil = 0;

  constructor(private readonly store: PrefixStore) {
    this.maxBytes = store.maxBytes ?? Infinity;
    this.timeout = store.timeout ?? DEFAULT_TIMEOUT_MS;
  }

  async has(keys: readonly string[]): Promise<boolean[]> {
    const found: boolean[] = [];
    for (const group of groupsOf(keys, KEYS_PER_CALL)) {
      const answers = await this.call((signal) => this.store.has(group, signal));
      found.push(...group.map((_, i) => Boolean(answers[i])));
    }
    return found;
  }

  /** Those of `keys` that the store has. */
  async present(keys: readonly string[]): Promise<string[]> {
    const found = await this.has(keys);
    return keys.filter((_, i) => found[i]);
  }

  /** The first key ends up as the most recently used. */
  async touch(keys: readonly string[]): Promise<void> {
    for (const group of groupsOf(keys, KEYS_PER_CALL).reverse()) {
      await this.call(async (signal) => this.store.touch?.(group, signal));
    }
  }

  /**
   * A verified payload. A damaged entry is counted, and deleted so that it is written anew. If there
   * is a `spare`, the entry has to be as long, and may lie in it.
   */
  async read(key: string, spare?: Uint8Array): Promise<Uint8Array | 'absent' | 'damaged'> {
    const value = await this.call((signal) => this.store.get(key, signal, spare));
    if (value === null || value === undefined) return 'absent';
    // The client is at fault, as one is that decodes bytes as text. The entry may well be sound.
    if (!types.isUint8Array(value))
      throw expected("the store's value", 'a Uint8Array', typeof value);
    const fault = faultOf(key, value, spare && payloadOf(spare).length);
    if (fault === undefined) {
      this.totals.bytesRead += value.length;
      return payloadOf(value);
    }
    this.totals.damaged++;
    this.totals.lastError = `The entry ${key} is damaged: ${fault}`;
    await this.delete([key]).catch((e) => this.report(e));
    return 'damaged';
  }

  /** `entry` is from `newEntry`, with its payload filled. */
  async write(key: string, entry: Buffer): Promise<void> {
    const bytes = entry.length;
    await this.call((signal) => this.store.set(key, seal(key, entry), signal));
    this.totals.bytesWritten += bytes;
  }

  async delete(keys: readonly string[]): Promise<void> {
    await forEachOverlapped(keys, (key) => this.call((signal) => this.store.delete(key, signal)));
  }

  report(error: unknown): void {
    this.totals.errors++;
    if (error instanceof Timeout) this.totals.timeouts++;
    this.totals.lastError = printable(messageOf(error));
  }

  private async call<T>(work: (signal: AbortSignal) => Promise<T>): Promise<T> {
    if (performance.now() < this.pausedUntil) throw this.timedOut();
    const controller = new AbortController();
    const answer = Promise.resolve(work(controller.signal));
    let timer: NodeJS.Timeout | undefined;
    const timeout = new Promise<never>((_, reject) => {
      // Time is counted in ticks, so that the store is not blamed for a blocked event loop.
      let ticks = 0;
      timer = setInterval(() => {
        if (++ticks === TICKS) reject(this.timedOut());
      }, this.timeout / TICKS);
    });
    try {
      return await Promise.race([answer, timeout]);
    } catch (error) {
      if (error instanceof Timeout) {
        controller.abort(error);
        this.pausedUntil = performance.now() + PAUSE_MS;
        // A late answer shows that it is back. A rejection may only be the abort's doing.
        const resume = (): number => (this.pausedUntil = 0);
        answer.then(resume, (reason) => reason instanceof ContainedStall && resume());
      }
      throw error;
    } finally {
      clearInterval(timer);
    }
  }

  private timedOut(): Timeout {
    return new Timeout('ERR_IO', `The store did not answer within ${this.timeout} ms`);
  }
}
