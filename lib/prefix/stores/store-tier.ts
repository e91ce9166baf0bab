import { addAbortListener } from 'node:events';
import type { Context } from '../../device/context';
import { messageOf, MetalKVError } from '../../util/errors';
import { Chain } from '../chain';
import type { PrefixMatch, Prompt } from '../prompt';
import type { Scheme } from '../scheme';
import { Addresses } from './address';
import { Connection } from './connection';
import { erase } from './eraser';
import { type Load, Loads } from './load';
import { lookUp, sourceOf } from './lookup';
import type { PrefixStore, StoreStats } from './prefix-store';
import { WriteQueue } from './queue';
import { Reader } from './reader';
import { Job } from './writer';

/** A prompt whose state from a position on is being erased, and may no longer be read. */
interface Deletion {
  /** It is empty, and only names the prompt. */
  readonly chain: Chain;
  readonly from: number;
  /** If so, it stays until another takes its place. */
  hasFailed: boolean;
}

/** A store, as it lies behind a `PrefixCache`. Only `delete` fails: other trouble is a counted miss. */
export class StoreTier {
  private readonly connection: Connection;
  private readonly queue: WriteQueue;
  private readonly loads: Loads;
  private readonly deletions = new Set<Deletion>();
  /** No request waits for these. */
  private readonly touches = new Set<Promise<unknown>>();

  constructor(context: Context, store: PrefixStore) {
    this.connection = new Connection(store);
    this.queue = new WriteQueue(context, this.connection);
    this.loads = new Loads(context.pool, (error) => this.connection.report(error));
  }

  /** How far it goes on from what is `inMemory`, in each scheme. `reusable` is at most `limit`. */
  async match(
    schemes: readonly Scheme[],
    prompt: Prompt,
    limit: number,
    inMemory: readonly PrefixMatch[],
    signal: AbortSignal | undefined,
  ): Promise<PrefixMatch[]> {
    const source = sourceOf(this.connection, signal);
    const length = this.readableOf(new Chain(schemes[0], prompt));
    const find = async (scheme: Scheme, i: number): Promise<PrefixMatch> => {
      const { matched: from, reusable: after } = inMemory[i];
      const addresses = new Addresses(scheme, prompt, length);
      const { route, reusable } = await lookUp(source, addresses, { from, after, limit });
      return { matched: prompt.passage.outsideMedia(route.matched), reusable };
    };
    try {
      return await Promise.all(schemes.map(find));
    } catch (error) {
      if (!signal?.aborted) this.connection.report(error);
      return [];
    }
  }

  /** Takes over what memory has of a prompt, in each scheme. The caller releases the result. */
  beginLoad(chains: readonly Chain[], limit: number): Load {
    const most = Math.min(limit, this.readableOf(chains[0]));
    for (const chain of chains) chain.cut(most);
    return this.loads.begin(chains, most);
  }

  /** Adds to a load what the store has beyond it. */
  async read(load: Load, signal: AbortSignal | undefined): Promise<void> {
    const { connection } = this;
    const { totals } = connection;
    const had = load.reusable;
    if (had >= load.limit) return;
    const listener = signal && addAbortListener(signal, () => load.stop());
    let reader: Reader | undefined;
    try {
      reader = await this.readerFor(load);
      await reader?.read();
    } catch (error) {
      if (!load.signal.aborted) connection.report(error);
    } finally {
      listener?.[Symbol.dispose]();
    }
    if (signal?.aborted) return;
    const gained = load.reusable - had;
    totals[gained > 0 ? 'hits' : 'misses']++;
    if (gained <= 0) return;
    totals.tokensLoaded += gained;
    if (reader) this.inBackground(reader.touch());
  }

  /** Writes a chain in the background. It stays the caller's. */
  save(chain: Chain): void {
    this.queue.add(new Job(chain));
  }

  /** No restore gets that state from now on. It is erased after the writes that are queued now. */
  async delete(schemes: readonly Scheme[], prompt: Prompt, from: number): Promise<void> {
    const { connection, deletions } = this;
    const deletion = { chain: new Chain(schemes[0], prompt), from, hasFailed: false };
    deletions.add(deletion);
    for (const load of this.loads) load.cut(this.readableOf(load.chains[0]));
    try {
      await this.queue.inTurn(async () => {
        for (const scheme of schemes) await erase(connection, new Addresses(scheme, prompt), from);
      });
      this.dropFailedUnder(deletion);
      deletions.delete(deletion);
    } catch (cause) {
      this.dropFailedUnder(deletion);
      deletion.hasFailed = true;
      connection.report(cause);
      const message = `Cannot delete the prompt from the store: ${messageOf(cause)}`;
      throw new MetalKVError('ERR_IO', message, { cause });
    }
  }

  /** Resolves when all that `save` has taken is written or dropped. */
  async flush(): Promise<void> {
    await Promise.all([this.queue.flush(), ...this.touches]);
  }

  stats(): StoreStats {
    return { ...this.connection.totals, queued: this.queue.length };
  }

  /** Lets go of all device memory that it can. */
  release(): void {
    this.queue.clear();
    for (const load of this.loads) load.cut(0);
  }

  /** Forgets the failed deletions that ask for no more than this one. */
  private dropFailedUnder({ chain, from }: Deletion): void {
    for (const old of this.deletions) {
      const isCovered = from <= old.from && old.chain.sharedEnd(chain) > from;
      if (old.hasFailed && isCovered) this.deletions.delete(old);
    }
  }

  /** How many of the tokens of a chain's prompt are not being deleted. */
  private readableOf(chain: Chain): number {
    let length = chain.prompt.passage.end;
    for (const { chain: doomed, from } of this.deletions) {
      if (chain.sharedEnd(doomed) > from) length = Math.min(length, from);
    }
    return length;
  }

  /** For the scheme in which the store has the most, if that is more than the load has. */
  private async readerFor(load: Load): Promise<Reader | undefined> {
    const { connection } = this;
    const { limit, reusable: after } = load;
    const source = sourceOf(connection, load.signal);
    const chains = load.chains.filter(({ scheme }) => scheme.reach > after);
    const findings = await Promise.all(
      chains.map(({ scheme, prompt, end }) =>
        lookUp(source, new Addresses(scheme, prompt), { from: end, after, limit }),
      ),
    );
    if (findings.some(({ route }) => route.lostChunk)) connection.totals.missing++;
    const most = Math.max(...findings.map(({ reusable }) => reusable));
    const best = findings.findIndex(({ reusable }) => reusable === most);
    return most > after ? new Reader(connection, findings[best], load, chains[best]) : undefined;
  }

  private inBackground(work: Promise<void>): void {
    const touch: Promise<unknown> = work
      .catch((error) => this.connection.report(error))
      .finally(() => this.touches.delete(touch));
    this.touches.add(touch);
  }
}
