// A client of the `redis` package, seen as shards that are each up or down. A client that is not a
// cluster has one shard.

import { untilAborted } from '../../util/abort';
import { MetalKVError } from '../../util/errors';
import { ContainedStall } from './prefix-store';

interface Commands {
  get(name: string): Promise<Buffer | null>;
  pSetEx(name: string, milliseconds: number, value: Buffer): Promise<unknown>;
  exists(name: string): Promise<number>;
  pExpire(name: string, milliseconds: number): Promise<unknown>;
  unlink(name: string): Promise<unknown>;
  eval(script: string, input: { keys: string[]; arguments: (string | Buffer)[] }): Promise<unknown>;
}

/** The name of the key that decides its shard, and how to send it. */
export type Command<Reply = unknown> = [name: string, send: (redis: Commands) => Promise<Reply>];

interface ClusterNode {
  readonly address: string;
  readonly client?: { readonly isReady: boolean };
  /** Present while a first connection is being made. */
  readonly connectPromise?: unknown;
}

interface Client {
  readonly isReady?: boolean;
  /** Of a cluster. There are replicas only if it reads from them. */
  readonly slots?: readonly ({ master: ClusterNode; replicas?: ClusterNode[] } | undefined)[];
  /** The `keyPrefix` option of version 6. */
  readonly _keyPrefix?: string | Buffer;
  withCommandOptions(options: never): unknown;
}

/** The protocol's code for a string of bytes, which the client would otherwise decode as UTF-8. */
const BLOB_STRING = '$'.charCodeAt(0);
const OPTIONS = { typeMapping: { [BLOB_STRING]: Buffer } };
/** With one shard of two down, one key in 65,536 has none of these on the other. */
const SUFFIXES = Array.from({ length: 16 }, (_, i) => (i === 0 ? '' : `~${i}`));
/** A shard that has left a command unanswered is tried again after this long. */
const STALL_MS = 30_000;

export class Shards {
  /** The shards that have not answered in time, and until when they count as down. */
  private readonly stalled = new Map<string, number>();

  constructor(private readonly client: Client) {}

  /** A name as the server sees it. */
  onServer(name: string): Buffer {
    return Buffer.concat([Buffer.from(this.client._keyPrefix ?? ''), Buffer.from(name)]);
  }

  /** Tells the shards apart. */
  shardOf(name: string): string {
    return this.nodesOf(name)[0]?.address ?? '';
  }

  /** Every name under which an entry may lie. A suffix takes it to another slot of a cluster. */
  namesFor(name: string): string[] {
    return this.client.slots ? SUFFIXES.map((suffix) => name + suffix) : [name];
  }

  /**
   * The first of those names whose shard is up. A prompt's entries are spread over all shards and
   * each needs the ones before it, so without this, one dead shard would cut every prompt short.
   */
  usableName(name: string): string {
    if (this.isUp(name)) return name;
    return this.namesFor(name).find((other) => this.isUp(other)) ?? name;
  }

  /**
   * Sends commands together, and gives their replies. One whose shard is down fails at once, where
   * the client would queue it. The shards that have not answered when `timeout` is aborted count as
   * down until they do.
   */
  async send<Reply>(commands: readonly Command<Reply>[], timeout?: AbortSignal): Promise<Reply[]> {
    const redis = this.client.withCommandOptions(OPTIONS as never) as Commands;
    // A sentinel of version 5 ignores the options of a view, and takes them from this property.
    Object.defineProperty(redis, 'commandOptions', { value: OPTIONS, configurable: true });
    const unanswered = new Map<Promise<Reply>, string>();
    const replies = commands.map(async ([name, send]) => {
      if (!this.isUp(name)) throw this.downError(name);
      const reply = send(redis);
      unanswered.set(reply, name);
      return reply.finally(() => unanswered.delete(reply));
    });
    try {
      return await untilAborted(Promise.all(replies), timeout);
    } catch (error) {
      if (!timeout?.aborted) throw error;
      for (const [reply, name] of unanswered) this.setAside(this.shardOf(name), reply);
      throw new ContainedStall('ERR_IO', 'Redis did not answer in time');
    }
  }

  private setAside(shard: string, lateReply: Promise<unknown>): void {
    this.stalled.set(shard, performance.now() + STALL_MS);
    const takeBack = (): boolean => this.stalled.delete(shard);
    lateReply.then(takeBack, takeBack);
  }

  private isUp(name: string): boolean {
    const stalledUntil = this.stalled.get(this.shardOf(name)) ?? 0;
    return performance.now() >= stalledUntil && this.isConnected(name);
  }

  private isConnected(name: string): boolean {
    const isReady = ({ client, connectPromise }: ClusterNode): boolean =>
      connectPromise !== undefined || client?.isReady !== false;
    return this.client.isReady !== false && this.nodesOf(name).every(isReady);
  }

  private downError(name: string): MetalKVError {
    const shard = this.shardOf(name);
    const state = this.isConnected(name) ? 'has stopped answering' : 'is not connected';
    return new MetalKVError('ERR_IO', `Redis${shard && ` at ${shard}`} ${state}`);
  }

  /** The master first. None, unless the client is a cluster. */
  private nodesOf(name: string): ClusterNode[] {
    const shard = this.client.slots?.[slotOf(this.onServer(name))];
    return shard ? [shard.master, ...(shard.replicas ?? [])] : [];
  }
}

/** As Redis Cluster defines it: CRC-16/XMODEM of the key, or of its `{tag}`, modulo 16,384. */
export function slotOf(key: Buffer): number {
  const open = key.indexOf('{');
  const close = open < 0 ? -1 : key.indexOf('}', open);
  let crc = 0;
  for (const byte of close > open + 1 ? key.subarray(open + 1, close) : key) {
    let mixed = ((crc >> 8) ^ byte) & 0xff;
    mixed ^= mixed >> 4;
    crc = (crc << 8) ^ (mixed << 12) ^ (mixed << 5) ^ mixed;
  }
  return crc & 0x3fff;
}
