// Attention that is bound by arithmetic, not by memory: prefill, and MLA decode.

import { speedRow, type Suite } from './harness';
import { Attention, DECODE, operationsOf, PREFILL, type Shape } from './support/attention';
import { cpuTarget, openBenchDevice } from './support/device';
import { Limits } from './support/limits';
import { peerRows, race, Rivals } from './support/rivals';

const CASES: Record<string, Shape> = {
  Prefill: PREFILL,
  'MLA decode': { ...DECODE, kvHeads: 1, queryHeads: 128, headDim: 512 + 64, valueDim: 512 },
};

export const suite: Suite = {
  title: 'Prefill and MLA attention',
  setting:
    'Prefill is the last 512 queries of 4,096 tokens. MLA decode has 128 heads over 4,096 ' +
    'latents of 512 + 64. Times are for one layer. Our cache is f16, and each peer has f16 or ' +
    'f32, whichever is faster. On the CPU, mlx-lm is left out: it is far behind in `decode`, and ' +
    'would take minutes.',
  async *run() {
    using device = openBenchDevice();
    using limits = new Limits();
    using rivals = new Rivals(device, ['ggml', 'ONNX Runtime']);
    yield* rivals.missing;

    for (const [work, shape] of Object.entries(CASES)) {
      const ours = new Attention(device, shape);
      const operations = operationsOf(shape);
      const peers = await rivals.of(ours, ['f16', 'f32']);
      const others = { peak: limits.multiplyAdd(operations) };
      const { times, ranking } = await race(ours, peers, others, { rounds: 5 });
      if (device.backend === 'cpu') {
        const reference = { name: 'FMA peak', value: operations / times.peak };
        yield speedRow({ work, unit: 'flop/s', ours: operations / times.ours, reference });
      }
      yield* peerRows(work, times.ours, ranking, cpuTarget(device, 1));
    }
  },
};
