import * as check from '../../util/check';
import { expected, MetalKVError } from '../../util/errors';
import { checkKey, checkTimeout, type PrefixStore } from './prefix-store';

/** What a `RedisStore` needs of a client or cluster of the `redis` package, 5 or later. */
export interface RedisClient {
  /** False while it is not connected. */
  readonly isReady?: boolean;
  /** Gives a view of the client on which commands have those options. */
  withCommandOptions(options: never): unknown;
}

/** The options of a `RedisStore`. */
export interface RedisStoreOptions {
  /** Goes before every key. Default `'metal-kv:'`. */
  keyPrefix?: string;
  /** The milliseconds after its last use at which an entry expires. Default: a day. */
  ttl?: number;
  /** The milliseconds after which a command counts as failed. Default 1,000. */
  timeout?: number;
}

interface Commands {
  get(key: string): Promise<Buffer | null>;
  pSetEx(key: string, milliseconds: number, value: Buffer): Promise<unknown>;
  exists(key: string): Promise<number>;
  pExpire(key: string, milliseconds: number): Promise<unknown>;
  unlink(key: string): Promise<unknown>;
}

/** The protocol's code for a string of bytes, which the client would otherwise decode as UTF-8. */
const BLOB_STRING = '$'.charCodeAt(0);
const DAY_MS = 24 * 60 * 60 * 1000;
const MAX_TTL_MS = 2 ** 48;

/**
 * Shares the prefixes of a `PrefixCache` between servers through Redis. While Redis is down or
 * slow, look-ups are misses and inserts are dropped. The caller connects and closes the client.
 *
 * @example
 * ```ts
 * const client = await createClient({ url }).on('error', log).connect();
 * const store = new RedisStore(client, { ttl: 3_600_000 });
 * using prefixes = new PrefixCache(device, { maxBytes: 2 ** 30, namespace: 'my-model@1', store });
 * ```
 */
export class RedisStore implements PrefixStore {
  /** As given to the constructor. */
  readonly keyPrefix: string;
  /** As given to the constructor. */
  readonly ttl: number;
  /** As given to the constructor. */
  readonly timeout: number;
  readonly #client: RedisClient;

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
    this.#client = client;
    const emitter = client as Partial<NodeJS.EventEmitter>;
    if (emitter.listenerCount?.('error') === 0) emitter.on?.('error', () => {});
  }

  /** `GET` */
  async get(key: string, signal?: AbortSignal): Promise<Uint8Array | null> {
    return this.#commands(signal).get(this.#nameOf(key));
  }

  /** `PSETEX` */
  async set(key: string, value: Uint8Array, signal?: AbortSignal): Promise<void> {
    const bytes = Buffer.from(value.buffer, value.byteOffset, value.length);
    await this.#commands(signal).pSetEx(this.#nameOf(key), this.ttl, bytes);
  }

  /** `EXISTS` for each key, in one round trip. */
  async has(keys: readonly string[]): Promise<boolean[]> {
    const names = keys.map((key) => this.#nameOf(key));
    const commands = this.#commands();
    const counts = await Promise.all(names.map((name) => commands.exists(name)));
    return counts.map((count) => count > 0);
  }

  /** `UNLINK` */
  async delete(key: string, signal?: AbortSignal): Promise<void> {
    await this.#commands(signal).unlink(this.#nameOf(key));
  }

  /** `PEXPIRE` for each key, in one round trip. */
  async touch(keys: readonly string[]): Promise<void> {
    const names = keys.map((key) => this.#nameOf(key)).reverse();
    const commands = this.#commands();
    await Promise.all(names.map((name) => commands.pExpire(name, this.ttl)));
  }

  #nameOf(key: string): string {
    return this.keyPrefix + checkKey(key);
  }

  #commands(abortSignal?: AbortSignal): Commands {
    // The client would queue the commands until it is back, and each request would time out.
    if (this.#client.isReady === false) throw new MetalKVError('ERR_IO', 'Redis is not connected');
    const options = { typeMapping: { [BLOB_STRING]: Buffer }, abortSignal };
    return this.#client.withCommandOptions(options as never) as Commands;
  }
}
