import { Readable, Writable } from 'node:stream';
import { HiddenCache, KVCache, MLACache, ModelCache, RecurrentCache, saveCache } from 'metal-kv';
import { randomInput, take } from '../support/values';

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
      options: layer.options,
      rewinds: backwards.map((positions) => layer.canRewind(positions)),
      contents: contentsOf(layer),
    })),
  };
}

/** The bytes that `saveCache` writes. */
export async function bytesOf(cache, options?) {
  const chunks = [];
  const sink = new Writable({
    write(chunk, _, done) {
      chunks.push(chunk);
      done();
    },
  });
  await saveCache(cache, sink, options);
  return Buffer.concat(chunks);
}

export function streamOf(bytes, chunkBytes = bytes.length) {
  const chunks = [];
  for (let at = 0; at < bytes.length; at += chunkBytes) {
    chunks.push(bytes.subarray(at, at + chunkBytes));
  }
  return Readable.from(chunks);
}

/** A safetensors file taken apart, with no help from the library. */
export function splitFile(bytes) {
  const end = 8 + Number(bytes.readBigUInt64LE());
  const { __metadata__: metadata, ...tensors } = JSON.parse(bytes.toString('utf8', 8, end));
  return { metadata, tensors, data: Buffer.from(bytes.subarray(end)) };
}

export function joinFile({ metadata, tensors, data }) {
  return withHeader(JSON.stringify({ __metadata__: metadata, ...tensors }), data);
}

export function withHeader(json, data = Buffer.alloc(0)) {
  const length = Buffer.alloc(8);
  length.writeBigUInt64LE(BigInt(Buffer.byteLength(json)));
  return Buffer.concat([length, Buffer.from(json), data]);
}
