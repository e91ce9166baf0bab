import { contextOf, type Device } from '../device/device';
import { baseClassError, Lifetime, SUMMARY } from '../device/handle';
import type { Rotary } from '../device/packet';
import { checkWidths, type Description, specsOf } from '../models/description';
import { Layer } from '../sequence/layer';
import { geometryOf } from '../sequence/spec';
import { Stack } from '../sequence/stack';
import { Cache, ROPES, SPAWN, stackOf } from './cache';
import { checkShift } from './rope';

/** @internal */
export const DESCRIPTION = Symbol('description');

/** The options that `console.log` shows, of those that a cache has. */
const SHOWN = ['kvHeads', 'headDim', 'kvLoraRank', 'width', 'dtype', 'window', 'chunkSize'];

/**
 * The base class of the caches of one layer, which are all but `ModelCache`.
 *
 * @example
 * ```ts
 * console.log(cache instanceof LayerCache, new ModelCache([cache]) instanceof LayerCache); // true false
 * ```
 */
export abstract class LayerCache extends Cache {
  readonly #description: Description;

  /** @internal */
  constructor(device: Device, description: Description) {
    if (!description?.spec) throw baseClassError(new.target.name);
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

  /** @internal */
  override get [SUMMARY](): object {
    const shown = Object.entries(this).filter(([name, value]) => SHOWN.includes(name) && value);
    return { ...Object.fromEntries(shown), ...super[SUMMARY] };
  }

  /** Names the kind of attention, such as `kv:full` or `kv:mla:target:dsa`. */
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
