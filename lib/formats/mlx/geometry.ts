// The layer of ours that holds what a layer of mlx-lm does.

import { type FloatType, GROUP_SIZES } from '../../device/dtype';
import * as check from '../../util/check';
import { expected, MetalKVError } from '../../util/errors';
import type { Blueprint } from '../contents';
import { floatTypeOf, type TensorEntry } from '../safetensors';
import { MAX_HEADS } from './layout';
import type { StoredLayer } from './parse';

export function unsupported({ name }: StoredLayer, reason: string): MetalKVError {
  return new MetalKVError('ERR_UNSUPPORTED', `Cannot load ${name}: it ${reason}`);
}

/** `rewindSlack` is undefined for the default. */
export function blueprintOf(layer: StoredLayer, rewindSlack?: number): Blueprint {
  if (layer.className === 'ArraysCache') return recurrentBlueprint(layer);
  const { groupSize, keep: sinks = 0, maxSize, chunkSize } = layer.fields;
  const [keys, values] = layer.planes.map((tensors) => headsOf(layer, tensors));
  const window = maxSize === undefined ? undefined : maxSize - sinks;
  const isFull = window === undefined && chunkSize === undefined;
  // Sparse attention's index keys come with values of no width.
  if (values.dim === 0 && keys.heads === 1 && isFull && !keys.scaleDtype) {
    return { kind: 'hidden', options: { width: keys.dim, dtype: keys.dtype } };
  }
  if (keys.scaleDtype !== values.scaleDtype) {
    throw unsupported(layer, 'has scales of one type for keys and of another for values');
  }
  const options = {
    kvHeads: keys.heads,
    headDim: keys.dim,
    valueDim: values.dim,
    dtype: keys.dtype,
    valueDtype: values.dtype,
    scaleDtype: keys.scaleDtype,
    groupSize,
    // Programs that fetch from the start of a chunk read its size from `window`.
    window: window ?? chunkSize,
    sinks,
    chunkSize,
    rewindSlack,
  };
  return { kind: 'kv', options };
}

function recurrentBlueprint(layer: StoredLayer): Blueprint {
  const states = layer.planes.flat();
  const [batchSize] = states[0].shape;
  for (const state of states) checkShape(layer, state, [batchSize, ...state.shape.slice(1)]);
  const dtypes = states.map((state) => floatOf(layer, state));
  const options = {
    shapes: states.map(({ shape }) => shape.slice(1)),
    dtype: new Set(dtypes).size === 1 ? dtypes[0] : dtypes,
  };
  return { kind: 'recurrent', options };
}

interface Heads {
  heads: number;
  dim: number;
  dtype: string;
  scaleDtype?: FloatType;
}

/** Every tensor of a layer is `[batch, heads, slots, size]`, and they differ only in size. */
function headsOf(layer: StoredLayer, [first, ...groups]: TensorEntry[]): Heads {
  const [batchSize, heads, slots] = layer.planes[0][0].shape;
  const size = first.shape[3];
  checkShape(layer, first, [batchSize, heads, slots, size]);
  check.integer(`the heads of ${layer.name}`, heads, 1, MAX_HEADS);
  const { bits, groupSize = 0 } = layer.fields;
  if (bits === undefined) return { heads, dim: size, dtype: floatOf(layer, first) };

  if (bits !== 4 && bits !== 8) {
    throw unsupported(layer, `has codes of ${bits} bits, and metal-kv stores 4 or 8`);
  }
  if (!GROUP_SIZES.includes(groupSize)) {
    throw unsupported(layer, `has groups of ${groupSize}, and metal-kv stores 32, 64 or 128`);
  }
  const dim = (size * 32) / bits;
  for (const tensor of groups)
    checkShape(layer, tensor, [batchSize, heads, slots, dim / groupSize]);
  const dtypes = [first, ...groups].map(({ dtype }) => dtype);
  if (dtypes[0] !== 'U32' || dtypes[1] !== dtypes[2]) {
    throw expected(`the codes, scales and biases of ${layer.name}`, 'U32 and a float', dtypes);
  }
  return { heads, dim, dtype: `q${bits}`, scaleDtype: floatOf(layer, groups[0]) };
}

function checkShape(layer: StoredLayer, tensor: TensorEntry, wanted: readonly number[]): void {
  const { name, shape } = tensor;
  if (shape.length === wanted.length && shape.every((size, i) => size === wanted[i])) return;
  const sizes = wanted.map((size) => size ?? 'any').join(', ');
  throw expected(`the shape of tensor ${name} in ${layer.name}`, `[${sizes}]`, shape);
}

function floatOf(layer: StoredLayer, { dtype }: TensorEntry): FloatType {
  const float = floatTypeOf(dtype);
  if (float) return float;
  throw unsupported(layer, `holds ${dtype}, and metal-kv stores F32, F16 or BF16`);
}
