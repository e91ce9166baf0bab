// The one tier, over any PrefixStore.

import type { Cache } from '../../caches/cache';
import type { Context } from '../../device/context';
import type { Prompt, Tier } from '../tier';
import { Addresses } from './address';
import { Connection } from './connection';
import { findResumePoint, findRoute } from './lookup';
import type { PrefixStore } from './prefix-store';
import { WriteQueue } from './queue';
import { Reader } from './reader';
import { Job } from './writer';

function addressesOf({ leaves, geometry }: Cache, prompt: Prompt): Addresses {
  const specs = leaves.map(({ spec }) => spec);
  return new Addresses(specs, geometry, prompt);
}

/** @internal */
export function openTier(context: Context, store: PrefixStore): Tier {
  const connection = new Connection(store);
  const { totals } = connection;
  const queue = new WriteQueue(context, connection);
  /** No request waits for these. */
  const touches = new Set<Promise<unknown>>();

  return {
    async match(cache, prompt, limit) {
      const addresses = addressesOf(cache, prompt);
      try {
        const { matched } = await findRoute(connection, addresses, 0);
        const reusable = await findResumePoint(connection, addresses, 0, Math.min(matched, limit));
        return { matched, reusable };
      } catch (error) {
        connection.report(error);
        return { matched: 0, reusable: 0 };
      }
    },

    async load(cache, prompt, have, limit) {
      const reader = new Reader(connection, addressesOf(cache, prompt), cache, have);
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
    },

    save: (image, prompt) => queue.add(new Job(image, prompt)),

    async flush() {
      await Promise.all([queue.flush(), ...touches]);
    },

    stats: () => ({ ...totals, queued: queue.length }),

    release: () => queue.clear(),
  };
}
