import { Image, type LayerImage } from '../../sequence/image';
import type { Stack } from '../../sequence/stack';
import { releaseAll, upload } from '../../sequence/transfer';
import { pacer, rotatingBuffers } from '../../util/io/pacing';
import { type Addresses, CHUNK_TOKENS, keysOf, lastChunkOf, type Part } from './address';
import type { Connection } from './connection';
import { HEADER_BYTES } from './entry';
import { findResumePoint, findRoute, type Route } from './lookup';

/** One restore's reading of a store. Whatever goes wrong, it keeps the tokens read before that. */
export class Reader {
  private readonly layers: LayerImage[];
  private readonly firstChunk: number;
  private route: Route = { matched: 0, lostChunk: false };
  /** The full-attention layers have all positions from the first chunk up to here. */
  private loaded: number;

  constructor(
    private readonly connection: Connection,
    private readonly addresses: Addresses,
    private readonly stack: Stack,
    private readonly have: number,
  ) {
    this.layers = stack.layers.map((layer) => layer.bareImage());
    this.firstChunk = Math.floor(have / CHUNK_TOKENS);
    this.loaded = this.firstChunk * CHUNK_TOKENS;
    this.beginRows(false);
  }

  /** The longest usable prefix of at most `limit` tokens, unless that adds nothing. */
  async read(limit: number): Promise<Image | undefined> {
    const { context, geometry } = this.stack;
    let end: number;
    try {
      end = await this.readLongest(limit);
    } catch (error) {
      this.connection.report(error);
      end = this.addresses.needsCheckpoints ? 0 : Math.min(this.loaded, limit);
    }
    if (end <= this.have || context.driver.closed) {
      releaseAll(context, this.layers);
      return undefined;
    }
    for (const layer of this.layers) layer.endUpload(end);
    return new Image(context, geometry, this.firstChunk * CHUNK_TOKENS, end, this.layers);
  }

  /** Marks what was read as used, from position 0: the next process needs that too. */
  async touch(end: number): Promise<void> {
    const { connection, addresses } = this;
    const pause = pacer();
    const last = lastChunkOf(end);
    const keys: string[] = [];
    for (let chunk = 0; chunk <= last; chunk++) {
      await pause();
      keys.push(addresses.branchesKey(chunk), ...keysOf(this.partsOf(chunk)));
    }
    if (addresses.needsCheckpoints) {
      keys.push(addresses.markKey(last), ...keysOf(addresses.checkpointParts(end)));
    }
    await connection.touch(keys);
  }

  private async readLongest(limit: number): Promise<number> {
    const { connection, addresses, have } = this;
    this.route = await findRoute(connection, addresses, have);
    const { matched, lostChunk } = this.route;
    if (lostChunk) connection.totals.missing++;
    let target = await findResumePoint(connection, addresses, have, Math.min(matched, limit));
    if (target <= have) return have;

    await this.readChunks(target);
    if (this.loaded < target) {
      target = await findResumePoint(connection, addresses, have, this.loaded);
    }
    while (target > have && addresses.needsCheckpoints && !(await this.readCheckpoint(target))) {
      target = await findResumePoint(connection, addresses, have, target - 1);
    }
    return target;
  }

  private partsOf(chunk: number): Part[] {
    const { matched, tail } = this.route;
    return this.addresses.chunkParts(chunk, chunk === lastChunkOf(matched) ? tail : undefined);
  }

  private *partsUpTo(target: number): Generator<Part & { completes?: number }> {
    for (let chunk = this.firstChunk; chunk <= lastChunkOf(target); chunk++) {
      const parts = this.partsOf(chunk);
      yield* parts.slice(0, -1);
      yield { ...parts[parts.length - 1], completes: Math.min(target, (chunk + 1) * CHUNK_TOKENS) };
    }
  }

  private async readChunks(target: number): Promise<void> {
    await this.readParts(this.partsUpTo(target), ({ completes }) => {
      this.loaded = completes ?? this.loaded;
    });
  }

  private readCheckpoint(position: number): Promise<boolean> {
    this.stack.context.driver.assertUsable();
    this.beginRows(true);
    return this.readParts(this.addresses.checkpointParts(position));
  }

  /** Stops, and gives false, at the first part that is damaged or gone. */
  private async readParts<P extends Part>(
    parts: Iterable<P>,
    onLoaded: (part: P) => void = () => {},
  ): Promise<boolean> {
    const { connection, stack, layers } = this;
    // Not kept for the next call: a store that has timed out may still write to them.
    const allocate = rotatingBuffers();
    const read = ({ key, bytes }: P): ReturnType<Connection['read']> =>
      connection.read(key, allocate(HEADER_BYTES + bytes));
    const trouble = await upload(stack.context, layers, parts, read, onLoaded);
    if (trouble === 'absent') connection.totals.missing++;
    return trouble === undefined;
  }

  /** Gives the windowed layers, or the others, a new row to fill. */
  private beginRows(windowed: boolean): void {
    for (const layer of this.layers) if (layer.isCheckpoint === windowed) layer.beginUpload();
  }
}
