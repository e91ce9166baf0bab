import { contextOf, type Device } from '../device/device';
import { type FloatType, MAX_WIDTH } from '../device/dtype';
import { assertLive } from '../device/handle';
import { denseOf, type Input, operandOf } from '../device/input';
import type { Dense } from '../device/packet';
import type { Tensor } from '../device/tensor';
import { describeMLA, type MLACacheOptions } from '../models/mla';
import { tokenBytes } from '../sequence/spec';
import { replaceWith } from '../sequence/write';
import * as check from '../util/check';
import { expected, MetalKVError } from '../util/errors';
import { append, appendAndFetch, type AppendInput, tensorsOf } from './append';
import type { Fetched, FetchOptions } from './fetch';
import { DESCRIPTION, layerOf } from './layer-cache';
import { checkResultType, queriesOf, runQuery, sizesOfQueries } from './query';
import { TokenCache } from './token-cache';

/** What an `MLACache` fetches. */
export interface MLATensors {
  /** `[batch, width, kvLoraRank]` */
  latent: Tensor;
  /** `[batch, width, ropeHeadDim]` */
  rope: Tensor;
  /** `[batch, width, dsa.headDim]`, or null without DSA. */
  dsa: Tensor | null;
}

/** The options of `MLACache.attend`. */
export interface MLAAttendOptions {
  /**
   * Multiplies each dot product. It follows from the model's head size, which the cache does not
   * know, so it has no default.
   */
  scale: number;
  /**
   * i32 `[batch, n, k]`: each query sees only these positions. -1 is skipped, and so is a position
   * that the query could not see anyway.
   */
  indices?: Input | undefined;
  /** The type of the result, which is rounded once. Default `'f32'`. */
  dtype?: FloatType | undefined;
  /** A tensor of the result's shape and type to fill, in place of a new one. */
  out?: Tensor | undefined;
}

/** The options of `MLACache.selectTopK`. */
export interface TopKOptions {
  /** An i32 tensor of the result's shape to fill, in place of a new one. */
  out?: Tensor | undefined;
}

const INDEX_PLANE = 2;

/**
 * Multi-head latent attention, as in DeepSeek and GLM. For each token it keeps a compressed latent
 * and a RoPE key, which all heads share. With `dsa` it also keeps the index key of DeepSeek sparse
 * attention (DSA).
 *
 * @example
 * ```ts
 * using mla = new MLACache(device, { kvLoraRank: 512, ropeHeadDim: 64 });
 * console.log(mla.kvLoraRank, mla.dtype, mla.bytesPerToken()); // 512 f32 2304
 * ```
 */
export class MLACache extends TokenCache<MLATensors> {
  /** Values in one token's latent. */
  declare readonly kvLoraRank: number;
  /** Values in one token's RoPE key. */
  declare readonly ropeHeadDim: number;
  /** The size of its index keys, if it has them. */
  declare readonly dsa: { readonly headDim: number } | undefined;
  /** Whether it serves the model itself or multi-token prediction. */
  declare readonly role: 'target' | 'mtp';
  /** How its values are stored. */
  declare readonly dtype: FloatType;
  /** The most tokens that a row may have, if the constructor set that. */
  declare readonly maxTokens: number | undefined;

  /** Each option reads back as a property. */
  constructor(device: Device, options: MLACacheOptions) {
    contextOf(device);
    super(device, describeMLA(options));
  }

  /** Always `'mla'`. */
  get kind(): 'mla' {
    return 'mla';
  }

  /**
   * The `byteLength` of `batch` rows of `tokens` each. It needs no device.
   *
   * @example
   * ```ts
   * console.log(MLACache.projectedByteLength({ kvLoraRank: 512, ropeHeadDim: 64 }, 1, 1000)); // 2304000
   * ```
   */
  static projectedByteLength(geometry: MLACacheOptions, batch: number, tokens: number): number {
    const { spec } = geometry instanceof MLACache ? geometry[DESCRIPTION] : describeMLA(geometry);
    const count = check.integer('batch', batch) * check.integer('tokens', tokens);
    return check.safeSize(`${batch} rows of ${tokens} tokens`, count * tokenBytes(spec));
  }

  /**
   * Adds tokens to every row. Each input is `[batch, tokens, size]`. Give `dsa`, the index keys, if
   * the cache was made with that option, and only then.
   *
   * @example
   * ```ts
   * using mla = new MLACache(device, { kvLoraRank: 512, ropeHeadDim: 64 });
   * mla.append(ones(1, 5, 512), ones(1, 5, 64));
   * console.log(mla.offset); // 5
   * ```
   */
  append(latent: AppendInput, rope: AppendInput, dsa?: AppendInput | null): void;
  append(latent: AppendInput, rope: AppendInput, dsa?: AppendInput | null, stray?: unknown): void {
    append(this, this.#inputs(latent, rope, dsa), stray);
  }

  /**
   * `append`, then `fetch`. If either fails, neither happens.
   *
   * @example
   * ```ts
   * using mla = new MLACache(device, { kvLoraRank: 512, ropeHeadDim: 64 });
   * using all = mla.appendAndFetch(ones(1, 5, 512), ones(1, 5, 64));
   * console.log(all.latent.shape, all.dsa); // [ 1, 5, 512 ] null
   * ```
   */
  appendAndFetch(
    latent: AppendInput,
    rope: AppendInput,
    dsa?: AppendInput | null,
    options?: FetchOptions<MLATensors>,
  ): Fetched<MLATensors> {
    return appendAndFetch(this, this.#inputs(latent, rope, dsa), options);
  }

  /**
   * Replaces all rows by those of the inputs, which hold exactly `offset` tokens each.
   *
   * @example
   * ```ts
   * using mla = new MLACache(device, { kvLoraRank: 512, ropeHeadDim: 64 });
   * mla.restoreCompressedState(ones(2, 5, 512), ones(2, 5, 64), null, 5);
   * console.log(mla.rowOffsets); // [ 5, 5 ]
   * ```
   */
  restoreCompressedState(latent: Input, rope: Input, dsa: Input | null, offset: number): void {
    check.integer('offset', offset);
    const tensors = tensorsOf(layerOf(this), this.#inputs(latent, rope, dsa), 0);
    const { columns } = tensors[0];
    if (columns !== offset) {
      throw expected('offset', `${columns}, the tokens in latent,`, offset, 'ERR_SHAPE_MISMATCH');
    }
    layerOf(this).assertCan('restore');
    replaceWith(layerOf(this), tensors);
  }

  /**
   * Causal attention on the latents themselves, so that keys and values are never made for each
   * head. `queryLatent` is `[batch, n, heads, kvLoraRank]`, the queries already multiplied by the
   * key projection, and `queryRope` is `[batch, n, heads, ropeHeadDim]`. The result is
   * `[batch, n, heads, kvLoraRank]`, to which the caller applies the value projection. As with a
   * `KVCache`, its last bits depend on the threads and the batch.
   *
   * @example
   * ```ts
   * using mla = new MLACache(device, { kvLoraRank: 512, ropeHeadDim: 64 });
   * mla.append(ones(1, 5, 512), ones(1, 5, 64));
   * using out = mla.attend(ones(1, 1, 8, 512), ones(1, 1, 8, 64), { scale: 192 ** -0.5 });
   * console.log(out.shape); // [ 1, 1, 8, 512 ]
   * ```
   */
  attend(
    queryLatent: Input | Float32Array,
    queryRope: Input | Float32Array,
    options: MLAAttendOptions,
  ): Tensor {
    const layer = layerOf(this);
    const { context } = layer;
    const given = check.options('options', options, ['scale', 'indices', 'dtype', 'out']);
    const scale = check.finite('scale', given.scale);
    const dtype = checkResultType(given.dtype);
    const latentOperand = queriesOf(layer, 'queryLatent', queryLatent, this.kvLoraRank);
    const ropeOperand = queriesOf(layer, 'queryRope', queryRope, this.ropeHeadDim);
    const picks =
      given.indices === undefined ? undefined : operandOf(context, 'indices', given.indices, 'i32');
    assertLive(this);
    const latent = denseOf(latentOperand, sizesOfQueries(layer, this.kvLoraRank));
    const { rows, columns, heads } = latent;
    const rope = denseOf(ropeOperand, { rows, columns, heads, dim: this.ropeHeadDim });
    return runQuery(layer, {
      inputs: [
        latent,
        rope,
        picks && this.#checkIndices(denseOf(picks, { rows, columns, heads: 1 })),
      ],
      heads,
      dim: this.kvLoraRank,
      dtype,
      out: given.out,
      run: (inputs, out, view) => {
        const queries = inputs.slice(0, 2) as Dense[];
        context.driver.attend(
          { planes: layer.spec.planes, queries, out, scale, indices: inputs[2] },
          view,
        );
      },
    });
  }

  /**
   * Sparse attention's choice of `k` positions for each query, to pass to `attend` as `indices`.
   * `indexQueries` is `[batch, n, heads, dsa.headDim]` and `headWeights` is `[batch, n, heads]`. A
   * position's score is the sum over heads of `weight * relu(query · key)`. The result is i32
   * `[batch, n, k]`, best first, with ties going to the earlier position. Where a query sees fewer
   * than `k` positions, the rest is -1.
   *
   * @example
   * ```ts
   * using mla = new MLACache(device, { kvLoraRank: 512, ropeHeadDim: 64, dsa: { headDim: 128 } });
   * mla.append(ones(1, 3, 512), ones(1, 3, 64), ones(1, 3, 128));
   * using indices = mla.selectTopK(ones(1, 1, 4, 128), ones(1, 1, 4), 4);
   * console.log(indices.readInto(new Int32Array(4)).join(' ')); // 0 1 2 -1
   * ```
   */
  selectTopK(indexQueries: Input, headWeights: Input, k: number, options?: TopKOptions): Tensor {
    const layer = layerOf(this);
    const { context } = layer;
    const { dsa } = this;
    const given = check.options('options', options, ['out']);
    check.integer('k', k, 1, MAX_WIDTH);
    const queryOperand = operandOf(context, 'indexQueries', indexQueries);
    const weightOperand = operandOf(context, 'headWeights', headWeights);
    assertLive(this);
    if (!dsa) throw new MetalKVError('ERR_UNSUPPORTED', 'selectTopK() needs a cache made with dsa');
    const queries = denseOf(queryOperand, sizesOfQueries(layer, dsa.headDim));
    const { rows, columns, heads } = queries;
    return runQuery(layer, {
      inputs: [queries, denseOf(weightOperand, { rows, columns, heads: 1, dim: heads })],
      heads: 1,
      dim: k,
      dtype: 'i32',
      out: given.out,
      run: (inputs, out, view) => {
        context.driver.topK(layer.spec.planes, INDEX_PLANE, [...(inputs as Dense[]), out], view);
      },
    });
  }

  #inputs(latent: unknown, rope: unknown, dsa: unknown): unknown[] {
    assertLive(this);
    if ((dsa !== undefined && dsa !== null) === Boolean(this.dsa)) return [latent, rope, dsa];
    const message = this.dsa
      ? 'This cache was made with dsa, so it needs the index key too'
      : 'This cache was made without dsa, so it takes no index key';
    throw new MetalKVError('ERR_INVALID_ARGUMENT', message);
  }

  /** Indices on the device cannot be read without a wait, so there the kernels skip bad ones. */
  #checkIndices(indices: Dense): Dense {
    const { source } = indices;
    const { offset } = this;
    const bad = ArrayBuffer.isView(source)
      ? source.find((at) => at < -1 || at >= offset)
      : undefined;
    if (bad === undefined) return indices;
    throw expected('indices', `-1 or positions below ${offset}`, bad, 'ERR_OUT_OF_RANGE');
  }
}
