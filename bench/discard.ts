// A context shift, beside a memcpy of the tokens that it moves.

import { type Device, KVCache, type KVCacheOptions, ModelCache, ropeFromConfig } from 'metal-kv';

import { costRow, type Row, sample, type Suite } from './harness';
import { cpuTarget, openBenchDevice, randomTensor, timedOn } from './support/device';
import { Limits } from './support/limits';

const LAYERS = 30;
const HEADS = { kvHeads: 3, headDim: 64 };
const ROPE = ropeFromConfig({ model_type: 'llama', head_dim: 64, rope_theta: 100_000 });
const KEPT = 4;

interface Case {
  work: string;
  tokens: number;
  options?: Partial<KVCacheOptions>;
  /** Whether a fork holds the pages too, so that the moved tokens need new ones. */
  isShared?: boolean;
  target?: number;
}

const CASES: Case[] = [
  { work: '8,192 tokens', tokens: 8192, target: 3 },
  { work: '81,920 tokens', tokens: 81920, target: 3 },
  { work: '8,192 tokens that a fork shares', tokens: 8192, isShared: true, target: 3 },
  { work: '8,192 tokens in q8', tokens: 8192, options: { dtype: 'q8' } },
  {
    work: '8,192 tokens in q4, with `rotate` and `exactTokens: 32`',
    tokens: 8192,
    options: { dtype: 'q4', rotate: true, exactTokens: 32 },
  },
];

async function measure(device: Device, limits: Limits, each: Case): Promise<Row> {
  const { work, tokens, options, isShared, target } = each;
  const layers = Array.from(
    { length: LAYERS },
    () => new KVCache(device, { ...HEADS, ...options }),
  );
  using model = new ModelCache(layers);
  using half = randomTensor(device, [1, tokens / 2, HEADS.kvHeads, HEADS.headDim]);
  // One token less than half, so that every token moves to another slot of its page.
  const shift = timedOn(device, () => model.discard(KEPT, KEPT + tokens / 2 - 1, { rope: ROPE }));
  const discard = async (): Promise<number> => {
    model.reset();
    for (const layer of [...layers, ...layers]) layer.append(half, half);
    device.synchronize();
    const fork = isShared ? model.fork() : undefined;
    const time = await shift();
    fork?.dispose();
    return time;
  };
  const moved = (tokens / 2 - KEPT + 1) * model.bytesPerToken();
  const times = await sample({ discard, memcpy: limits.memcpy(moved) }, { rounds: 7 });
  const reference = { name: 'memcpy', value: times.memcpy };
  return costRow({
    work,
    unit: 's',
    ours: times.discard,
    reference,
    target: cpuTarget(device, target),
  });
}

export const suite: Suite = {
  title: 'Context shift',
  setting:
    "`discard` of half of a row's tokens in 30 layers of SmolLM2's shape, in f16 unless the row " +
    'says otherwise, beside a `memcpy` of the tokens that move.',
  async *run() {
    using limits = new Limits();
    for (const each of CASES) {
      using device = openBenchDevice();
      yield await measure(device, limits, each);
    }
  },
};
