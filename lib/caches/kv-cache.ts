import { DeviceBuffer } from '../device/buffer';
import { contextOf, type Device } from '../device/device';
import { bytesOf, type FloatType, type Plane, type StorageType } from '../device/dtype';
import { checkTensor, type Input } from '../device/input';
import type { Dense } from '../device/packet';
import { BLOCK, type Tensor } from '../device/tensor';
import { countPositions, type Extent, type Range } from '../memory/page';
import type { Block } from '../memory/slab';
import { describeKV, type KVCacheOptions } from '../models/kv';
import { FORWARD } from '../sequence/activity';
import { beginWrite, commitWrite, locatable, planStore } from '../sequence/engine';
import type { Layer } from '../sequence/layer';
import type { Row } from '../sequence/row';
import * as check from '../util/check';
import { expected, MetalKVError } from '../util/errors';
import { append, appendAndFetch, type AppendInput } from './append';
import { attend, type AttendOptions } from './attend';
import { stackOf } from './cache';
import type { Fetched, FetchOptions } from './fetch';
import { layerOf } from './layer-cache';
import { TokenCache } from './token-cache';

/** What a `KVCache` fetches. */
export interface KVTensors {
  /** `[batch, width, kvHeads, headDim]` */
  keys: Tensor;
  /** `[batch, width, kvHeads, valueDim]` */
  values: Tensor;
}

/** One token for `KVCache.store`. */
export interface StoreTokenOptions {
  /** Holds the token's keys, all heads one after another. */
  key: Tensor;
  /** Where they begin in `key`, in bytes. Default 0. */
  keyOffset?: number;
  /** Holds the token's values. It may be the same tensor. */
  value: Tensor;
  /** Where they begin in `value`, in bytes. Default 0. */
  valueOffset?: number;
  /** A position that the row holds, or its fill. */
  position: number;
  /** Default 0. */
  row?: number;
}

/** Where a token lies. It is valid until the cache next changes. */
export interface TokenLocation {
  /** The buffer that holds it. */
  buffer: DeviceBuffer;
  /** Of its keys, in bytes. */
  keyOffset: number;
  /** Of its values, in bytes. */
  valueOffset: number;
}

/** Tokens that lie one after another, from a location. */
export interface PageTableEntry extends TokenLocation {
  /** Of the first token. */
  position: number;
  /** How many there are. */
  count: number;
}

/**
 * The keys and values of one attention layer: full, a sliding window with sinks, or chunks.
 *
 * @example
 * ```ts
 * using cache = new KVCache(device, { kvHeads: 8, headDim: 128 });
 * cache.append(keys, values); // [batch, tokens, kvHeads, headDim]
 * using out = cache.attend(queries); // [batch, tokens, queryHeads, headDim]
 * ```
 */
export class KVCache extends TokenCache<KVTensors> {
  /** Heads of keys and of values. */
  declare readonly kvHeads: number;
  /** Values in one head's key. */
  declare readonly headDim: number;
  /** Values in one head's value. */
  declare readonly valueDim: number;
  /** How keys are stored. */
  declare readonly dtype: StorageType;
  /** How values are stored. */
  declare readonly valueDtype: StorageType;
  /** Values that share a scale and a bias in q8 and q4. */
  declare readonly groupSize: number;
  /** How those scales and biases are stored. */
  declare readonly scaleDtype: FloatType;
  /** Whether heads are multiplied by a Hadamard matrix before they are quantized. */
  declare readonly rotate: boolean;
  /** How many of its last positions a query sees unquantized. */
  declare readonly exactTokens: number;
  /** How many positions a query sees, if not all. */
  declare readonly window: number | undefined;
  /** The first positions, which every query sees. */
  declare readonly sinks: number;
  /** The size of the chunk that a query sees, if attention is chunked. */
  declare readonly chunkSize: number | undefined;
  /** How far a window can always rewind after a write. */
  declare readonly rewindSlack: number;
  /** The most tokens that a row may have, if the constructor set that. */
  declare readonly maxTokens: number | undefined;
  /** Whether each row has one buffer that never moves. */
  declare readonly contiguous: boolean;

  /** Takes no memory until `initialize` or the first append. Each option reads back as a property. */
  constructor(device: Device, options: KVCacheOptions) {
    contextOf(device);
    super(device, describeKV(options));
  }

  /** Always `'kv'`. */
  get kind(): 'kv' {
    return 'kv';
  }

  /** How many positions the latest token sees: all, its sinks and window, or those of its chunk. */
  get effectiveLength(): number {
    return countPositions(layerOf(this).spec.retention.neededAt(this.offset));
  }

  /**
   * Adds `[batch, tokens, kvHeads, dim]` to every row, converted to the cache's types. In a step it
   * takes `[1, step.tokens, kvHeads, dim]`, and gives each row its own.
   */
  append(keys: AppendInput, values: AppendInput): void;
  append(keys: AppendInput, values: AppendInput, stray?: unknown): void {
    append(this, [keys, values], stray);
  }

  /** `append`, then a `fetch` of all that the new tokens see. If either fails, neither happens. */
  appendAndFetch(
    keys: AppendInput,
    values: AppendInput,
    options?: FetchOptions<KVTensors>,
  ): Fetched<KVTensors> {
    return appendAndFetch(this, [keys, values], options);
  }

  /**
   * Causal attention of `[batch, n, queryHeads, headDim]`, the queries of the last `n` columns, over
   * the cache in place. Gives `[batch, n, queryHeads, valueDim]`, with zeros for padding. In a step
   * the queries are `[1, step.tokens, queryHeads, headDim]`, and may be a bare `Float32Array`.
   */
  attend(queries: Input | Float32Array, options?: AttendOptions): Tensor {
    return attend(this, queries, options);
  }

  /**
   * Writes one token of one row from device tensors: with a blit, or with a kernel if the types
   * differ. The fill becomes `max(fill, position + 1)`.
   */
  store(options: StoreTokenOptions): void {
    const keys = ['key', 'keyOffset', 'value', 'valueOffset', 'position', 'row'] as const;
    const given = { ...check.options('options', options, keys) };
    const layer = layerOf(this);
    layer.assertCan('store', ['round']);
    const [keyPlane, valuePlane] = layer.spec.planes;
    const tensors = [
      this.#tokenIn('key', given.key, given.keyOffset ?? 0, keyPlane),
      this.#tokenIn('value', given.value, given.valueOffset ?? 0, valuePlane),
    ];
    const index = check.index('row', given.row ?? 0, layer.rows.length || 1);
    const { oldest = 0, length = 0 } = layer.rows.at(index) ?? {};
    const position = this.#heldPosition(given.position, oldest, length + 1);
    stackOf(this).change((each, tx) => planStore(each, index, position, tensors, tx));
  }

  /** Where a token lies, for an engine's own kernels. To write there, call `beginWrite` first. */
  locate(position: number, row = 0): TokenLocation {
    const [held, { start, end }] = this.#locatable(row);
    const at = this.#heldPosition(position, start, end);
    return this.#locationOf(held.extentsIn(at, at + 1)[0]);
  }

  /** Where all that a row can attend lies, in position order, a begun write or step included. */
  pageTable(row = 0): PageTableEntry[] {
    const [held, { start, end }] = this.#locatable(row);
    return layerOf(this)
      .spec.retention.sinksAnd(start, end)
      .flatMap((range) => held.extentsIn(range.start, range.end))
      .map((extent) => ({
        ...this.#locationOf(extent),
        position: extent.start,
        count: extent.end - extent.start,
      }));
  }

  /** Makes the next `tokens` positions of every row private and locatable, for an engine to write. */
  beginWrite(tokens: number): void {
    check.integer('tokens', tokens, 1);
    const layer = this.#forEngine();
    layer.assertCan('begin a write', ['round']);
    beginWrite(layer, tokens);
  }

  /**
   * Advances the fill over the positions of `beginWrite`, all of which must have been written. In a
   * step, whose positions are locatable from its start, it takes the place of `append`.
   */
  commitWrite(): void {
    commitWrite(this.#forEngine());
  }

  /** Its layer, if that holds tokens as an engine's own kernels would read and write them. */
  #forEngine(): Layer {
    const [layer, exact] = stackOf(this).layers;
    if (!exact && !layer.spec.planes.some(({ rotated }) => rotated)) return layer;
    const message = "An engine's own kernels cannot use a cache with rotate or exactTokens";
    throw new MetalKVError('ERR_UNSUPPORTED', `${message}; use append(), store() and attend()`);
  }

  #tokenIn(name: string, value: unknown, byteOffset: unknown, { heads, dim }: Plane): Dense {
    const tensor = checkTensor(layerOf(this).context, name, value);
    const { byteLength, dtype } = tensor;
    if (dtype === 'i32') throw expected(`the dtype of ${name}`, 'a float type', dtype);
    const bytes = heads * dim * bytesOf(dtype);
    const offset = check.signedInteger(`${name}Offset`, byteOffset);
    if (offset < 0 || offset + bytes > byteLength) {
      const what = `room for a token of ${bytes} bytes in a tensor of ${byteLength}`;
      throw expected(`${name}Offset`, what, offset, 'ERR_OUT_OF_RANGE');
    }
    if (offset % bytesOf(dtype) !== 0) {
      throw expected(`${name}Offset`, `a multiple of ${bytesOf(dtype)} bytes`, offset);
    }
    return {
      source: tensor[BLOCK] as Block,
      offset,
      dtype,
      layout: 'BTHD',
      rows: 1,
      columns: 1,
      heads,
      dim,
    };
  }

  /** A position before `end` that is a sink or no older than `oldest`. */
  #heldPosition(value: unknown, oldest: number, end: number): number {
    const position = check.index('position', value, end);
    if (position < this.sinks || position >= oldest) return position;
    const what = `a sink or a position from ${oldest} on, which the window still holds,`;
    throw expected('position', what, position, 'ERR_OUT_OF_RANGE');
  }

  /** A row, and the positions past its sinks that can be located. */
  #locatable(row: number): [Row, Range] {
    const layer = this.#forEngine();
    layer.assertCan('locate', [...FORWARD, 'write']);
    const index = check.index('row', row, layer.rows.length);
    return [layer.rows[index], locatable(layer, index)];
  }

  #locationOf({ page: { block, shape }, slot }: Extent): TokenLocation {
    layerOf(this).pin(block);
    return {
      buffer: DeviceBuffer.of(layerOf(this).context, block.slab),
      keyOffset: block.offset + shape.offsetOf(0, slot),
      valueOffset: block.offset + shape.offsetOf(1, slot),
    };
  }
}
