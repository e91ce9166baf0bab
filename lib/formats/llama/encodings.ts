// Where each layer of a model lies in a state, and how its values are stored there.

import type { GgufLayer, GgufModel } from '../../models/gguf';
import { bytesOfValues, FLOATS, ggmlType, type GgmlType, typeName } from './ggml';
import { type Side, SIDES, type StateLayout } from './layout';
import { NEWEST_VERSION, type StateReader } from './state-reader';
import type { Encoding } from './translate';

/** llama.cpp rotates quantized heads whose size is a multiple of this. */
const LEAST_ROTATION = 64;

export interface LayerEncoding extends Record<Side, Encoding> {
  readonly cache: number;
  /** Its number within that cache. */
  readonly layer: number;
}

const dimOf = (layer: GgufLayer, side: Side): number =>
  side === 'keys' ? layer.headDim : layer.valueDim;

/** What the newest llama.cpp has by default: f16, flash attention, and one stream. */
export function defaultLayout(model: GgufModel): StateLayout {
  const caches = model.caches.map((numbers) => {
    const [keys, values] = SIDES.map((side) =>
      numbers.map((number) => {
        const layer = model.layers[number];
        const rowBytes = bytesOfValues(FLOATS.f16, layer.kvHeads * dimOf(layer, side));
        return { type: FLOATS.f16.id, rowBytes };
      }),
    );
    return { streams: 1, transposedValues: false, rotation: { keys: 0, values: 0 }, keys, values };
  });
  return { version: NEWEST_VERSION, cellExtBytes: 0, caches };
}

/** Throws unless the state's layers have the shapes of the model's. */
export function checkLayout(state: StateReader, model: GgufModel): void {
  const { caches, cellExtBytes } = state.layout;
  const misfit = (how: string) =>
    state.refusal(`it is not a state of '${model.path}': ${how}`, 'ERR_INCOMPATIBLE');
  if (caches.length < model.caches.length && state.tailBytes > 0) {
    const reason = 'it is cut short or damaged in its sliding layers, or is of another model';
    throw state.refusal(reason, 'ERR_CORRUPT');
  }
  for (const side of SIDES) {
    const found = caches.map((cache) => cache[side].length).join(' + ');
    const wanted = model.caches.map((numbers) => numbers.length).join(' + ');
    if (found !== wanted) throw misfit(`it has ${side} of ${found} layers, and not of ${wanted}`);

    caches.forEach((cache, index) => {
      model.caches[index].forEach((number, i) => {
        const { type: id, rowBytes } = cache[side][i];
        const what = `the ${side} of layer ${number}`;
        const type = ggmlType(id);
        if (!type) throw state.refusal(`${what} have ggml's ${typeName(id)}, which is not known`);
        const { kvHeads } = model.layers[number];
        const dim = dimOf(model.layers[number], side);
        if (dim % type.blockSize !== 0 || rowBytes !== bytesOfValues(type, kvHeads * dim)) {
          throw misfit(`${what} take ${rowBytes} bytes, and not ${kvHeads} x ${dim} ${type.name}`);
        }
        const rotation = cache.rotation?.[side];
        if (rotation && (rotation & (rotation - 1) || dim % rotation !== 0)) {
          throw misfit(`${what} are rotated in blocks of ${rotation}, and a head has ${dim}`);
        }
      });
    });
  }
  if (cellExtBytes > 0) throw misfit('its cells have the positions of M-RoPE');
}

/**
 * For each layer of the model, given a layout that fits it. `rotated` says whether the engine
 * rotates what it quantizes, and is needed only where the layout does not say.
 */
export function encodingsOf(
  layout: StateLayout,
  model: GgufModel,
  rotated: boolean,
): LayerEncoding[] {
  return model.layers.map((shape, number) => {
    const cache = model.caches.findIndex((numbers) => numbers.includes(number));
    const layer = model.caches[cache].indexOf(number);
    const [keys, values] = SIDES.map((side): Encoding => {
      const type = ggmlType(layout.caches[cache][side][layer].type) as GgmlType;
      const usual = rotated && type.blockSize > 1 ? usualRotation(side, dimOf(shape, side)) : 0;
      const rotation = layout.caches[cache].rotation?.[side] ?? usual;
      return { type, rotation, interleaved: side === 'keys' && model.interleavedKeys };
    });
    return { cache, layer, keys, values };
  });
}

/** For keys it is the largest power of two that divides the size of a head. */
function usualRotation(side: Side, dim: number): number {
  if (dim % LEAST_ROTATION !== 0) return 0;
  return side === 'keys' ? dim & -dim : LEAST_ROTATION;
}
