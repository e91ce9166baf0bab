// Moving a whole prompt into the cache and out of it, beside memcpy.

import { sample, speedRow, type Suite } from './harness';
import { cpuTarget, GEOMETRY, openBenchDevice, randomTensor, timedOn } from './support/device';
import { Limits } from './support/limits';
import { newModel } from './support/model';

const TOKENS = 4096;
const LAYERS = 8;
const SHAPE = [1, TOKENS, GEOMETRY.kvHeads, GEOMETRY.headDim];

export const suite: Suite = {
  title: 'Prefill append and fetch',
  setting:
    '8 layers of 4,096 tokens (134 MB), between f16 tensors and an f16 cache, in memory that has ' +
    'been written before.',
  async *run() {
    using device = openBenchDevice();
    using limits = new Limits();
    const model = newModel(device, LAYERS);
    model.initialize(1, TOKENS);
    const layers = model.layers.map((cache) => ({
      cache,
      tensors: { keys: randomTensor(device, SHAPE), values: randomTensor(device, SHAPE) },
    }));
    const append = timedOn(device, () => {
      model.reset();
      for (const { cache, tensors } of layers) cache.append(tensors.keys, tensors.values);
    });
    const fetch = timedOn(device, () => {
      for (const { cache, tensors } of layers) cache.fetch({ out: tensors });
    });

    await append();
    const bytes = model.byteLength;
    const times = await sample({ append, fetch, memcpy: limits.memcpy(bytes) }, { rounds: 21 });
    const reference = { name: 'memcpy', value: bytes / times.memcpy };
    const target = cpuTarget(device, 0.7);
    for (const work of ['append', 'fetch'] as const) {
      yield speedRow({
        work: `\`${work}\``,
        unit: 'B/s',
        ours: bytes / times[work],
        reference,
        target,
      });
    }
  },
};
