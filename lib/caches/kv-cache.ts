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
  /** `[batch, width, kvHeads, headDim]`, in the default layout. */
  keys: Tensor;
  /** `[batch, width, kvHeads, valueDim]`, in the default layout. */
  values: Tensor;
}

/** One token for `KVCache.store`. */
export interface StoreTokenOptions {
  /** Holds the token's keys, all heads one after another. */
  key: Tensor;
  /** Where they begin in `key`, in bytes. Default 0. */
  keyOffset?: number | undefined;
  /** Holds the token's values. It may be the same tensor. */
  value: Tensor;
  /** Where they begin in `value`, in bytes. Default 0. */
  valueOffset?: number | undefined;
  /** A position that the row holds, to overwrite it, or the row's length, to add a token. */
  position: number;
  /** The row to write to. Default 0. */
  row?: number | undefined;
}

/** Where a token lies in device memory. It is valid until the cache next changes. */
export interface TokenLocation {
  /** The buffer that holds it. */
  buffer: DeviceBuffer;
  /** Where its keys begin in the buffer, in bytes. */
  keyOffset: number;
  /** Where its values begin in the buffer, in bytes. */
  valueOffset: number;
}

/** A run of tokens that lie one after another in a buffer. The offsets are those of the first. */
export interface PageTableEntry extends TokenLocation {
  /** The position of the first token. */
  position: number;
  /** The number of tokens. */
  count: number;
}

/**
 * The keys and values of one attention layer. A query sees all earlier tokens, or with `window` the
 * latest ones and the sinks, or with `chunkSize` those of its own chunk.
 *
 * @example
 * ```ts
 * using layer = new KVCache(device, { kvHeads: 2, headDim: 64, dtype: 'q8', window: 512 });
 * layer.append(keys, values);
 * using out = layer.attend(queries);
 * console.log(layer.valueDtype, layer.window, out.shape); // q8 512 [ 1, 1, 8, 64 ]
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

  /**
   * A new cache takes no memory until `initialize` or the first append. Each option reads back as a
   * property.
   */
  constructor(device: Device, options: KVCacheOptions) {
    contextOf(device);
    super(device, describeKV(options));
  }

  /** Always `'kv'`. */
  get kind(): 'kv' {
    return 'kv';
  }

  /**
   * How many positions the latest token sees: all of them, or its sinks and window, or those of its
   * chunk.
   *
   * @example
   * ```ts
   * using layer = new KVCache(device, { kvHeads: 2, headDim: 64, window: 8, sinks: 2 });
   * layer.append(ones(1, 50, 2, 64), ones(1, 50, 2, 64));
   * console.log(layer.offset, layer.effectiveLength); // 50 10
   * ```
   */
  get effectiveLength(): number {
    return countPositions(layerOf(this).spec.retention.neededAt(this.offset));
  }

  /**
   * Adds tokens to every row, converted or quantized to the cache's types. Keys are
   * `[batch, tokens, kvHeads, headDim]`, with RoPE already applied, and values
   * `[batch, tokens, kvHeads, valueDim]`. In a step they are `[1, step.tokens, …]`, and each row
   * gets its own.
   *
   * @example
   * ```ts
   * cache.append(ones(1, 5, 2, 64), ones(1, 5, 2, 64));
   * cache.append(new Float32Array(2 * 64), new Float32Array(2 * 64));
   * console.log(cache.offset); // 16
   * ```
   */
  append(keys: AppendInput, values: AppendInput): void;
  append(keys: AppendInput, values: AppendInput, stray?: unknown): void {
    append(this, [keys, values], stray);
  }

  /**
   * `append`, then a `fetch` of all that the new tokens see. If either fails, neither happens.
   *
   * @example
   * ```ts
   * using all = cache.appendAndFetch(keys, values);
   * console.log(all.keys.shape); // [ 1, 11, 2, 64 ]
   * ```
   */
  appendAndFetch(
    keys: AppendInput,
    values: AppendInput,
    options?: FetchOptions<KVTensors>,
  ): Fetched<KVTensors> {
    return appendAndFetch(this, [keys, values], options);
  }

  /**
   * Causal attention over the cache, read in place. Append first, and then pass the queries of the
   * last `n` tokens, as `[batch, n, queryHeads, headDim]`. `queryHeads` is a multiple of `kvHeads`.
   * The result is `[batch, n, queryHeads, valueDim]`, with zeros for padding, and is the caller's
   * to dispose. In a step the queries are `[1, step.tokens, …]`, and may be a bare `Float32Array`.
   *
   * Sums are taken in f32, in an order that depends on the threads and on the rest of the batch, so
   * the last bits of a result do too.
   *
   * @example
   * ```ts
   * cache.append(keys, values);
   * using out = cache.attend(queries, { softcap: 50 });
   * console.log(out.shape); // [ 1, 1, 8, 64 ]
   * ```
   */
  attend(queries: Input | Float32Array, options?: AttendOptions): Tensor {
    return attend(this, queries, options);
  }

  /**
   * Writes one token of one row from tensors on the device, converting it if the types differ. It
   * overwrites a position that the row holds, or adds one at the row's end.
   *
   * @example
   * ```ts
   * using token = device.tensor(new Float32Array(256), [256], 'f16');
   * cache.store({ key: token, value: token, valueOffset: 256, position: 10 });
   * console.log(cache.offset); // 11
   * ```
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

  /**
   * Where a token lies, for an engine's own kernels to read. Only the positions of a `beginWrite`
   * or of an open step may be written, since others may be shared. The page stays where it is until
   * the cache next changes.
   *
   * @example
   * ```ts
   * const { buffer, valueOffset } = cache.locate(3);
   * console.log(buffer.readInto(new Uint16Array(1), valueOffset)[0].toString(16)); // 3c00
   * ```
   */
  locate(position: number, row = 0): TokenLocation {
    const [held, { start, end }] = this.#locatable(row);
    const at = this.#heldPosition(position, start, end);
    return this.#locationOf(held.extentsIn(at, at + 1)[0]);
  }

  /**
   * Where all the tokens lie that a row can attend to, as runs in the order of their positions. It
   * includes the positions of a `beginWrite` or of an open step. For a window it may also list
   * older positions that are kept for rewinding, so mask by `position`.
   *
   * @example
   * ```ts
   * for (const run of cache.pageTable(0)) console.log(run.position, run.count); // 0 10
   * ```
   */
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

  /**
   * Gives every row room for `tokens` more positions, in pages that it shares with nobody, for an
   * engine's own kernels to write. `locate` and `pageTable` then find them.
   *
   * @example
   * ```ts
   * cache.beginWrite(4);
   * console.log(cache.offset, cache.pageTable()[0].count); // 10 14
   * ```
   */
  beginWrite(tokens: number): void {
    check.integer('tokens', tokens, 1);
    const layer = this.#forEngine();
    layer.assertCan('begin a write', ['round']);
    beginWrite(layer, tokens);
  }

  /**
   * Makes the positions of `beginWrite` part of their rows. The engine must have written all of
   * them. A step needs no `beginWrite`: write its positions, and call this in place of `append`.
   *
   * @example
   * ```ts
   * cache.beginWrite(4);
   * // The engine's kernels write to cache.locate(10) and on.
   * cache.commitWrite();
   * console.log(cache.offset); // 14
   * ```
   */
  commitWrite(): void {
    commitWrite(this.#forEngine());
  }

  /** Its layer. Throws if tokens are stored in a way that an engine's kernels would not expect. */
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

  /** Checks a position: it is before `end`, and is a sink or no older than `oldest`. */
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
