import { KVCache } from 'metal-kv';
import { simulator } from '../support/devices';
import { seeded } from '../support/random';
import { randomInput, take } from '../support/values';

/** For tests of what only a full GPU does, whichever one METAL_SIM asks for. */
export function useStandardGpu() {
  simulator?.configure({ profile: 'standard' });
}

/** Appends device tensors, which go through a kernel where host arrays might not. */
export function appendFromDevice(device, cache, inputs) {
  const tensors = inputs.map(({ data, shape, dtype }) => device.tensor(data, shape, dtype));
  cache.append(...tensors);
  for (const tensor of tensors) tensor.dispose();
}

/** A cache with a row of random tokens for each length. */
export function filledCache(device, options, lengths, random = seeded(1)) {
  const { kvHeads, headDim, valueDim = headDim } = options;
  const cache = new KVCache(device, options);
  for (const length of lengths) {
    using row = cache.makeEmptyBatch();
    const inputs = [headDim, valueDim].map((dim) => randomInput([1, length, kvHeads, dim], random));
    if (length > 0) row.append(inputs[0], inputs[1]);
    cache.mergeRows([row]);
  }
  return cache;
}

/** Attends random queries over random rows: the same numbers on every device. */
export function attendRandom(device, { lengths, heads, queries = 1, extras = {}, ...options }) {
  const random = seeded(2);
  using cache = filledCache(device, options, lengths, random);
  const shape = [lengths.length, queries, heads, options.headDim];
  return take(cache.attend(randomInput(shape, random), extras));
}

/** Has the kernels for a cache built and checked, so that what is counted next is only its own. */
export function warmUp(cache, heads) {
  const { kvHeads, headDim, valueDim } = cache;
  using sample = cache.makeEmptyBatch();
  sample.append(new Float32Array(9 * kvHeads * headDim), new Float32Array(9 * kvHeads * valueDim));
  for (const queries of [1, 2, 8, 9]) {
    sample.attend(randomInput([1, queries, heads, headDim], seeded(3))).dispose();
  }
}

/** The simulator's counters for the work that `run` queues, and the loads of that work. */
export function observe(device, run, { trace = false } = {}) {
  device.synchronize();
  simulator.resetCounters();
  simulator.configure({ trace });
  run();
  device.synchronize();
  simulator.configure({ trace: false });
  return { ...simulator.counters(), loads: simulator.trace() };
}
