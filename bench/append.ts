// The cache's share of a decode step, which is one token for each layer, beside mlx-lm.

import type { AppendInput, Device } from 'metal-kv';

import { type Contender, sample, skippedRow, speedRow, type Suite } from './harness';
import { cpuTarget, GEOMETRY, openBenchDevice } from './support/device';
import { checkDigest, markedTokens, type Model, newModel, prefill, step } from './support/model';
import { NOT_INSTALLED, startMlx } from './support/peers';

const TOKENS = 4096;
const LAYERS = 8;
/** As many as mlx-lm makes room for at a time, so that each sample of `grow` meets one stall. */
const STEPS = 256;
const PROMPT_MARK = 2;

/** The seconds of each of `STEPS` steps. */
function decode(model: Model, token: AppendInput): number[] {
  return Array.from({ length: STEPS }, () => {
    const start = performance.now();
    step(model, token);
    model.device.synchronize();
    return (performance.now() - start) / 1000;
  });
}

/** The mean step, in pages that have been written before. */
function warmStep(model: Model, token: AppendInput): Contender {
  return () => {
    model.rewind(TOKENS);
    return decode(model, token).reduce((sum, time) => sum + time) / STEPS;
  };
}

/** The slowest step of a new cache, which takes its pages from the device as it grows. */
function slowestStep(device: Device): number {
  // The prompt stays, or else the steps could reuse its memory.
  using prompt = markedTokens(device, 1, TOKENS, PROMPT_MARK);
  using token = markedTokens(device, 1, 1);
  using model = newModel(device, LAYERS);
  step(model, prompt);
  device.synchronize();
  return Math.max(...decode(model, token));
}

function slowestStepOnNewDevice(): number {
  using device = openBenchDevice();
  return slowestStep(device);
}

export const suite: Suite = {
  title: 'One-token append',
  setting:
    'A step appends one token to each of 8 layers of 4,096, from JavaScript, and waits for it. ' +
    'A sample is 256 steps. A growing cache has had no `initialize`. In a warm pool it reuses ' +
    "memory, as mlx-lm's `malloc` does here. In a cold one, a step waits for a page fault " +
    'whenever it is the first to touch a huge page.',
  async *run() {
    using device = openBenchDevice();
    using mlx = startMlx(device.backend);
    const options = { ...GEOMETRY, layers: LAYERS, tokens: TOKENS, steps: STEPS };
    const theirs = await mlx?.job<{ append: number; grow: number; digest: number[] }>(
      'decoding',
      options,
    );
    if (!theirs) {
      yield skippedRow('Beside mlx-lm', NOT_INSTALLED);
      return;
    }

    const model = newModel(device, LAYERS);
    model.initialize(1, TOKENS + STEPS);
    prefill(model, TOKENS, PROMPT_MARK);
    const tensor = warmStep(model, markedTokens(device, 1, 1));
    const array = warmStep(model, new Float32Array(GEOMETRY.kvHeads * GEOMETRY.headDim).fill(1));
    const warm = await sample({ tensor, array, mlx: theirs.append }, { rounds: 15, warmUp: 5 });
    checkDigest(model, await theirs.digest());
    const reference = { name: 'mlx-lm', value: warm.mlx };
    const target = cpuTarget(device, 15);
    yield speedRow({ work: 'Step, from tensors', unit: 's', ours: warm.tensor, reference, target });
    yield speedRow({ work: 'Step, from a `Float32Array`', unit: 's', ours: warm.array, reference });

    const slowest = await sample({
      warm: () => slowestStep(device),
      cold: slowestStepOnNewDevice,
      mlx: theirs.grow,
    });
    for (const pool of ['warm', 'cold'] as const) {
      yield speedRow({
        work: `Slowest step while growing, ${pool} pool`,
        unit: 's',
        ours: slowest[pool],
        reference: { name: 'mlx-lm', value: slowest.mlx },
        target: cpuTarget(device, pool === 'warm' ? 20 : undefined),
      });
    }
  },
};
