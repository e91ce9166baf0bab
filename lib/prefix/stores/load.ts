// Restores that are reading the store. They share what they read, and give way to live requests.

import { setMaxListeners } from 'node:events';
import type { Pool, Reclaimer } from '../../memory/pool';
import type { Image } from '../../sequence/image';
import { untilAborted } from '../../util/abort';
import { MetalKVError } from '../../util/errors';
import { type Chain, longestOf } from '../chain';

/** The chain that a load is filling, and how far it will get. */
interface Goal {
  readonly chain: Chain;
  readonly target: number;
}

/** What one restore has of its prompt so far. */
export class Load {
  /** Set once it reads. From then on others wait for it, and it takes nothing from them. */
  goal: Goal | undefined;
  private readonly stopper = new AbortController();
  private readonly watchers: (() => void)[] = [];

  constructor(
    private readonly loads: Loads,
    /** One for each scheme. It takes them over. */
    readonly chains: readonly Chain[],
    /** The most tokens that it may have. */
    public limit: number,
  ) {
    setMaxListeners(0, this.signal);
  }

  /** Aborted when it is to read no more. It keeps what it has. */
  get signal(): AbortSignal {
    return this.stopper.signal;
  }

  get reusable(): number {
    return longestOf(this.chains).reusable;
  }

  stop(): void {
    this.stopper.abort();
  }

  /** Takes over an image that it has read. */
  add(image: Image): void {
    if (this.signal.aborted || !this.goal) return image.release();
    this.goal.chain.add(image);
    this.notify();
  }

  /** Lets go of what it has past `limit`, and will take no more of that. */
  cut(limit: number): void {
    if (limit >= this.limit) return;
    this.limit = limit;
    for (const chain of this.chains) chain.cut(limit);
    this.stop();
  }

  /**
   * Waits while other loads are reading any of what `goal` needs, and takes a share of that. Then
   * the rest is its own to read.
   */
  async takeTurn(goal: Goal): Promise<void> {
    for (let wait; (wait = this.findLeader(goal));) {
      const { leader, until } = wait;
      while (leader.goal && leader.goal.chain.end < until) {
        await untilAborted(new Promise<void>((wake) => leader.watchers.push(wake)), this.signal);
      }
    }
    this.goal = goal;
  }

  /** Ends it. Loads that have not begun to read get their share first: the tree may keep nothing. */
  release(): void {
    this.loads.delete(this);
    const read = this.goal?.chain;
    this.goal = undefined;
    if (read) for (const other of this.loads) if (!other.goal) other.absorb(read);
    for (const chain of this.chains) chain.release();
    this.notify();
  }

  private absorb(source: Chain): void {
    for (const chain of this.chains)
      chain.absorb(source, Math.min(chain.sharedEnd(source), this.limit));
  }

  /** Takes a share of what the others have read so far, and names one that will read more for it. */
  private findLeader({ chain, target }: Goal): { leader: Load; until: number } | undefined {
    for (const leader of this.loads) {
      if (!leader.goal) continue;
      this.absorb(leader.goal.chain);
      const until = Math.min(chain.sharedEnd(leader.goal.chain), leader.goal.target, target);
      if (until > chain.end) return { leader, until };
      // A checkpoint is the last thing that a load reads.
      const sameCheckpoint = until === target && leader.goal.target === target;
      if (sameCheckpoint && chain.reusable < target) return { leader, until: Infinity };
    }
    return undefined;
  }

  private notify(): void {
    for (const wake of this.watchers.splice(0)) wake();
  }
}

/** The loads of one `PrefixCache`. */
export class Loads implements Reclaimer {
  private readonly active = new Set<Load>();

  constructor(
    private readonly pool: Pool,
    private readonly report: (error: Error) => void,
  ) {}

  [Symbol.iterator](): Iterator<Load> {
    return this.active.values();
  }

  begin(chains: readonly Chain[], limit: number): Load {
    const load = new Load(this, chains, limit);
    this.active.add(load);
    // It joins last, so the prefixes in memory go first: nobody is waiting for those.
    this.pool.reclaimers.add(this);
    return load;
  }

  delete(load: Load): void {
    this.active.delete(load);
    if (this.active.size === 0) this.pool.reclaimers.delete(this);
  }

  /** Stops the load that has the most, and takes its last piece. Its restore is a shorter hit. */
  evictOne(): boolean {
    let longest: { load: Load; chain: Chain } | undefined;
    for (const load of this.active) {
      for (const chain of load.chains)
        if (chain.end > (longest?.chain.end ?? 0)) longest = { load, chain };
    }
    if (!longest) return false;
    const { load, chain } = longest;
    if (!load.signal.aborted) {
      this.report(
        new MetalKVError('ERR_OUT_OF_MEMORY', 'A restore was cut short at the memory limit'),
      );
    }
    load.stop();
    chain.shorten();
    return true;
  }
}
