// Retiring and admitting requests beside mlx-lm, and the memory of forks.

import type { Device } from 'metal-kv';

import { costRow, type Row, sample, skippedRow, speedRow, type Suite } from './harness';
import { cpuTarget, GEOMETRY, openBenchDevice, timedOn } from './support/device';
import { checkDigest, markedTokens, newModel, prefill, step } from './support/model';
import { NOT_INSTALLED, startMlx } from './support/peers';

const ROWS = 8;
const TOKENS = 2048;
const LAYERS = 8;

/** The seconds to retire the oldest row and take a step, and to admit a new one and take a step. */
type TurnOver = { filter: number; merge: number };

/** A batch in which each new row has the next mark. */
function runningBatch(device: Device, tokens: number) {
  let mark = 0;
  const newcomer = () => prefill(newModel(device, LAYERS), tokens, ++mark);
  const model = newModel(device, LAYERS);
  for (let row = 0; row < ROWS; row++) {
    using request = newcomer();
    model.mergeRows([request]);
  }
  const [few, many] = [markedTokens(device, ROWS - 1, 1), markedTokens(device, ROWS, 1)];
  const keep = Array.from({ length: ROWS - 1 }, (_, row) => row + 1);

  async function turnOver(): Promise<TurnOver> {
    const request = newcomer();
    device.synchronize();
    const retire = timedOn(device, () => {
      model.filterRows(keep);
      step(model, few);
    });
    const admit = timedOn(device, () => {
      model.mergeRows([request]);
      request.dispose();
      step(model, many);
    });
    return { filter: await retire(), merge: await admit() };
  }
  return { model, turnOver };
}

async function* turnOverRows(): AsyncIterable<Row> {
  using device = openBenchDevice();
  using mlx = startMlx(device.backend);
  const options = { ...GEOMETRY, layers: LAYERS, rows: ROWS, tokens: TOKENS };
  const theirs = await mlx?.job<{ turnOver: TurnOver; digest: number[] }>('batching', options);
  if (!theirs) {
    yield skippedRow('Beside mlx-lm', NOT_INSTALLED);
    return;
  }

  // A server has run this code often enough for V8 to have compiled it.
  const rehearsal = runningBatch(device, 64);
  for (let i = 0; i < 500; i++) await rehearsal.turnOver();
  rehearsal.model.dispose();

  const ours = runningBatch(device, TOKENS);
  for (const operation of ['filter', 'merge'] as const) {
    const times = await sample({
      ours: async () => (await ours.turnOver())[operation],
      mlx: async () => (await theirs.turnOver())[operation],
    });
    checkDigest(ours.model, await theirs.digest());
    yield speedRow({
      work: `\`${operation}Rows\` and a step`,
      unit: 's',
      ours: times.ours,
      reference: { name: 'mlx-lm', value: times.mlx },
      target: cpuTarget(device, 200),
    });
  }
}

function forkRow(): Row {
  using device = openBenchDevice();
  const prompt = prefill(newModel(device, LAYERS), 4096);
  const reference = { name: 'the prompt', value: device.memory().usedBytes };
  const forks = Array.from({ length: 64 }, () => prefill(prompt.fork(), 32));
  const ours = device.memory().usedBytes;
  for (const cache of [prompt, ...forks]) cache.dispose();
  const work = '64 forks of 4,096 tokens, each 32 tokens on';
  return costRow({ work, unit: 'B', ours, reference, target: 3 });
}

export const suite: Suite = {
  title: 'Continuous batching',
  setting:
    'A batch of 8 rows of 2,048 tokens in 8 layers drops its oldest row, or takes a new one, and ' +
    'then appends a token to every row and layer. Memory is `usedBytes`.',
  async *run() {
    yield* turnOverRows();
    yield forkRow();
  },
};
