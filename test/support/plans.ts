// Caches of any kind, built from plain descriptions, and fed and read whatever their kind.

import { HiddenCache, KVCache, MLACache, ModelCache, RecurrentCache } from 'metal-kv';
import { randomInput, take } from './values';

const CLASSES = { kv: KVCache, mla: MLACache, hidden: HiddenCache, recurrent: RecurrentCache };

/** A cache from `{ kind, ...options }`, or a model from a list of them. */
export function build(device, plan) {
  if (Array.isArray(plan)) return new ModelCache(plan.map((layer) => build(device, layer)));
  const { kind, ...options } = plan;
  return new CLASSES[kind](device, options);
}

export const layersOf = (cache) => (cache.layers ? cache.layers.flatMap(layersOf) : [cache]);

/** Appends to every layer. `make(shape, layerIndex, planeIndex)` gives each input. */
export function feed(cache, tokens, make, batch = cache.batchSize || 1) {
  layersOf(cache).forEach((layer, index) => {
    const inputs = (shapes) => shapes.map((shape, plane) => make([batch, ...shape], index, plane));
    if (layer instanceof RecurrentCache) return layer.update(inputs(layer.shapes), tokens);
    layer.append(...inputs(tokenShapes(layer).map((shape) => [tokens, ...shape])));
  });
}

function tokenShapes(layer) {
  if (layer instanceof HiddenCache) return [[layer.width]];
  if (layer instanceof KVCache)
    return [layer.headDim, layer.valueDim].map((d) => [layer.kvHeads, d]);
  return [[layer.kvLoraRank], [layer.ropeHeadDim], ...(layer.dsa ? [[layer.dsa.headDim]] : [])];
}

/** A `make` for `feed`. */
export const randomly = (random) => (shape) => randomInput(shape, random);

/** The values of each tensor that a layer fetches. */
export function contentsOf(layer) {
  if (layer.offset === 0) return [];
  const { states, leftPad, ...planes } = layer.fetch();
  const values = (states ?? Object.values(planes)).filter(Boolean).map(take);
  return leftPad ? [...values, leftPad] : values;
}

/** All that can be seen of a cache from outside. */
export function observe(cache) {
  const { rowOffsets, byteLength } = cache;
  const backwards = Array.from({ length: 24 }, (_, n) => rowOffsets.map((offset) => offset - n));
  return {
    signature: cache.signature(),
    rowOffsets,
    byteLength,
    layers: layersOf(cache).map((layer) => ({
      options: { ...layer, device: undefined },
      rewinds: backwards.map((positions) => layer.canRewind(positions)),
      contents: contentsOf(layer),
    })),
  };
}
