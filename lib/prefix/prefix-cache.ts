import { type Cache, checkCache, stackOf } from '../caches/cache';
import type { Context, Resource } from '../device/context';
import { contextOf, type Device } from '../device/device';
import { assertLive, Handle, LIFETIME, Lifetime } from '../device/handle';
import type { Stack } from '../sequence/stack';
import * as check from '../util/check';
import { expected, hasCode } from '../util/errors';
import { type Chain, longestOf } from './chain';
import type {
  CheckpointOptions,
  DeleteOptions,
  InsertOptions,
  LookupOptions,
  PrefixCacheOptions,
  PrefixStats,
} from './options';
import type { Passage } from './passage';
import {
  checkPrompt,
  checkShortList,
  type PrefixMatch,
  type Prompt,
  type PromptOptions,
} from './prompt';
import { type Scheme, schemesOf } from './scheme';
import type { Load } from './stores/load';
import { checkStore } from './stores/prefix-store';
import { StoreTier } from './stores/store-tier';
import type { Tokens } from './tokens';
import { PrefixTree } from './tree';

const MAX_BOUNDARIES = 65536;

/** @internal For adapters, which insert an engine's state in the background. */
export const SHARE = Symbol('share');
/** @internal */
export const EXPECT = Symbol('expect');
/** @internal */
export const CHECKPOINTS = Symbol('checkpoints');
/** @internal */
export const EPOCH = Symbol('epoch');

/**
 * Keeps the state of earlier prompts, so that a new prompt prefills only what is new. It shares
 * pages with live caches. When memory is short it gives them up, least recently used first, before
 * any request fails.
 *
 * @example
 * ```ts
 * using shared = new PrefixCache(device, { maxBytes: 2 ** 30, namespace: 'my-model@1' });
 * console.log(shared.namespace, shared.maxBytes); // my-model@1 1073741824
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
  readonly #totals = { hits: 0, misses: 0, tokensQueried: 0, tokensReused: 0 };
  readonly #expected = new Set<Promise<void>>();
  #epoch = 0;

  /** One prefix cache can serve caches of several geometries, which never share an entry. */
  constructor(device: Device, options: PrefixCacheOptions) {
    const context = contextOf(device);
    const given = check.options('options', options, ['maxBytes', 'namespace', 'store']);
    const maxBytes = check.integer('maxBytes', given.maxBytes);
    const namespace = check.string('namespace', given.namespace);
    if (namespace === '') throw expected('namespace', "the model's identity", namespace);
    const tier =
      given.store === undefined ? undefined : new StoreTier(context, checkStore(given.store));
    const tree = new PrefixTree(maxBytes);
    super(new Lifetime(context, 'prefix cache', enlist(context, tree, tier)));
    this.device = device;
    this.maxBytes = maxBytes;
    this.namespace = namespace;
    this.#tree = tree;
    this.#tier = tier;
  }

  /** @internal Counts `delete` and `clear`, after which the same tokens may have another state. */
  get [EPOCH](): number {
    return this.#epoch;
  }

  /**
   * Replaces the contents of a cache of one row by the longest known prefix of `tokens` that all
   * its layers can go on from, and gives that length. It is at most `tokens.length - 1`, since the
   * model has to run the last token to get its logits. The cache cannot be changed until the call
   * ends.
   *
   * @example
   * ```ts
   * await prefixes.insert(cache, prompt);
   * using next = cache.makeEmptyBatch();
   * console.log(await prefixes.restore(next, [1, 2, 3, 99, 99]), next.offset); // 3 3
   * ```
   */
  async restore(cache: Cache, tokens: Tokens, options?: LookupOptions): Promise<number> {
    const request = this.#request(cache, tokens, options, ['signal']);
    const { stack, prompt, limit, signal } = request;
    assertRestorable(stack);
    const unlock = stack.lock();
    const load = this.#tier?.beginLoad(this.#chainsOf(request), limit);
    try {
      await (load && this.#tier?.read(load, signal));
      signal?.throwIfAborted();
      assertLive(this);
      assertLive(cache);
      const reused = this.#restoreNow(request, load);
      this.#totals[reused > 0 ? 'hits' : 'misses']++;
      this.#totals.tokensQueried += prompt.passage.end;
      this.#totals.tokensReused += reused;
      return reused;
    } finally {
      load?.release();
      unlock();
    }
  }

  /** @internal `restore`, but at once, from memory alone, and counted in no statistic. */
  [SHARE](cache: Cache, tokens: Tokens, options?: PromptOptions): number {
    const request = this.#request(cache, tokens, options, []);
    assertRestorable(request.stack);
    return this.#restoreNow(request);
  }

  /** @internal Makes `flush` wait for work that ends in an insert, and that never rejects. */
  [EXPECT](work: Promise<void>): void {
    this.#expected.add(work);
    void work.finally(() => this.#expected.delete(work));
  }

  /**
   * Keeps the state of a row, as that of the first so many of `tokens`. The state is captured
   * before the call returns, so the cache can go on at once. For windows and recurrent layers this
   * position becomes a checkpoint. It keeps nothing from the first token that a `discard` has
   * moved, or from a bidirectional span that does not lie in one of `media`.
   *
   * @example
   * ```ts
   * await prefixes.insert(cache, prompt, { salt: 'tenant-a' });
   * console.log((await prefixes.match(cache, prompt, { salt: 'tenant-b' })).matched); // 0
   * ```
   */
  // eslint-disable-next-line @typescript-eslint/require-await -- errors are rejections, as in its peers
  async insert(cache: Cache, tokens: Tokens, options?: InsertOptions): Promise<void> {
    const request = this.#request(cache, tokens, options, ['row']);
    const { stack, prompt, given } = request;
    const { passage } = prompt;
    const row = checkRow(stack, given.row);
    stack.assertAligned('insert a prefix');
    const offset = stack.shiftedFrom(row) ?? lengthOf(stack, row);
    if (passage.end < offset) {
      const what = `at least ${offset}, the cache's offset,`;
      throw expected('the length of tokens', what, passage.end, 'ERR_SHAPE_MISMATCH');
    }
    this.#keep(
      request,
      row,
      passage.outsideMedia(beforeSpans(stack, row, passage, offset)),
      this.#tier,
    );
  }

  /**
   * What `restore` would find. It changes nothing, and `cache` only gives the geometry.
   *
   * @example
   * ```ts
   * await prefixes.insert(cache, prompt);
   * console.log(await prefixes.match(cache, [1, 2, 3, 99])); // { matched: 3, reusable: 3 }
   * ```
   */
  async match(cache: Cache, tokens: Tokens, options?: LookupOptions): Promise<PrefixMatch> {
    return this.#match(this.#request(cache, tokens, options, ['signal']));
  }

  /**
   * Where to `insert` while prefilling the rest of a prompt: ascending positions past the row's
   * length. For full attention that is the prompt's end. Windows and recurrent state can go on only
   * from a checkpoint, so they get one wherever a later prompt is likely to part from this one.
   *
   * @example
   * ```ts
   * using sliding = new KVCache(device, { kvHeads: 2, headDim: 64, window: 4 });
   * console.log(await prefixes.checkpoints(sliding, prompt, { boundaries: [6] })); // [ 6, 9 ]
   * ```
   */
  async checkpoints(cache: Cache, tokens: Tokens, options?: CheckpointOptions): Promise<number[]> {
    const request = this.#request(cache, tokens, options, ['signal', 'boundaries', 'row']);
    const { stack, prompt, given } = request;
    const boundaries = checkShortList(
      'boundaries',
      given.boundaries ?? [],
      MAX_BOUNDARIES,
      (name, at) => check.index(name, at, prompt.passage.end + 1),
    );
    const offset = lengthOf(stack, checkRow(stack, given.row));
    const positions = await this.#checkpoints(request, boundaries);
    return positions.filter((at) => at > offset);
  }

  /** @internal `checkpoints`, for an adapter that has made the look-up already. */
  [CHECKPOINTS](
    cache: Cache,
    tokens: Tokens,
    options: PromptOptions,
    match: PrefixMatch,
  ): Promise<number[]> {
    return this.#checkpoints(this.#request(cache, tokens, options, []), [], match);
  }

  /**
   * Forgets a prompt's state from a position on, in memory and in the store, so that it can be
   * inserted anew. `cache` only gives the geometry. If the store fails, it rejects with `ERR_IO`.
   *
   * @example
   * ```ts
   * await prefixes.insert(cache, prompt);
   * await prefixes.delete(cache, prompt, { from: 4 });
   * console.log((await prefixes.match(cache, prompt)).reusable); // 4
   * ```
   */
  async delete(cache: Cache, tokens: Tokens, options?: DeleteOptions): Promise<void> {
    const { schemes, prompt, given } = this.#request(cache, tokens, options, ['from']);
    const { passage } = prompt;
    const { from: position = 0 } = given;
    const from = passage.outsideMedia(check.index('from', position, passage.end + 1));
    this.#epoch++;
    for (const scheme of schemes) this.#tree.delete(scheme, prompt, from);
    await this.#tier?.delete(schemes, prompt, from);
  }

  /**
   * Empties its memory. The store keeps its entries, and still gets those that wait for it.
   *
   * @example
   * ```ts
   * await prefixes.insert(cache, prompt);
   * prefixes.clear();
   * console.log(prefixes.stats().bytes); // 0
   * ```
   */
  clear(): void {
    assertLive(this);
    this.#epoch++;
    this.#tree.clear();
  }

  /**
   * Running totals, and what it holds now.
   *
   * @example
   * ```ts
   * await prefixes.restore(cache, prompt);
   * console.log(prefixes.stats().misses, prefixes.stats().tokensQueried); // 1 10
   * ```
   */
  stats(): PrefixStats {
    assertLive(this);
    const { bytes, entries, evictions } = this.#tree;
    const stats = { ...this.#totals, bytes, entries, evictions };
    return this.#tier ? { ...stats, store: this.#tier.stats() } : stats;
  }

  /**
   * Resolves when all that has been inserted is in the store, or has been dropped. Await it before
   * the process ends, since `dispose` drops what is not yet written.
   *
   * @example
   * ```ts
   * await prefixes.insert(cache, prompt);
   * await prefixes.flush();
   * ```
   */
  async flush(): Promise<void> {
    assertLive(this);
    if (this.#expected.size > 0) await Promise.all(this.#expected);
    await this.#tier?.flush();
  }

  /** Checks what all calls have in common. `own` names the options of this one. */
  #request(cache: Cache, tokens: unknown, options: unknown, own: readonly Option[]): Request {
    const given = check.options('options', options, ['salt', 'media', ...own]);
    const prompt = checkPrompt(this.namespace, tokens, given);
    const signal = check.signal(given.signal);
    assertLive(this);
    const stack = stackOf(checkCache('cache', cache));
    this[LIFETIME].context.assertSame('cache', stack.context);
    const most = Math.min(Math.max(0, prompt.passage.end - 1), stack.bound);
    const limit = prompt.passage.outsideMedia(most);
    return { stack, schemes: schemesOf(stack), prompt, limit, signal, given };
  }

  async #match({ schemes, prompt, limit, signal }: Request): Promise<PrefixMatch> {
    const found = schemes.map((scheme) => this.#tree.match(scheme, prompt, limit));
    found.push(...((await this.#tier?.match(schemes, prompt, limit, found, signal)) ?? []));
    signal?.throwIfAborted();
    return {
      matched: Math.max(...found.map(({ matched }) => matched)),
      reusable: Math.max(...found.map(({ reusable }) => reusable)),
    };
  }

  async #checkpoints(
    request: Request,
    boundaries: readonly number[],
    match?: PrefixMatch,
  ): Promise<number[]> {
    const { schemes, prompt, limit } = request;
    const { passage } = prompt;
    const [scheme] = schemes.filter(({ reach }) => reach >= passage.end);
    if (!scheme.needsCheckpoints) return [passage.end];

    const { matched, reusable } = match ?? (await this.#match(request));
    const fitting = scheme.longestWithin(this.maxBytes, limit);
    const last = this.#tier ? limit : fitting;
    const wanted = [matched, ...boundaries, fitting, last].map((at) =>
      passage.outsideMedia(Math.min(at, last)),
    );
    return [...new Set(wanted)].filter((at) => at > reusable).sort((a, b) => a - b);
  }

  /** Gives the tree, and `tier`, a row's first `length` tokens, in the first scheme that can have them. */
  #keep({ stack, schemes, prompt }: Request, row: number, length: number, tier?: StoreTier): void {
    const scheme = length > 0 && schemes.find((one) => one.canCapture(stack, row, length));
    if (!scheme) return;
    const end = tier ? length : this.#tree.roomFor(scheme, prompt, length);
    if (end === 0) return;
    const chain = this.#tree.chainOf(scheme, prompt, end);
    try {
      chain.capture(stack, row, end);
      this.#tree.insert(chain);
      tier?.save(chain);
    } finally {
      chain.release();
    }
  }

  #chainsOf({ schemes, prompt, limit }: Request): Chain[] {
    return schemes.map((scheme) => this.#tree.chainOf(scheme, prompt, limit));
  }

  /** Restores the longest of what the tree has now and what a load has read. It ends the load. */
  #restoreNow(request: Request, load?: Load): number {
    const chains = this.#chainsOf(request);
    load?.chains.forEach((loaded, i) => chains[i].absorb(loaded, request.limit));
    load?.release();
    const chain = longestOf(chains);
    const { reusable, scheme } = chain;
    for (const other of chains) if (other !== chain) other.release();
    try {
      this.#tree.insert(chain);
      chain.restoreTo(request.stack);
    } finally {
      chain.release();
    }
    if (request.schemes.find(({ reach }) => reach >= reusable) !== scheme) {
      this.#migrate(request, reusable);
    }
    return reusable;
  }

  /** Version 1 of the store kept every window as a checkpoint. In ranges it serves shorter prompts too. */
  #migrate(request: Request, length: number): void {
    try {
      this.#keep(request, 0, length);
    } catch (error) {
      if (!hasCode(error, 'ERR_OUT_OF_MEMORY')) throw error;
    }
  }
}

type Option = keyof (CheckpointOptions & DeleteOptions & InsertOptions);

interface Request {
  stack: Stack;
  schemes: readonly Scheme[];
  prompt: Prompt;
  /** The most tokens that may be reused. */
  limit: number;
  signal: AbortSignal | undefined;
  given: Partial<Record<Option, unknown>>;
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

function checkRow(stack: Stack, row: unknown): number {
  if (row !== undefined) return check.index('row', row, stack.laggard.rows.length);
  assertSingleRow(stack, '1 (give row, or use extractRow)');
  return 0;
}

function lengthOf({ laggard }: Stack, row: number): number {
  return laggard.rows.at(row)?.length ?? 0;
}

/** The state of a span depends on all its tokens, and only a medium makes a prompt match them all. */
function beforeSpans({ layers }: Stack, row: number, passage: Passage, length: number): number {
  for (const { rows } of layers) {
    for (let span = rows.at(row)?.lastSpan; span; span = span.earlier) {
      if (!passage.hasMediumOver(span)) length = Math.min(length, span.start);
    }
  }
  return length;
}

function assertRestorable(stack: Stack): void {
  assertSingleRow(stack, '1 (use extractRow and mergeRows)');
  stack.assertCan('restore a prefix');
}

function assertSingleRow({ layers }: Stack, what: string): void {
  const batch = layers.find(({ rows }) => rows.length > 1);
  if (batch) throw expected('the rows of cache', what, batch.rows.length);
}
