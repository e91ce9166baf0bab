import { type Cache, checkCache, stackOf } from '../caches/cache';
import type { Context, Resource } from '../device/context';
import { contextOf, type Device } from '../device/device';
import { assertLive, Handle, LIFETIME, Lifetime } from '../device/handle';
import { Transaction } from '../memory/transaction';
import { Image } from '../sequence/image';
import { restoreChain } from '../sequence/restore';
import type { Stack } from '../sequence/stack';
import * as check from '../util/check';
import { expected } from '../util/errors';
import type { PrefixMatch, Prompt } from './prompt';
import { checkStore, type PrefixStore, type StoreStats } from './stores/prefix-store';
import { StoreTier } from './stores/store-tier';
import { checkTokens, type Tokens } from './tokens';
import { PrefixTree } from './tree';

/** The options of a `PrefixCache`. */
export interface PrefixCacheOptions {
  /** The most device memory to hold, with each page counted once. */
  maxBytes: number;
  /** The model's identity: anything that changes its K/V has to change this. */
  namespace: string;
  /** Where prefixes outlive the process: a `DiskStore`, a `RedisStore`, or one of your own. */
  store?: PrefixStore;
}

/** The options of each look-up and insert. */
export interface PromptOptions {
  /** Prompts share state only under the same salt: a tenant, an adapter, the hash of an image. */
  salt?: string;
}

/** The options of `PrefixCache.insert`. */
export interface InsertOptions extends PromptOptions {
  /** The row to keep. A batch needs it. */
  row?: number;
}

/** What `PrefixCache.stats` reports. */
export interface PrefixStats {
  /** Restores that reused at least one token. */
  hits: number;
  /** Restores that reused none. */
  misses: number;
  /** Tokens that restores have reused. */
  tokensReused: number;
  /** Device memory that it holds now. */
  bytes: number;
  /** Edges in its tree now. */
  entries: number;
  /** Edges and checkpoints given up for `maxBytes` or for the device's limit. */
  evictions: number;
  /** Present if it has a store. */
  store?: StoreStats;
}

/**
 * The state of earlier prompts, kept so that a new one prefills only what is new. It shares pages
 * with live caches, and gives them up, least recently used first, before any request runs out.
 *
 * @example
 * ```ts
 * using prefixes = new PrefixCache(device, { maxBytes: 2 ** 30, namespace: 'my-model@1' });
 * const reused = await prefixes.restore(cache, tokens);
 * prefill(cache, tokens.slice(reused));
 * await prefixes.insert(cache, tokens);
 * ```
 */
export class PrefixCache extends Handle {
  /** The device that holds its memory. */
  readonly device: Device;
  /** As given to the constructor. */
  readonly maxBytes: number;
  /** As given to the constructor. */
  readonly namespace: string;
  readonly #tree: PrefixTree;
  readonly #tier: StoreTier | undefined;
  readonly #totals = { hits: 0, misses: 0, tokensReused: 0 };

  /** One can serve caches of several geometries, which never share an entry. */
  constructor(device: Device, options: PrefixCacheOptions) {
    const context = contextOf(device);
    const given = check.options('options', options, ['maxBytes', 'namespace', 'store']);
    const maxBytes = check.integer('maxBytes', given.maxBytes);
    const namespace = check.string('namespace', given.namespace);
    if (namespace === '') throw expected('namespace', "the model's identity", namespace);
    const tier =
      given.store === undefined ? undefined : new StoreTier(context, checkStore(given.store));
    const tree = new PrefixTree();
    super(new Lifetime(context, 'prefix cache', enlist(context, tree, tier)));
    this.device = device;
    this.maxBytes = maxBytes;
    this.namespace = namespace;
    this.#tree = tree;
    this.#tier = tier;
  }

  /**
   * Makes a one-row cache hold the longest known prefix of `tokens` that all its layers can go on
   * from, and gives its length: at most `tokens.length - 1`. The cache is locked until then.
   */
  async restore(cache: Cache, tokens: Tokens, options?: PromptOptions): Promise<number> {
    const request = this.#request(cache, tokens, options);
    const { stack } = request;
    assertSingleRow(stack);
    stack.assertCan('restore a prefix');
    const unlock = stack.lock();
    try {
      await this.#load(request);
      assertLive(this);
      assertLive(cache);
      return this.#restoreFromTree(request);
    } finally {
      unlock();
      this.#enforceLimit();
    }
  }

  /**
   * Keeps the state of a one-row cache under the first `cache.offset` of `tokens`. It is captured
   * before the call returns, and is a checkpoint for windows and recurrent state.
   */
  // eslint-disable-next-line @typescript-eslint/require-await -- errors are rejections, as in its peers
  async insert(cache: Cache, tokens: Tokens, options?: InsertOptions): Promise<void> {
    const { row: given, ...rest } = check.options('options', options, ['salt', 'row']);
    const { stack, key, prompt } = this.#request(cache, tokens, rest);
    if (given === undefined) assertSingleRow(stack);
    stack.assertAligned('insert a prefix');
    const { rows } = stack.layers[0];
    const row = given === undefined ? 0 : check.index('row', given, rows.length);
    const offset = rows.at(row)?.length ?? 0;
    if (prompt.tokens.length < offset) {
      const what = `at least ${offset}, the cache's offset,`;
      throw expected('the length of tokens', what, prompt.tokens.length, 'ERR_SHAPE_MISMATCH');
    }
    if (offset === 0) return;
    const parts = Transaction.run((tx) =>
      stack.layers.map((layer) => layer.bareImage().planRows([layer.rows[row]], 0, offset, tx)),
    );
    const image = new Image(stack.context, stack.geometry, 0, offset, parts);
    // One that could never fit would only push all the others out.
    if (image.byteLength <= this.maxBytes) this.#tree.insert(key, prompt.tokens, image);
    if (this.#tier)
      this.#tier.save(image, { ...prompt, tokens: prompt.tokens.subarray(0, offset) });
    else image.release();
    this.#enforceLimit();
  }

  /** What `restore` would find, changing nothing. A checkpoint pays at `matched`, if that is more. */
  async match(cache: Cache, tokens: Tokens, options?: PromptOptions): Promise<PrefixMatch> {
    const { stack, key, prompt, limit } = this.#request(cache, tokens, options);
    const { matched, reusable } = this.#tree.lookUp(key, prompt.tokens, limit);
    const stored = await this.#tier?.match(stack, prompt, limit);
    return {
      matched: Math.max(matched, stored?.matched ?? 0),
      reusable: Math.max(reusable, stored?.reusable ?? 0),
    };
  }

  /** Running totals, and what it holds now. */
  stats(): PrefixStats {
    assertLive(this);
    const { bytes, entries, evictions } = this.#tree;
    const stats = { ...this.#totals, bytes, entries, evictions };
    return this.#tier ? { ...stats, store: this.#tier.stats() } : stats;
  }

  /** Resolves when all that has been inserted is in the store, or has been dropped. `dispose` drops. */
  async flush(): Promise<void> {
    assertLive(this);
    await this.#tier?.flush();
  }

  #request(cache: Cache, tokens: unknown, options: unknown): Request {
    const given = check.options('options', options, ['salt']).salt;
    const salt = given === undefined ? undefined : check.string('salt', given);
    const prompt = { namespace: this.namespace, salt, tokens: checkTokens(tokens) };
    assertLive(this);
    const stack = stackOf(checkCache('cache', cache));
    this[LIFETIME].context.assertSame('cache', stack.context);
    // A geometry has no NUL in it, so no two pairs give one key.
    const key = salt === undefined ? stack.geometry : `${stack.geometry}\0${salt}`;
    return { stack, prompt, key, limit: Math.min(prompt.tokens.length - 1, stack.bound) };
  }

  /** Brings into the tree what the tier has beyond it. */
  async #load({ stack, prompt, key, limit }: Request): Promise<void> {
    if (!this.#tier) return;
    const { reusable, path } = this.#tree.lookUp(key, prompt.tokens, limit);
    if (reusable >= limit) return;
    const unpin = this.#tree.pin(path);
    try {
      const image = await this.#tier.load(stack, prompt, reusable, limit);
      if (!image || stack.context.driver.closed) return;
      if (!this.disposed) this.#tree.insert(key, prompt.tokens, image);
      image.release();
    } finally {
      unpin();
    }
  }

  #restoreFromTree({ stack, prompt, key, limit }: Request): number {
    const { reusable, path } = this.#tree.lookUp(key, prompt.tokens, limit);
    if (reusable === 0) {
      for (const layer of stack.layers) layer.rewind([0]);
      this.#totals.misses++;
      return 0;
    }
    // A contiguous cache allocates as it restores, which may evict.
    const unpin = this.#tree.pin(path);
    try {
      restoreChain(
        stack.layers,
        path.map((node) => node.image),
        reusable,
      );
    } finally {
      unpin();
    }
    this.#tree.touch(path);
    this.#totals.hits++;
    this.#totals.tokensReused += reusable;
    return reusable;
  }

  #enforceLimit(): void {
    while (!this.disposed && this.#tree.bytes > this.maxBytes && this.#tree.evictOne());
  }
}

interface Request {
  stack: Stack;
  prompt: Prompt;
  /** Names the tree of the cache's geometry and the salt. */
  key: string;
  /** The most tokens that may be reused. */
  limit: number;
}

/** Offers the tree's memory to the device until the result is released. */
function enlist({ pool }: Context, tree: PrefixTree, tier: StoreTier | undefined): Resource {
  pool.reclaimers.add(tree);
  return {
    release() {
      pool.reclaimers.delete(tree);
      tree.clear();
      tier?.release();
    },
  };
}

function assertSingleRow({ layers }: Stack): void {
  const batch = layers.find(({ rows }) => rows.length > 1);
  if (batch)
    throw expected('the rows of cache', '1 (use extractRow and mergeRows)', batch.rows.length);
}
