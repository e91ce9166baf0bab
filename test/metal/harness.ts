import { KVCache } from 'metal-kv';
import { BACKENDS, simulator, trackDevices } from '../support/devices';
import { randomInput, seeded, take } from '../support/values';

export const KiB = 1024;
export const MiB = 1024 * KiB;

const hasMetal = BACKENDS.includes('metal');

function describeIf(condition) {
  return (name, body) =>
    (condition ? describe : describe.skip)(name, () => {
      const open = trackDevices();
      afterEach(() => simulator?.reset());
      body((options = {}, backend = 'metal') => open(backend, options));
    });
}

/** For tests that run on a Mac too. `body` gets `open(options, backend = 'metal')`. */
export const describeMetal = describeIf(hasMetal);

/** For tests that need the simulator's counters or faults. */
export const describeSimulated = describeIf(hasMetal && simulator);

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
