import { contextOf, type Device } from '../device/device';
import { LIFETIME, Lifetime, SUMMARY } from '../device/handle';
import { Decoder } from '../models/decoder';
import type { Bidirectional } from '../models/families/family';
import {
  type FromConfigOptions,
  type LayerPlan,
  type ModelPlan,
  planModel,
} from '../models/layers';
import { checkModelOptions, type ModelCacheOptions } from '../models/model';
import { Stack } from '../sequence/stack';
import * as check from '../util/check';
import { expected, MetalKVError } from '../util/errors';
import { Cache, checkCache, ROPES, SPAWN, stackOf } from './cache';
import { HiddenCache } from './hidden-cache';
import { KVCache } from './kv-cache';
import { MLACache } from './mla-cache';
import { RecurrentCache } from './recurrent-cache';

/** How deep models may lie within models. */
const MAX_DEPTH = 64;

/** @internal The key of a model's checked options. */
export const MODEL_OPTIONS = Symbol('model options');

/** The layers that belong to a model. */
const owned = new WeakSet<Cache>();

/**
 * The caches of all of a model's layers, as one cache. Each call changes every layer or none.
 * Append to and attend each of `layers` yourself. It owns them, and can be a layer of another
 * model.
 *
 * In the middle of a forward pass its layers stand at different offsets. It can then only be
 * emptied, rewound, or taken back to where its step, prefill or round began.
 *
 * @example
 * ```ts
 * const sliding = new KVCache(device, { kvHeads: 2, headDim: 64, window: 512 });
 * using model = new ModelCache([cache.makeEmptyBatch(), sliding]);
 * for (const layer of model.layers) layer.append(keys, values);
 * console.log(model); // ModelCache { layers: 2, batchSize: 1, offset: 1 }
 * ```
 */
export class ModelCache<Layer extends Cache = Cache> extends Cache {
  /** Its caches in order, each listed once. `layerOf` finds the one that a layer of the decoder uses. */
  readonly layers: readonly Layer[];
  /** For each layer of the decoder, the index of its cache in `layers`, or `null` if it has none. */
  readonly decoderLayers: readonly (number | null)[];
  readonly #options: ModelCacheOptions;
  readonly #depth: number;

  /** A new model takes over `layers`, which must be on one device and in no other model. */
  constructor(layers: readonly Layer[], options?: ModelCacheOptions) {
    const own = checkLayers(layers) as Layer[];
    const checked = checkModelOptions(options, own.length);
    const depth = own.reduce(
      (most, layer) => Math.max(most, #depth in layer ? layer.#depth : 0),
      0,
    );
    if (depth >= MAX_DEPTH) {
      throw expected('nested models', `at most ${MAX_DEPTH} levels`, depth + 1, 'ERR_OUT_OF_RANGE');
    }
    const stacks = own.map(stackOf);
    const lines = stacks.map(({ geometry }) => geometry.replaceAll('\n', '; '));
    const stack = new Stack(
      stacks.flatMap((each) => each.layers),
      [`a model of ${own.length} layers`, ...lines].join('\n'),
    );
    // Each layer is a handle of its own, and is collected by itself.
    const lifetimes = own.map((layer) => layer[LIFETIME]);
    super(own[0].device, stack, new Lifetime(stack.context, 'cache', { release() {} }, lifetimes));
    this.#depth = depth + 1;
    this.layers = Object.freeze(own);
    this.#options = checked;
    this.decoderLayers = Object.freeze(Array.from(checked.decoderLayers ?? [...own.keys()]));
    for (const layer of own) owned.add(layer);
  }

  /**
   * Which tokens of a prompt also see later ones, or `null` if none do. The cache cannot know where they
   * are, so pass them to `beginStep` as `bidirectional` spans.
   */
  get bidirectional(): Bidirectional | null {
    return this.#options.bidirectional ?? null;
  }

  /** @internal */
  get [MODEL_OPTIONS](): ModelCacheOptions {
    return this.#options;
  }

  /** @internal */
  override get [SUMMARY](): object {
    return { layers: this.layers.length, ...super[SUMMARY] };
  }

  /**
   * The cache of the model that a Hugging Face `config.json` describes, in the model's own dtype.
   * `config` is the parsed object, or the file's text or bytes. A family or a feature that is not
   * understood is `ERR_UNSUPPORTED`, with its name.
   *
   * Test a layer's `kind` to narrow its type. In a few families, such as Falcon-H1, a layer has
   * several caches, and is itself a `ModelCache`. To handle those too, declare the result as a
   * `ModelCache<AnyCache>`.
   *
   * @example
   * ```ts
   * const config = { model_type: 'llama', num_hidden_layers: 4, num_key_value_heads: 8 };
   * using model = ModelCache.fromConfig(device, config, { dtype: 'q8' });
   * const [first] = model.layers;
   * if (first.kind === 'kv') console.log(first.kvHeads, first.headDim); // 8 128
   * ```
   */
  static fromConfig(
    device: Device,
    config: object | string,
    options?: FromConfigOptions,
  ): ModelCache<KVCache | MLACache | RecurrentCache> {
    contextOf(device);
    const decoder = new Decoder(config);
    const { layers, decoderLayers } = planModel(decoder, options);
    const { bidirectional, modelType, knownDtype: modelDtype, hasLinearLayers } = decoder;
    const facts = { decoderLayers, bidirectional, modelType, modelDtype, hasLinearLayers };
    const model = modelFor(device, layers, facts);
    return model as ModelCache<KVCache | MLACache | RecurrentCache>;
  }

  /**
   * The cache that layer `layer` of the decoder uses, or `null` if it has none. Where layers share
   * keys and values they get the same cache: the first of them appends, and the others only attend.
   * A layer with two caches gets a `ModelCache` of both.
   *
   * @example
   * ```ts
   * using model = new ModelCache([cache], { decoderLayers: [0, null, 0] });
   * console.log(model.layerOf(1), model.layerOf(2) === cache); // null true
   * ```
   */
  layerOf(layer: number): Layer | null {
    const index = this.decoderLayers[check.index('layer', layer, this.decoderLayers.length)];
    return index === null ? null : this.layers[index];
  }

  /** Always `'model'`. */
  get kind(): 'model' {
    return 'model';
  }

  /** `model(…)` around its layers' signatures. */
  signature(): string {
    return `model(${this.layers.map((layer) => layer.signature()).join(',')})`;
  }

  /** Disposes its layers too. */
  override dispose(): void {
    super.dispose();
    for (const layer of this.layers) layer.dispose();
  }

  /** @internal */
  [ROPES](name: string, given: unknown): ReturnType<Cache[typeof ROPES]> {
    const { layers, decoderLayers } = this;
    if (!Array.isArray(given)) return layers.flatMap((layer) => layer[ROPES](name, given));
    const isByDecoder = given.length === decoderLayers.length;
    if (!isByDecoder && given.length !== layers.length) {
      const what = `${decoderLayers.length}, one for each layer,`;
      throw expected(`the length of ${name}`, what, given.length, 'ERR_SHAPE_MISMATCH');
    }
    return layers.flatMap((layer, i) => {
      // The first layer that uses a cache is the one that turns its keys.
      const at = isByDecoder ? decoderLayers.indexOf(i) : i;
      return layer[ROPES](`${name}[${at}]`, given[at]);
    });
  }

  /** @internal */
  [SPAWN](): this {
    return new ModelCache(
      this.layers.map((layer) => layer[SPAWN]()),
      this.#options,
    ) as this;
  }
}

/** A model of new caches, or none at all. */
function modelFor(
  device: Device,
  plans: ModelPlan['layers'],
  options?: ModelCacheOptions,
): ModelCache {
  const layers: Cache[] = [];
  try {
    for (const plan of plans) {
      layers.push(Array.isArray(plan) ? modelFor(device, plan) : cacheFor(device, plan));
    }
    return new ModelCache(layers, options);
  } catch (error) {
    for (const layer of layers) layer.dispose();
    throw error;
  }
}

function cacheFor(device: Device, plan: LayerPlan): Cache {
  switch (plan.kind) {
    case 'kv':
      return new KVCache(device, plan.options);
    case 'mla':
      return new MLACache(device, plan.options);
    case 'hidden':
      return new HiddenCache(device, plan.options);
    case 'recurrent':
      return new RecurrentCache(device, plan.options);
  }
}

function checkLayers(layers: unknown): Cache[] {
  const caches = check.list('layers', layers, checkCache);
  if (caches.length === 0) throw expected('layers', 'at least one cache', layers);
  const seen = new Set<Cache>();
  caches.forEach((cache, i) => {
    stackOf(caches[0]).context.assertSame(`layers[${i}]`, stackOf(cache).context);
    if (owned.has(cache) || seen.has(cache)) {
      throw new MetalKVError('ERR_INVALID_ARGUMENT', `layers[${i}] is already a layer of a model`);
    }
    seen.add(cache);
  });
  return caches;
}
