// Decode attention in each storage type, beside the read bandwidth and every peer.

import type { Suite } from './harness';
import { Attention, DECODE, type Setup } from './support/attention';
import { cpuTarget, openBenchDevice } from './support/device';
import { Limits } from './support/limits';
import { peerRows, race, Rivals } from './support/rivals';

interface Case {
  /** A name says that the peers have nothing like it. */
  name?: string;
  setup: Setup;
  /** As many as hold about 134 MB. */
  layers: number;
  targets: { ggml?: number; otherPeers?: number; f16?: number };
}

const NEARLY_LOSSLESS = { rotate: true, exactTokens: 32 };

const CASES: Case[] = [
  { setup: { dtype: 'f32' }, layers: 4, targets: { ggml: 1.5, otherPeers: 1.5 } },
  { setup: { dtype: 'f16' }, layers: 8, targets: { ggml: 3, otherPeers: 2.5 } },
  { setup: { dtype: 'bf16' }, layers: 8, targets: { ggml: 1.5, otherPeers: 1.5 } },
  ...(
    [
      ['q8', 15],
      ['q4', 28],
    ] as const
  ).flatMap(([dtype, layers]): Case[] => [
    { setup: { dtype }, layers, targets: { ggml: 3, f16: 1.3 } },
    {
      name: `${dtype} with \`rotate\` and \`exactTokens: 32\``,
      setup: { dtype, ...NEARLY_LOSSLESS },
      layers,
      targets: { f16: 1.2 },
    },
    {
      name: `${dtype} with large channels`,
      setup: { dtype, largeChannels: true },
      layers,
      targets: {},
    },
  ]),
];

/** The share of a plain read that f16 should reach. Narrower vectors leave it more arithmetic. */
const F16_READ_TARGETS: Record<string, number> = { 'CPU (avx2)': 0.7, 'CPU (avx512)': 0.85 };

export const suite: Suite = {
  title: 'Decode attention',
  setting:
    'One query of 32 heads over 4,096 tokens, with as many layers as hold 134 MB of K/V (8 in ' +
    'f16). Times are for one layer. Each peer keeps its cache in the same type as we do. ' +
    'Each type is set beside the slower of a plain read and its arithmetic alone. Large channels ' +
    'are two of each key that are 100 times the rest, which makes scoring take a second pass.',
  async *run() {
    using device = openBenchDevice();
    using limits = new Limits();
    using rivals = new Rivals(device);
    const f16 = new Attention(device, DECODE);
    yield* rivals.missing;

    for (const { name, setup, layers, targets } of CASES) {
      const ours = new Attention(device, { ...DECODE, layers }, setup);
      const work = name ?? ours.dtype;
      const others = { ...(await ours.decodeLimits(limits)), f16: f16.run };
      const { times, ranking } = await race(ours, name ? [] : await rivals.of(ours), others);
      yield* ours.limitRows(
        work,
        times,
        work === 'f16' ? F16_READ_TARGETS[device.name] : undefined,
      );
      if (ours.dtype.startsWith('q')) {
        const reference = { name: 'our f16', value: times.f16 };
        yield* peerRows(work, times.ours, [reference], cpuTarget(device, targets.f16));
      }
      for (const peer of ranking) {
        const target = peer.name.startsWith('ggml') ? targets.ggml : targets.otherPeers;
        yield* peerRows(work, times.ours, [peer], cpuTarget(device, target));
      }
    }
  },
};
