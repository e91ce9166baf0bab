import * as check from '../../util/check';
import { expected } from '../../util/errors';
import { checkKey, checkTimeout, type PrefixStore } from './prefix-store';
import { markUsed } from './redis-eviction';
import { type Command, Shards } from './redis-shards';

/** What a `RedisStore` needs of a client, cluster, sentinel or pool of the `redis` package, 5 or later. */
export interface RedisClient {
  /** False while it is not connected. */
  readonly isReady?: boolean;
  /** Gives a view of the client on which commands have those options. */
  withCommandOptions(options: never): unknown;
}

/** The options of a `RedisStore`. */
export interface RedisStoreOptions {
  /** Goes before every key. Default `'metal-kv:'`. */
  keyPrefix?: string | undefined;
  /** The milliseconds after its last use at which an entry expires. Default: a day. */
  ttl?: number | undefined;
  /** The milliseconds after which a command counts as failed. Default 1,000. */
  timeout?: number | undefined;
}

const DAY_MS = 24 * 60 * 60 * 1000;
const MAX_TTL_MS = 2 ** 48;

/**
 * Shares the prefixes of a `PrefixCache` between servers through Redis. While Redis is down or
 * slow, look-ups are misses and inserts are dropped. The caller connects and closes the client.
 *
 * @example
 * ```js
 * // Needs Redis
 * import { RedisStore } from 'metal-kv/redis';
 * import { createClient } from 'redis';
 *
 * const client = await createClient({ url: process.env.REDIS_URL }).connect();
 * const store = new RedisStore(client, { ttl: 3_600_000 });
 * console.log(store.keyPrefix, await store.has(['absent'])); // metal-kv: [ false ]
 * await client.close();
 * ```
 */
export class RedisStore implements PrefixStore {
  /** As given to the constructor. */
  readonly keyPrefix: string;
  /** As given to the constructor. */
  readonly ttl: number;
  /** As given to the constructor. */
  readonly timeout: number;
  readonly #shards: Shards;

  /** A client with no listener for `'error'` gets one, or a lost connection would end the process. */
  constructor(client: RedisClient, options?: RedisStoreOptions) {
    if (typeof (client as Partial<RedisClient> | undefined)?.withCommandOptions !== 'function') {
      throw expected('client', "a client of the 'redis' package, version 5 or later,", client);
    }
    const given = check.options('options', options, ['keyPrefix', 'ttl', 'timeout']);
    const { keyPrefix = 'metal-kv:', ttl = DAY_MS, timeout = 1000 } = given;
    this.keyPrefix = check.string('keyPrefix', keyPrefix);
    this.ttl = check.integer('ttl', ttl, 1, MAX_TTL_MS);
    this.timeout = checkTimeout('timeout', timeout);
    this.#shards = new Shards(client);
    const emitter = client as Partial<NodeJS.EventEmitter>;
    if (emitter.listenerCount?.('error') === 0) emitter.on?.('error', () => {});
  }

  /** `GET` */
  async get(key: string, signal?: AbortSignal): Promise<Uint8Array | null> {
    const name = this.#nameOf(key);
    const [value] = await this.#shards.send([[name, (redis) => redis.get(name)]], signal);
    return value;
  }

  /** `PSETEX`, after making room on a server that evicts by LRU. */
  async set(key: string, value: Uint8Array, signal?: AbortSignal): Promise<void> {
    const name = this.#nameOf(key);
    const bytes = Buffer.from(value.buffer, value.byteOffset, value.length);
    const write: Command = [name, (redis) => redis.pSetEx(name, this.ttl, bytes)];
    await this.#shards.send([...markUsed(this.#shards, this, [name], bytes.length), write], signal);
  }

  /** `EXISTS` for each key, in one round trip. */
  async has(keys: readonly string[], signal?: AbortSignal): Promise<boolean[]> {
    const names = keys.map((key) => this.#nameOf(key));
    const commands = names.map((name): Command<number> => [name, (redis) => redis.exists(name)]);
    return (await this.#shards.send(commands, signal)).map((count) => count > 0);
  }

  /** `UNLINK`, in a cluster also of the copies that were written while a shard was down. */
  async delete(key: string, signal?: AbortSignal): Promise<void> {
    const names = this.#shards.namesFor(this.keyPrefix + checkKey(key));
    const commands = names.map((name): Command => [name, (redis) => redis.unlink(name)]);
    await this.#shards.send(commands, signal);
  }

  /** `PEXPIRE` for each key, in one round trip. */
  async touch(keys: readonly string[], signal?: AbortSignal): Promise<void> {
    const names = keys.map((key) => this.#nameOf(key)).reverse();
    const commands = names.map((name): Command => [name, (redis) => redis.pExpire(name, this.ttl)]);
    await this.#shards.send([...commands, ...markUsed(this.#shards, this, names, 0)], signal);
  }

  #nameOf(key: string): string {
    return this.#shards.usableName(this.keyPrefix + checkKey(key));
  }
}
