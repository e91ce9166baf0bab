// Attention that is bound by arithmetic, not by memory: prefill, MLA, drafts and shared prefixes.

import type { Device } from 'metal-kv';

import { costRow, type Row, sample, speedRow, type Suite } from './harness';
import { Attention, DECODE, operationsOf, PREFILL, type Shape } from './support/attention';
import { cpuTarget, openBenchDevice } from './support/device';
import { Limits } from './support/limits';
import { peerRows, race, Rivals } from './support/rivals';

const MLA: Shape = { ...DECODE, kvHeads: 1, queryHeads: 128, headDim: 512 + 64, valueDim: 512 };

const CASES: Record<string, { shape: Shape; targets: { peak?: number; peers?: number } }> = {
  Prefill: { shape: PREFILL, targets: { peers: 1.25 } },
  'MLA decode': { shape: MLA, targets: { peers: 1 } },
  '4 queries a row': { shape: { ...DECODE, queries: 4 }, targets: { peak: 0.65 } },
};

async function sharedPrefixRow(device: Device): Promise<Row> {
  const [rows, sharedTokens] = [16, 4096];
  const lengths = Array<number>(rows).fill(sharedTokens + 1);
  const forks = new Attention(device, { ...DECODE, lengths }, { sharedTokens });
  const oneRow = new Attention(device, { ...DECODE, queries: rows });
  const times = await sample({ forks: forks.run, oneRow: oneRow.run });
  return costRow({
    work: '16 rows on one prefix',
    unit: 's',
    ours: times.forks,
    reference: { name: '16 queries of one row', value: times.oneRow },
    target: cpuTarget(device, 1.1),
  });
}

export const suite: Suite = {
  title: 'Attention with many queries',
  setting:
    'Prefill is the last 512 queries of 4,096 tokens. MLA decode has 128 heads over 4,096 ' +
    'latents of 512 + 64. The other rows are as in `decode`. Times are for one layer. Our cache ' +
    'is f16, and each peer has f16 or f32, whichever is faster. On the CPU, mlx-lm is left out: ' +
    'it is far behind in `decode`, and would take minutes.',
  async *run() {
    using device = openBenchDevice();
    using limits = new Limits();
    using rivals = new Rivals(device, ['ggml', 'ONNX Runtime']);
    yield* rivals.missing;

    for (const [work, { shape, targets }] of Object.entries(CASES)) {
      const ours = new Attention(device, shape);
      const operations = operationsOf(shape);
      const peers = await rivals.of(ours, ['f16', 'f32']);
      const others = { peak: limits.multiplyAdd(operations) };
      const { times, ranking } = await race(ours, peers, others, { rounds: 5 });
      if (device.backend === 'cpu') {
        const reference = { name: 'FMA peak', value: operations / times.peak };
        const rate = operations / times.ours;
        yield speedRow({ work, unit: 'flop/s', ours: rate, reference, target: targets.peak });
      }
      yield* peerRows(work, times.ours, ranking, cpuTarget(device, targets.peers));
    }
    yield await sharedPrefixRow(device);
  },
};
