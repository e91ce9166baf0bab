// Decode attention away from the usual geometry.

import type { Suite } from './harness';
import { Attention, DECODE, type Shape } from './support/attention';
import { cpuTarget, openBenchDevice } from './support/device';
import { Limits } from './support/limits';
import { peerRows, race, Rivals } from './support/rivals';

const CASES: Record<string, Partial<Shape>> = {
  'Head size 64': { headDim: 64, valueDim: 64, layers: 16 },
  'Head size 256': { headDim: 256, valueDim: 256, layers: 4 },
  '1 query head a group': { queryHeads: 8 },
  '8 query heads a group': { queryHeads: 64 },
  'Ragged batch of 16': { lengths: Array.from({ length: 16 }, (_, i) => 256 * (i + 1)), layers: 1 },
};

export const suite: Suite = {
  title: 'Decode attention in other shapes',
  setting:
    'As in `decode` with f16, but for what each row names, beside the fastest peer. The rows of ' +
    'the batch have 256, 512, … 4,096 tokens.',
  async *run() {
    using device = openBenchDevice();
    using limits = new Limits();
    using rivals = new Rivals(device);
    yield* rivals.missing;

    for (const [work, change] of Object.entries(CASES)) {
      const ours = new Attention(device, { ...DECODE, ...change });
      const others = await ours.decodeLimits(limits);
      const { times, ranking } = await race(ours, await rivals.of(ours), others, { rounds: 7 });
      yield* ours.limitRows(work, times);
      // With one query head a group, the peers are bound by the same read as we are.
      const target = ours.shape.queryHeads > ours.shape.kvHeads ? 1.5 : undefined;
      yield* peerRows(work, times.ours, ranking.slice(0, 1), cpuTarget(device, target));
    }
  },
};
