import { contextOf, type Device } from '../device/device';
import { Lifetime } from '../device/handle';
import { checkWidths, type Description } from '../models/description';
import { Layer } from '../sequence/layer';
import { geometryOf } from '../sequence/spec';
import { Stack } from '../sequence/stack';
import { Cache, SPAWN, stackOf } from './cache';

/** @internal */
export const DESCRIPTION = Symbol('description');

/** A cache of one layer. */
export abstract class LayerCache extends Cache {
  readonly #description: Description;

  /** @internal */
  constructor(device: Device, description: Description) {
    const { spec, options } = description;
    checkWidths(spec);
    const layer = new Layer(contextOf(device), spec);
    const stack = new Stack([layer], geometryOf(spec));
    super(device, stack, new Lifetime(layer.context, 'cache', layer));
    this.#description = description;
    Object.defineProperties(this, readOnly(options));
  }

  /** @internal */
  get [DESCRIPTION](): Description {
    return this.#description;
  }

  /** Names the kind of cache, such as `kv:full` or `kv:mla:target:dsa`. */
  signature(): string {
    return this.#description.spec.signature;
  }

  /** @internal */
  [SPAWN](): this {
    const Kind = this.constructor as new (device: Device, options: object) => this;
    return new Kind(this.device, this.#description.options);
  }
}

/** @internal The one layer of a cache. Throws if it, or its device, can no longer be used. */
export function layerOf(cache: LayerCache): Layer {
  return stackOf(cache).layers[0];
}

function readOnly(values: object): PropertyDescriptorMap {
  const entries = Object.entries(values) as [string, unknown][];
  return Object.fromEntries(entries.map(([key, value]) => [key, { value, enumerable: true }]));
}
