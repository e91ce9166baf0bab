import * as check from '../check';
import { expected, MetalKVError } from '../errors';
import { Cache, checkCache } from './cache';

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

  /** Takes over `layers`, which must be on one device and in no other model. */
  constructor(layers: readonly Layer[]) {
    const own = checkLayers(layers) as Layer[];
    const lines = own.map((layer) => layer.geometry.replaceAll('\n', '; '));
    const geometry = [`a model of ${own.length} layers`, ...lines].join('\n');
    // Each layer is a handle of its own, and is collected by itself.
    super(
      own[0].device,
      own.flatMap((layer) => layer.leaves),
      geometry,
      { release() {} },
    );
    this.layers = Object.freeze(own);
    for (const layer of own) owned.add(layer);
  }

  signature(): string {
    return `model(${this.layers.map((layer) => layer.signature()).join(',')})`;
  }

  /** Disposes its layers too. */
  override dispose(): void {
    super.dispose();
    for (const layer of this.layers) layer.dispose();
  }

  /** @internal */
  spawn(): this {
    return new ModelCache(this.layers.map((layer) => layer.spawn())) as this;
  }

  /** @internal */
  override assertLive(name?: string): void {
    super.assertLive(name);
    for (const layer of this.layers) layer.assertLive('a layer of the model');
  }
}

function checkLayers(layers: unknown): Cache[] {
  const caches = check.list('layers', layers, checkCache);
  if (caches.length === 0) throw expected('layers', 'at least one cache', layers);
  const seen = new Set<Cache>();
  caches.forEach((cache, i) => {
    caches[0].context.assertSame(`layers[${i}]`, cache.context);
    if (owned.has(cache) || seen.has(cache)) {
      throw new MetalKVError('ERR_INVALID_ARGUMENT', `layers[${i}] is already a layer of a model`);
    }
    seen.add(cache);
  });
  return caches;
}
