import { KVCache } from '../../caches/kv-cache';
import { ModelCache } from '../../caches/model-cache';
import type { Device } from '../../device/device';
import { sample } from './checks';

const LAYERS = 8;
const TOKENS = 4096;
const QUERY_HEADS = 32;
const GEOMETRY = { kvHeads: 8, headDim: 128, dtype: 'f16' } as const;
const MILLISECONDS = 300;

export const WORKLOAD =
  `decode attention, ${LAYERS} layers of ${TOKENS} ${GEOMETRY.dtype} tokens, ` +
  `${QUERY_HEADS} heads over ${GEOMETRY.kvHeads} of ${GEOMETRY.headDim}`;

/** The median step of `WORKLOAD`, waiting for each as a decoder does. */
export function measureSpeed(device: Device): string {
  const { kvHeads, headDim } = GEOMETRY;
  const tensor = (...shape: number[]) => device.tensor(sample(0, ...shape).data, shape);
  using chunk = tensor(1, 64, kvHeads, headDim);
  using query = tensor(1, 1, QUERY_HEADS, headDim);
  using out = tensor(1, 1, QUERY_HEADS, headDim);
  using model = new ModelCache(Array.from({ length: LAYERS }, () => new KVCache(device, GEOMETRY)));
  for (const layer of model.layers) while (layer.offset < TOKENS) layer.append(chunk, chunk);

  const step = (): number => {
    const start = performance.now();
    for (const layer of model.layers) layer.attend(query, { out });
    device.synchronize();
    return performance.now() - start;
  };
  step(); // It makes the pipelines, or starts the threads.
  const times: number[] = [];
  const end = performance.now() + MILLISECONDS;
  while (times.length < 3 || performance.now() < end) times.push(step());

  const median = times.sort((a, b) => a - b)[times.length >> 1];
  const gigabytes = model.byteLength / median / 1e6;
  return `${median.toFixed(2)} ms a step, reading K/V at ${gigabytes.toFixed(1)} GB/s`;
}
