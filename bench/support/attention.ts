// Attention problems, and our side of them.

import { type Device, KVCache, MLACache, type StorageType, type Tensor } from 'metal-kv';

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
  /** The K/V of one layer. */
  readonly bytes: number;
  readonly inputs: { keys: Float32Array; values: Float32Array; queries: Float32Array };
  readonly #out: Tensor;

  constructor(
    readonly device: Device,
    readonly shape: Shape,
    readonly dtype: StorageType = 'f16',
  ) {
    const { kvHeads, queryHeads, headDim, valueDim, queries, lengths, layers } = shape;
    const isLatent = valueDim < headDim;
    const keys = randomValues(Math.max(...lengths) * kvHeads * headDim, 1);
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

  /** The rate at which we read K/V, beside `plainRead`. A core's rate is no limit for a GPU. */
  readRows(work: string, times: { ours: number; read: number }, target?: number): Row[] {
    if (this.device.backend !== 'cpu') return [];
    const reference = { name: 'plain read', value: this.bytes / times.read };
    return [speedRow({ work, unit: 'B/s', ours: this.bytes / times.ours, reference, target })];
  }

  #layer() {
    const { kvHeads, queryHeads, headDim, queries, lengths } = this.shape;
    const { device, inputs } = this;
    const cache = new KVCache(device, { kvHeads, headDim, dtype: this.dtype });
    for (const length of lengths) {
      using row = cache.makeEmptyBatch();
      const count = length * kvHeads * headDim;
      row.append(inputs.keys.subarray(0, count), inputs.values.subarray(0, count));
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
