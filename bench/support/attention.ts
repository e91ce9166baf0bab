// Attention problems, and our side of them.

import {
  type Device,
  KVCache,
  type KVCacheOptions,
  MLACache,
  type StorageType,
  type Tensor,
} from 'metal-kv';

import { type Contender, type Row, speedRow } from '../harness';
import { GEOMETRY, randomTensor, randomValues, timedOn } from './device';
import type { Limits } from './limits';

export interface Shape {
  kvHeads: number;
  queryHeads: number;
  headDim: number;
  /** Less than `headDim` means MLA, in which the values are the leading part of the keys. */
  valueDim: number;
  /** Of each row. */
  queries: number;
  /** Row r holds the first `lengths[r]` of the same tokens. */
  lengths: number[];
  layers: number;
}

/** What only our side of a problem has. */
export interface Setup extends Pick<KVCacheOptions, 'rotate' | 'exactTokens'> {
  dtype?: StorageType;
  /** How many tokens all rows have on the same pages. */
  sharedTokens?: number;
  /** Whether two channels of each key are 100 times larger than the rest. */
  largeChannels?: boolean;
}

/** The two things that can bind decoding. */
export type DecodeLimits<T> = Record<'read' | 'products', T>;

export const DECODE: Shape = {
  ...GEOMETRY,
  queryHeads: 32,
  valueDim: GEOMETRY.headDim,
  queries: 1,
  lengths: [4096],
  layers: 8,
};
export const PREFILL: Shape = { ...DECODE, queries: 512, layers: 1 };

/** A contender whose seconds are those of one layer. */
function perLayer(contender: Contender, { layers }: Shape): Contender {
  return async () => (await contender()) / layers;
}

/** The two matrix products of one layer, without the masked part. */
export function operationsOf({ queries, lengths, queryHeads, headDim, valueDim }: Shape): number {
  const pairs = lengths.reduce((sum, length) => sum + queries * (length - (queries - 1) / 2), 0);
  return 2 * pairs * queryHeads * (headDim + valueDim);
}

/** Columns `start` to `end` of each `dim` values. */
function columnsOf(data: Float32Array, dim: number, start: number, end: number): Float32Array {
  const width = end - start;
  const columns = new Float32Array((data.length / dim) * width);
  return columns.map((_, i) => data[Math.floor(i / width) * dim + start + (i % width)]);
}

/** Our side of a problem. Its memory goes with the device. */
export class Attention {
  /** Attends over every layer, and gives the seconds for one. */
  readonly run: Contender;
  readonly dtype: StorageType;
  /** The K/V of one layer. */
  readonly bytes: number;
  readonly inputs: { keys: Float32Array; values: Float32Array; queries: Float32Array };
  readonly #out: Tensor;

  constructor(
    readonly device: Device,
    readonly shape: Shape,
    readonly setup: Setup = {},
  ) {
    this.dtype = setup.dtype ?? 'f16';
    const { kvHeads, queryHeads, headDim, valueDim, queries, lengths, layers } = shape;
    const isLatent = valueDim < headDim;
    const keys = randomValues(Math.max(...lengths) * kvHeads * headDim, 1);
    if (setup.largeChannels) for (let i = 0; i < keys.length; i += headDim / 2) keys[i] *= 100;
    this.inputs = {
      keys,
      values: isLatent ? columnsOf(keys, headDim, 0, valueDim) : randomValues(keys.length, 2),
      queries: randomValues(lengths.length * queries * queryHeads * headDim, 3),
    };
    this.#out = randomTensor(device, [lengths.length, queries, queryHeads, valueDim], 'f32');
    const made = Array.from({ length: layers }, () =>
      isLatent ? this.#latentLayer() : this.#layer(),
    );
    this.bytes = made[0].cache.byteLength;
    this.run = perLayer(
      timedOn(device, () => made.forEach((layer) => layer.attend())),
      shape,
    );
  }

  async result(): Promise<Float32Array> {
    await this.run();
    return this.#out.toFloat32Array();
  }

  /** A plain read of as many bytes as `run` attends over, which gives the seconds for one layer. */
  async plainRead(limits: Limits, threads = 1): Promise<Contender> {
    return perLayer(await limits.read(this.bytes * this.shape.layers, threads), this.shape);
  }

  /** The read and the arithmetic that decoding cannot do without, in seconds for one layer. */
  async decodeLimits(limits: Limits): Promise<DecodeLimits<Contender>> {
    const { kvHeads, queryHeads, layers } = this.shape;
    const group = queryHeads / kvHeads;
    const values = (operationsOf(this.shape) / 2 / group) * layers;
    return {
      read: await this.plainRead(limits),
      products: perLayer(limits.products(values, this.dtype, group), this.shape),
    };
  }

  /**
   * Our time beside the slower of `decodeLimits`, and beside the read if that has a target. A
   * core's limits say nothing of a GPU.
   */
  limitRows(work: string, times: DecodeLimits<number> & { ours: number }, target?: number): Row[] {
    if (this.device.backend !== 'cpu') return [];
    const { ours, read, products } = times;
    const reference = { name: 'plain read', value: this.bytes / read };
    const readRow = speedRow({ work, unit: 'B/s', ours: this.bytes / ours, reference, target });
    if (read >= products) return [readRow];
    const arithmetic = { name: 'its arithmetic alone', value: products };
    const arithmeticRow = speedRow({ work, unit: 's', ours, reference: arithmetic });
    return target === undefined ? [arithmeticRow] : [arithmeticRow, readRow];
  }

  #layer() {
    const { kvHeads, queryHeads, headDim, queries, lengths } = this.shape;
    const { device, inputs } = this;
    const { rotate, exactTokens, sharedTokens = 0 } = this.setup;
    const cache = new KVCache(device, { kvHeads, headDim, dtype: this.dtype, rotate, exactTokens });
    const append = (row: KVCache, start: number, end: number) => {
      const [from, to] = [start * kvHeads * headDim, end * kvHeads * headDim];
      row.append(inputs.keys.subarray(from, to), inputs.values.subarray(from, to));
    };
    using prefix = cache.makeEmptyBatch();
    if (sharedTokens > 0) append(prefix, 0, sharedTokens);
    for (const length of lengths) {
      using row = prefix.fork();
      append(row, sharedTokens, length);
      cache.mergeRows([row]);
    }
    const query = device.tensor(inputs.queries, [lengths.length, queries, queryHeads, headDim]);
    return { cache, attend: () => cache.attend(query, { out: this.#out }) };
  }

  #latentLayer() {
    const { queryHeads, headDim, valueDim, queries } = this.shape;
    const { device, inputs } = this;
    const geometry = { kvLoraRank: valueDim, ropeHeadDim: headDim - valueDim };
    const cache = new MLACache(device, { ...geometry, dtype: 'f16' });
    cache.append(inputs.values, columnsOf(inputs.keys, headDim, valueDim, headDim));
    const part = (start: number, end: number) => {
      const data = columnsOf(inputs.queries, headDim, start, end);
      return device.tensor(data, [1, queries, queryHeads, end - start]);
    };
    const [latent, rope] = [part(0, valueDim), part(valueDim, headDim)];
    const options = { scale: headDim ** -0.5, out: this.#out };
    return { cache, attend: () => cache.attend(latent, rope, options) };
  }
}
