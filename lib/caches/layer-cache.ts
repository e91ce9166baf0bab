import { contextOf, type Device } from '../device/device';
import { MAX_WIDTH } from '../device/dtype';
import { expected } from '../util/errors';
import { Layer } from '../sequence/layer';
import { geometryOf, type LayerSpec } from '../sequence/spec';
import { Cache } from './cache';

/** A cache of one layer. A new kind only has to name its planes. */
export abstract class LayerCache extends Cache {
  /** @internal */
  readonly layer: Layer;
  /** @internal The constructor's options, checked and with their defaults. They are plain JSON. */
  readonly options: object;

  /** @internal */
  constructor(device: Device, spec: LayerSpec, options: object) {
    for (const { name, heads, dim } of spec.planes) {
      if (heads * dim <= MAX_WIDTH) continue;
      throw expected(name, 'at most 2^28 values a token', heads * dim, 'ERR_OUT_OF_RANGE');
    }
    const layer = new Layer(contextOf(device), spec);
    super(device, [layer], geometryOf(spec), layer);
    this.layer = layer;
    this.options = options;
    Object.defineProperties(this, readOnly(options));
  }

  /** Names the kind of cache, such as `kv:full` or `kv:mla:target:dsa`. */
  signature(): string {
    return this.layer.spec.signature;
  }

  /** @internal */
  spawn(): this {
    const Kind = this.constructor as new (device: Device, options: object) => this;
    return new Kind(this.device, this.options);
  }
}

function readOnly(values: object): PropertyDescriptorMap {
  const entries = Object.entries(values) as [string, unknown][];
  return Object.fromEntries(entries.map(([key, value]) => [key, { value, enumerable: true }]));
}
