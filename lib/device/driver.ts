import type { ByteRange, Extent, Range } from '../memory/page';
import type { Backing, BlockCopy } from '../memory/pool';
import { type ErrorCode, messageOf, MetalKVError } from '../util/errors';
import type { Addon, HostArray, NativeHandle } from './addon';
import { type Plane, type TensorType, TYPE_CODES } from './dtype';
import { type Dense, Packet, type Rotary, type RowExtents } from './packet';

/** Tensors that fill a row's planes or are filled from them: one tensor for each plane. */
export interface Move {
  planes: readonly Plane[];
  tensors: readonly Dense[];
  rows: readonly RowExtents[];
}

/** The queries of a sequence: `count` columns from `column`, stored from `position` on. */
export interface QueryRun {
  /** Of the tensors. */
  row: number;
  column: number;
  count: number;
  position: number;
  /** A tree: for each query, the index of an earlier one, or -1. */
  parents?: readonly number[];
  /** Queries whose tokens all see each other, in order. */
  spans?: readonly Range[];
}

/** What queries can see: a run for each sequence, and its extents, whose `row` is the run's index. */
export interface View {
  runs: readonly QueryRun[];
  rows: readonly RowExtents[];
}

export interface Attention {
  /** The first two are read. */
  planes: readonly Plane[];
  /** One tensor, for keys and values; or two, for a latent and its RoPE key. */
  queries: readonly Dense[];
  out: Dense;
  scale: number;
  softcap?: number;
  window?: number;
  sinks?: number;
  /** A window begins at a multiple of this. */
  stride?: number;
  sinkLogits?: Dense;
  alibiSlopes?: Dense;
  /** With it, the sinks are seen as if they stood right before each query's window. */
  sinkRope?: Rotary;
  exact?: ExactView;
  indices?: Dense;
}

/** Unquantized copies, from which each query reads its last `tokens` positions. */
export interface ExactView {
  tokens: number;
  planes: readonly Plane[];
  /** For each run, the first position that has a copy. */
  from: readonly number[];
  rows: readonly RowExtents[];
}

/** A caller's array, and the ranges of device memory that its elements fill in order. */
export interface Transfer {
  ranges: readonly ByteRange[];
  deviceType: TensorType;
  host: HostArray;
  hostType: TensorType;
}

type Direction = 'upload' | 'download';

const OP = { write: 0, fetch: 1, copy: 2, attend: 3, topK: 4, relocate: 5 };
const PLANES_PER_OP = 3;

/** The most frequencies that `relocate` turns by, from src-native/core/ops.h. */
export const MAX_TURNED_PAIRS = 512;

/** One open native device. No other code calls the addon, and its errors end here. */
export class Driver implements Backing {
  private readonly packet = new Packet();
  private failure: MetalKVError | undefined;
  private waiting: { ticket: number; done: Promise<void> } | undefined;
  closed = false;

  constructor(
    private readonly addon: Addon,
    readonly handle: NativeHandle,
  ) {}

  /** Throws if the device is disposed, or if work on it has failed. */
  assertUsable(): void {
    if (this.closed) throw new MetalKVError('ERR_DISPOSED', 'The device is disposed');
    if (this.failure) throw new MetalKVError('ERR_DEVICE', this.failure.message);
  }

  close(): void {
    this.closed = true;
    this.addon.close(this.handle);
  }

  stats(): ReturnType<Addon['stats']> {
    return this.call(() => this.addon.stats(this.handle));
  }

  allocate(bytes: number): number {
    return this.call(() => this.addon.allocate(this.handle, bytes));
  }

  adopt(memory: unknown, bytes: number): number {
    return this.call(() => this.addon.adopt(this.handle, memory, bytes));
  }

  release(buffer: number): void {
    // After a failure nothing says when work has ended, so buffers stay until the device closes.
    if (!this.failure) this.call(() => this.addon.release(this.handle, buffer));
  }

  isBusy(buffer: number): boolean {
    return this.call(() => this.addon.isBusy(this.handle, buffer));
  }

  bufferHandle(buffer: number): NativeHandle {
    return this.call(() => this.addon.bufferHandle(this.handle, buffer));
  }

  /** With a `ring`, each extent has slot 0 and the kernel finds the slot of each position. */
  write(move: Move, ring?: { capacity: number; sinks: number }): void {
    for (let first = 0; first < move.planes.length; first += PLANES_PER_OP) {
      this.packet.add(OP.write);
      if (ring) this.packet.add(ring.capacity).add(ring.sinks);
      else this.packet.add(0);
      this.addMove(move, first);
      this.send(this.addon.run);
    }
  }

  fetch(move: Move, leftPad: readonly number[]): void {
    for (let first = 0; first < move.planes.length; first += PLANES_PER_OP) {
      this.packet.add(OP.fetch);
      this.addMove(move, first).add(leftPad.length);
      for (const pad of leftPad) this.packet.add(pad);
      this.send(this.addon.run);
    }
  }

  copy(copies: readonly BlockCopy[]): void {
    this.packet.add(OP.copy).add(copies.length);
    for (const { source, sourceOffset, target, targetOffset, bytes } of copies) {
      this.packet.add(bytes).address(source, sourceOffset).address(target, targetOffset);
    }
    this.send(this.addon.run);
  }

  /**
   * Copies token i of `from` to token i of `to`, and turns one plane's heads by `by` positions. A
   * target may be the source of the same or an earlier token, but not of a later one.
   */
  relocate(
    planes: readonly Plane[],
    from: readonly Extent[],
    to: readonly Extent[],
    turn?: { plane: number; rope: Rotary; by: number },
  ): void {
    if (from.length === 0 && to.length === 0) return;
    for (let first = 0; first < planes.length; first += PLANES_PER_OP) {
      const some = planes.slice(first, first + PLANES_PER_OP);
      const packet = this.packet.add(OP.relocate).add(some.length);
      for (const plane of some) packet.plane(plane);
      for (const extents of [from, to]) {
        packet.segments([{ row: 0, column: 0, extents }], first, some.length, false);
      }
      if (turn && turn.plane >= first && turn.plane < first + some.length) {
        packet.add(1).add(turn.plane - first);
        packet.rope(turn.rope).add(turn.by);
      } else packet.add(0);
      this.send(this.addon.run);
    }
  }

  attend(attention: Attention, view: View): void {
    const { planes, queries, scale, softcap = 0, window = 0, sinks = 0, exact } = attention;
    const packet = this.packet.add(OP.attend).add(queries.length - 1);
    packet.plane(planes[0]).plane(planes[1]);
    for (const part of queries) packet.dense(part);
    packet.dense(attention.out).add(scale).add(softcap).add(window).add(sinks);
    packet.add(attention.stride ?? 1);
    packet.optionalDense(attention.sinkLogits).optionalDense(attention.alibiSlopes);
    packet.optionalRope(attention.sinkRope).optionalDense(attention.indices);
    this.addView(view, 0, 2);
    packet.add(exact?.tokens ?? 0);
    if (exact) {
      packet.plane(exact.planes[0]).plane(exact.planes[1]);
      for (const position of exact.from) packet.add(position);
      packet.segments(exact.rows, 0, 2, false);
    }
    this.send(this.addon.run);
  }

  /** `tensors` are the queries, their weights, and the output. */
  topK(planes: readonly Plane[], plane: number, tensors: readonly Dense[], view: View): void {
    this.packet.add(OP.topK).plane(planes[plane]);
    for (const tensor of tensors) this.packet.dense(tensor);
    this.addView(view, plane, 1);
    this.send(this.addon.run);
  }

  /** Builds on another thread what attention needs. A third plane holds keys for `topK`. */
  async prepare(planes: readonly Plane[], latent: boolean, queryHeads: number): Promise<void> {
    const indexKeys = planes.at(2);
    const packet = this.packet.add(latent ? 1 : 0);
    packet.plane(planes[0]).plane(planes[1]).add(queryHeads);
    if (indexKeys) packet.add(1).add(TYPE_CODES[indexKeys.dtype]);
    else packet.add(0);
    await this.send(this.addon.prepare).catch((error: unknown) =>
      Promise.reject(this.translate(error)),
    );
    if (!this.closed) this.call(() => this.addon.warn(this.handle));
  }

  /** In order with queued work. It blocks only if that touches the ranges and they are large. */
  upload(transfer: Transfer): void {
    this.transfer('upload', transfer, true);
  }

  /** Blocks until the work that writes the ranges has run. */
  download(transfer: Transfer): void {
    this.transfer('download', transfer, true);
  }

  /** Does nothing, and gives false, if it would have to wait. */
  tryDownload(transfer: Transfer): boolean {
    return this.transfer('download', transfer, false);
  }

  /** Leaves the event loop free. Meanwhile the caller keeps the ranges and the array to itself. */
  uploadAsync(transfer: Transfer): Promise<void> {
    return this.transferAsync('upload', transfer);
  }

  /** Leaves the event loop free. Meanwhile the caller keeps the ranges alive and unchanged. */
  downloadAsync(transfer: Transfer): Promise<void> {
    return this.transferAsync('download', transfer);
  }

  /** Takes the page faults of new memory on another thread. It changes no byte. */
  async prefault(ranges: readonly ByteRange[]): Promise<void> {
    this.packet.ranges(ranges);
    await this.send(this.addon.prefault);
  }

  synchronize(): void {
    this.call(() => this.addon.synchronize(this.handle));
  }

  /** Waits for all that is queued now. Callers share one wait, which takes one libuv thread. */
  async finished(): Promise<void> {
    const ticket = this.call(() => this.addon.flush(this.handle));
    if (ticket === 0) return this.synchronize();
    while (this.waiting && this.waiting.ticket < ticket) await this.waiting.done;
    if (!this.waiting) {
      const done = this.call(() => this.addon.finished(this.handle, ticket))
        .catch((error: unknown) => Promise.reject(this.translate(error)))
        .finally(() => (this.waiting = undefined));
      this.waiting = { ticket, done };
    }
    await this.waiting.done;
  }

  private addMove({ planes, tensors, rows }: Move, first: number): Packet {
    const count = Math.min(PLANES_PER_OP, planes.length - first);
    this.packet.add(count);
    for (let i = first; i < first + count; i++) this.packet.plane(planes[i]).dense(tensors[i]);
    return this.packet.segments(rows, first, count, true);
  }

  private addView({ runs, rows }: View, firstPlane: number, planeCount: number): void {
    const packet = this.packet.add(runs.length);
    for (const { row, column, count, position, parents, spans } of runs) {
      packet.add(row).add(column).add(count).add(position);
      packet.add(parents?.length ?? 0);
      if (parents) for (const parent of parents) packet.add(parent);
      packet.add(spans?.length ?? 0);
      if (spans) for (const { start, end } of spans) packet.add(start).add(end);
    }
    this.packet.segments(rows, firstPlane, planeCount, false);
  }

  private transfer(direction: Direction, transfer: Transfer, wait: boolean): boolean {
    const { ranges, deviceType, host, hostType } = transfer;
    this.packet
      .add(wait ? 1 : 0)
      .add(TYPE_CODES[deviceType])
      .add(TYPE_CODES[hostType]);
    this.packet.ranges(ranges).arrays.push(host);
    return this.send(this.addon[direction]);
  }

  private async transferAsync(direction: Direction, transfer: Transfer): Promise<void> {
    // Newer work beside the ranges can keep them looking busy, so the last try blocks.
    for (let tries = 1; !this.transfer(direction, transfer, tries > 3); tries++) {
      await this.finished();
    }
  }

  private send<Result>(entry: (...args: Parameters<Addon['run']>) => Result): Result {
    const { fields, length, arrays } = this.packet;
    this.packet.clear();
    try {
      // Node-API allocates for more than six arguments, and is slow to find that one is undefined.
      return entry(this.handle, fields, length, ...arrays);
    } catch (error) {
      throw this.translate(error);
    }
  }

  private call<Result>(native: () => Result): Result {
    try {
      return native();
    } catch (error) {
      throw this.translate(error);
    }
  }

  private translate(native: unknown): MetalKVError {
    const error = fromAddon(native);
    if (error.code === 'ERR_DEVICE') this.failure ??= error;
    return error;
  }
}

/** The addon throws plain errors with the contract's codes. */
export function fromAddon(error: unknown): MetalKVError {
  const { code = 'ERR_DEVICE' } = error as { code?: ErrorCode };
  return new MetalKVError(code, messageOf(error));
}

/** A transfer that converts nothing. Offsets and sizes have to be even, as those of tokens are. */
export function rawBytes(ranges: readonly ByteRange[], host: Uint8Array): Transfer {
  return { ranges, deviceType: 'f16', host, hostType: 'f16' };
}
