import { contextOf, type Device } from '../device/device';
import { LIFETIME, Lifetime } from '../device/handle';
import { type FromConfigOptions, type LayerPlan, layersFromConfig } from '../models/layers';
import { Stack } from '../sequence/stack';
import * as check from '../util/check';
import { expected, MetalKVError } from '../util/errors';
import { Cache, checkCache, ROPES, SPAWN, stackOf } from './cache';
import { KVCache } from './kv-cache';
import { MLACache } from './mla-cache';
import { RecurrentCache } from './recurrent-cache';

/** How deep models may lie within models. */
const MAX_DEPTH = 64;

/** The layers that belong to a model. */
const owned = new WeakSet<Cache>();

/**
 * The caches of all of a model's layers under one lifecycle, in which each call changes every layer
 * or none. Append to and attend each of `layers` yourself. It owns them, and can be a layer itself.
 *
 * @example
 * ```ts
 * using model = new ModelCache([new KVCache(device, full), new KVCache(device, sliding)]);
 * for (const layer of model.layers) layer.append(keys, values);
 * using branch = model.fork();
 * ```
 */
export class ModelCache<Layer extends Cache = Cache> extends Cache {
  /** Its layers, in order. */
  readonly layers: readonly Layer[];
  readonly #depth: number;

  /** Takes over `layers`, which must be on one device and in no other model. */
  constructor(layers: readonly Layer[]) {
    const own = checkLayers(layers) as Layer[];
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
    for (const layer of own) owned.add(layer);
  }

  /**
   * The cache of the model that a Hugging Face `config.json` describes, in the model's own dtype.
   * `config` is the parsed object, or the file's text or bytes. A family or a feature that is not
   * understood is `ERR_UNSUPPORTED`, with its name.
   *
   * @example
   * ```ts
   * using model = ModelCache.fromConfig(device, await readFile('config.json'), { dtype: 'q8' });
   * ```
   */
  static fromConfig(
    device: Device,
    config: object | string,
    options?: FromConfigOptions,
  ): ModelCache<KVCache | MLACache | RecurrentCache> {
    contextOf(device);
    const layers: (KVCache | MLACache | RecurrentCache)[] = [];
    try {
      for (const plan of layersFromConfig(config, options)) layers.push(cacheFor(device, plan));
      return new ModelCache(layers);
    } catch (error) {
      for (const layer of layers) layer.dispose();
      throw error;
    }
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
    const { layers } = this;
    if (!Array.isArray(given)) return layers.flatMap((layer) => layer[ROPES](name, given));
    const ropes = perLayer(name, given as unknown[], layers.length);
    return layers.flatMap((layer, i) => layer[ROPES](`${name}[${i}]`, ropes[i]));
  }

  /** @internal */
  [SPAWN](): this {
    return new ModelCache(this.layers.map((layer) => layer[SPAWN]())) as this;
  }
}

function perLayer<T>(name: string, list: T[], count: number): T[] {
  if (list.length === count) return list;
  const what = `${count}, one for each layer,`;
  throw expected(`the length of ${name}`, what, list.length, 'ERR_SHAPE_MISMATCH');
}

function cacheFor(device: Device, plan: LayerPlan): KVCache | MLACache | RecurrentCache {
  switch (plan.kind) {
    case 'kv':
      return new KVCache(device, plan.options);
    case 'mla':
      return new MLACache(device, plan.options);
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
