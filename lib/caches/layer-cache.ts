import { contextOf, type Device } from '../device/device';
import { Lifetime } from '../device/handle';
import type { Rotary } from '../device/packet';
import { checkWidths, type Description, specsOf } from '../models/description';
import { Layer } from '../sequence/layer';
import { geometryOf } from '../sequence/spec';
import { Stack } from '../sequence/stack';
import { Cache, ROPES, SPAWN, stackOf } from './cache';
import { checkShift } from './rope';

/** @internal */
export const DESCRIPTION = Symbol('description');

/** A cache of one layer. */
export abstract class LayerCache extends Cache {
  readonly #description: Description;

  /** @internal */
  constructor(device: Device, description: Description) {
    checkWidths(description.spec);
    const specs = specsOf(description);
    const layers = specs.map((spec) => new Layer(contextOf(device), spec));
    const stack = new Stack(layers, specs.map(geometryOf).join(' and '));
    super(device, stack, new Lifetime(stack.context, 'cache', stack));
    this.#description = description;
    Object.defineProperties(this, readOnly(description.options));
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
  [ROPES](name: string, given: unknown): [Layer, Rotary][] {
    const rope = checkShift(name, given, this.#description.spec);
    return rope ? stackOf(this).layers.map((layer) => [layer, rope]) : [];
  }

  /** @internal */
  [SPAWN](): this {
    const Kind = this.constructor as new (device: Device, options: object) => this;
    return new Kind(this.device, this.#description.options);
  }
}

/** @internal The layer that has all of a cache's tokens. Throws if it, or its device, can no longer be used. */
export function layerOf(cache: LayerCache): Layer {
  return stackOf(cache).layers[0];
}

function readOnly(values: object): PropertyDescriptorMap {
  const entries = Object.entries(values) as [string, unknown][];
  return Object.fromEntries(entries.map(([key, value]) => [key, { value, enumerable: true }]));
}
