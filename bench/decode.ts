// Decode attention in each storage type, beside the read bandwidth and every peer.

import type { StorageType } from 'metal-kv';

import type { Suite } from './harness';
import { Attention, DECODE } from './support/attention';
import { cpuTarget, openBenchDevice } from './support/device';
import { Limits } from './support/limits';
import { peerRows, race, Rivals } from './support/rivals';

interface Case {
  dtype: StorageType;
  /** As many as hold about 134 MB. */
  layers: number;
  targets: { read?: number; ggml: number; otherPeers?: number; f16?: number };
}

const CASES: Case[] = [
  { dtype: 'f32', layers: 4, targets: { ggml: 1.5, otherPeers: 1.5 } },
  { dtype: 'f16', layers: 8, targets: { read: 0.8, ggml: 2.5, otherPeers: 2.5 } },
  { dtype: 'bf16', layers: 8, targets: { ggml: 1.5, otherPeers: 1.5 } },
  { dtype: 'q8', layers: 15, targets: { ggml: 3, f16: 1 } },
  { dtype: 'q4', layers: 28, targets: { ggml: 3, f16: 1 } },
];

export const suite: Suite = {
  title: 'Decode attention',
  setting:
    'One query of 32 heads over 4,096 tokens, with as many layers as hold 134 MB of K/V (8 in ' +
    'f16). Times are for one layer. Each peer keeps its cache in the same type as we do.',
  async *run() {
    using device = openBenchDevice();
    using limits = new Limits();
    using rivals = new Rivals(device);
    const f16 = new Attention(device, DECODE);
    yield* rivals.missing;

    for (const { dtype, layers, targets } of CASES) {
      const ours = new Attention(device, { ...DECODE, layers }, dtype);
      const others = { read: await ours.plainRead(limits), f16: f16.run };
      const { times, ranking } = await race(ours, await rivals.of(ours), others);
      yield* ours.readRows(dtype, times, targets.read);
      if (targets.f16) {
        const reference = { name: 'our f16', value: times.f16 };
        yield* peerRows(dtype, times.ours, [reference], cpuTarget(device, targets.f16));
      }
      for (const peer of ranking) {
        const target = peer.name.startsWith('ggml') ? targets.ggml : targets.otherPeers;
        yield* peerRows(dtype, times.ours, [peer], cpuTarget(device, target));
      }
    }
  },
};
