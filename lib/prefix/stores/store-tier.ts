import type { Context } from '../../device/context';
import type { Image } from '../../sequence/image';
import type { Stack } from '../../sequence/stack';
import type { PrefixMatch, Prompt } from '../prompt';
import { Addresses } from './address';
import { Connection } from './connection';
import { findResumePoint, findRoute } from './lookup';
import type { PrefixStore, StoreStats } from './prefix-store';
import { WriteQueue } from './queue';
import { Reader } from './reader';
import { Job } from './writer';

function addressesOf({ layers, geometry }: Stack, prompt: Prompt): Addresses {
  const specs = layers.map(({ spec }) => spec);
  return new Addresses(specs, geometry, prompt);
}

/** A store, as it lies behind a `PrefixCache`. No method fails: trouble is a counted miss. */
export class StoreTier {
  private readonly connection: Connection;
  private readonly queue: WriteQueue;
  /** No request waits for these. */
  private readonly touches = new Set<Promise<unknown>>();

  constructor(context: Context, store: PrefixStore) {
    this.connection = new Connection(store);
    this.queue = new WriteQueue(context, this.connection);
  }

  /** `reusable` is at most `limit`. `stack` only gives the geometry. */
  async match(stack: Stack, prompt: Prompt, limit: number): Promise<PrefixMatch> {
    const { connection } = this;
    const addresses = addressesOf(stack, prompt);
    try {
      const { matched } = await findRoute(connection, addresses, 0);
      const reusable = await findResumePoint(connection, addresses, 0, Math.min(matched, limit));
      return { matched, reusable };
    } catch (error) {
      connection.report(error);
      return { matched: 0, reusable: 0 };
    }
  }

  /**
   * A one-row image, which the caller then owns, from `have` or earlier up to the longest usable
   * prefix of at most `limit` tokens. Undefined if that is no longer than `have`.
   */
  async load(
    stack: Stack,
    prompt: Prompt,
    have: number,
    limit: number,
  ): Promise<Image | undefined> {
    const { connection, touches } = this;
    const { totals } = connection;
    const reader = new Reader(connection, addressesOf(stack, prompt), stack, have);
    const image = await reader.read(limit);
    if (!image) {
      totals.misses++;
      return undefined;
    }
    totals.hits++;
    totals.tokensLoaded += image.end - have;
    const touch: Promise<unknown> = reader
      .touch(image.end)
      .catch((error) => connection.report(error))
      .finally(() => touches.delete(touch));
    touches.add(touch);
    return image;
  }

  /** Takes over an image of the whole prompt, from 0, and writes it in the background. */
  save(image: Image, prompt: Prompt): void {
    this.queue.add(new Job(image, prompt));
  }

  /** Resolves when all that `save` has taken is written or dropped. */
  async flush(): Promise<void> {
    await Promise.all([this.queue.flush(), ...this.touches]);
  }

  stats(): StoreStats {
    return { ...this.connection.totals, queued: this.queue.length };
  }

  /** Releases the images that wait to be written. */
  release(): void {
    this.queue.clear();
  }
}
