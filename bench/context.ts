// Whether time and memory stay in proportion as a row grows.

import type { KVCache } from 'metal-kv';

import { costRow, sample, type Suite } from './harness';
import { cpuTarget, GEOMETRY, openBenchDevice, randomTensor, timedOn } from './support/device';
import { newModel, step } from './support/model';

const [SHORT, LONG] = [4096, 131072];
const LAYERS = 8;
const CHUNK = 512;

export const suite: Suite = {
  title: 'Long contexts',
  setting:
    '8 layers grow to 131,072 tokens in chunks of 512, with no `initialize`. Memory is ' +
    "the device's `reservedBytes`, at the length from 4,096 on where it is furthest above the K/V.",
  async *run() {
    using device = openBenchDevice();
    const { kvHeads, headDim } = GEOMETRY;
    const chunk = randomTensor(device, [1, CHUNK, kvHeads, headDim]);
    const query = randomTensor(device, [1, 1, 32, headDim], 'f32');
    const out = randomTensor(device, [1, 1, 32, headDim], 'f32');
    const inputBytes = device.memory().reservedBytes;

    const long = newModel(device, LAYERS);
    const memoryRows = [];
    while (long.offset < LONG) {
      step(long, chunk);
      if (long.offset < SHORT) continue;
      memoryRows.push(
        costRow({
          work: `Memory, at ${long.offset.toLocaleString('en-US')} tokens`,
          unit: 'B',
          ours: device.memory().reservedBytes - inputBytes,
          reference: { name: 'its K/V', value: long.byteLength },
          target: 1.05,
        }),
      );
    }

    const short = long.fork();
    short.rewind(SHORT);
    const perToken = (layers: readonly KVCache[]) => {
      const run = timedOn(device, () => layers.forEach((layer) => layer.attend(query, { out })));
      return async () => (await run()) / layers.length / layers[0].offset;
    };
    const times = await sample({
      short: perToken(short.layers),
      long: perToken(long.layers.slice(-1)),
    });
    yield costRow({
      work: 'Decode attention for each token, at 131,072',
      unit: 's',
      ours: times.long,
      reference: { name: 'at 4,096', value: times.short },
      target: cpuTarget(device, 1.2),
    });
    yield memoryRows.reduce((worst, row) => (row.ratio > worst.ratio ? row : worst));
  },
};
