// Moves K/V between a cache and the `[1, heads, tokens, dim]` tensors of transformers.js.

import type { KVCache } from '../../caches/kv-cache';
import type { ModelCache } from '../../caches/model-cache';
import { newHostArray } from '../../device/host-data';
import type { HostInput } from '../../device/input';
import type { Tensor } from '../../device/tensor';
import type { Graph, StateInput } from './graph';
import type { Loan } from './host-buffers';
import { type Generated, PastKeyValues, type PeerTensor, type PeerTensorClass } from './peer';

/** Copies of all that the cache holds. It goes layer by layer, to need little device memory. */
export function pastOf(
  cache: ModelCache<KVCache>,
  graph: Graph,
  TensorClass: PeerTensorClass,
  loan: Loan,
): PastKeyValues {
  const tensors: Record<string, PeerTensor> = {};
  graph.layers.forEach(({ keys, values }, index) => {
    using fetched = cache.layers[index].fetch({ layout: 'BHTD', dtype: keys.dtype });
    tensors[keys.name] = toPeer(fetched.keys, TensorClass, loan);
    tensors[values.name] = toPeer(fetched.values, TensorClass, loan);
  });
  return new PastKeyValues(tensors);
}

/** The first input for which `present` has anything but exactly `tokens` positions. */
export function findMisshapen(
  graph: Graph,
  present: Generated['past_key_values'],
  tokens: number,
): StateInput | undefined {
  return graph.layers
    .flatMap(({ keys, values }) => [keys, values])
    .find(({ name, heads, dim }) => present[name]?.dims.join() !== [1, heads, tokens, dim].join());
}

/** Appends the positions of `present` that the cache lacks. */
export function appendPresent(
  cache: ModelCache<KVCache>,
  graph: Graph,
  present: Generated['past_key_values'],
): void {
  const start = cache.offset;
  const tail = (input: StateInput): HostInput =>
    tailOf(present[input.name] as PeerTensor, input, start);
  graph.layers.forEach(({ keys, values }, index) => {
    cache.layers[index].append(tail(keys), tail(values));
  });
}

function toPeer(tensor: Tensor, TensorClass: PeerTensorClass, loan: Loan): PeerTensor {
  const { dtype, size, shape, byteLength } = tensor;
  // ONNX Runtime takes f16 as a Uint16Array, whether or not Node has a Float16Array.
  const ArrayType = dtype === 'f32' ? Float32Array : Uint16Array;
  const data = tensor.readInto(new ArrayType(loan.take(byteLength), 0, size));
  return new TensorClass(dtype === 'f32' ? 'float32' : 'float16', data, [...shape]);
}

function tailOf(tensor: PeerTensor, { dtype, heads, dim }: StateInput, start: number): HostInput {
  const ArrayType = dtype === 'f32' ? Float32Array : Uint16Array;
  const { buffer, byteOffset } = tensor.data as ArrayBufferView<ArrayBuffer>;
  const tokens = tensor.dims[2];
  const all = new ArrayType(buffer, byteOffset, heads * tokens * dim);
  const shape = [1, heads, tokens - start, dim];
  if (start === 0) return { data: all, shape, dtype, layout: 'BHTD' };

  const headLength = (tokens - start) * dim;
  const data = newHostArray<Float32Array | Uint16Array>(ArrayType, heads * headLength);
  for (let head = 0; head < heads; head++) {
    const end = (head + 1) * tokens * dim;
    data.set(all.subarray(end - headLength, end), head * headLength);
  }
  return { data, shape, dtype, layout: 'BHTD' };
}
