// What a scheduler pays for a step: mixing a chunk with decodes, the fixed cost, and many rows.

import { createRequire } from 'node:module';
import { resolve } from 'node:path';

import * as current from 'metal-kv';
import { type Device, KVCache } from 'metal-kv';

import {
  type Contender,
  costRow,
  type Row,
  sample,
  seconds,
  skippedRow,
  type Suite,
} from './harness';
import { GEOMETRY, openBenchDevice, randomTensor, randomValues, timedOn } from './support/device';

const QUERY_HEADS = 32;
const CHUNK = 512;
const DECODES = 32;

function batchOf(device: Device, rows: number, length: number): KVCache {
  const batch = new KVCache(device, GEOMETRY);
  using tokens = randomTensor(device, [1, length, GEOMETRY.kvHeads, GEOMETRY.headDim]);
  for (let row = 0; row < rows; row++) {
    using request = batch.makeEmptyBatch();
    request.append(tokens, tokens);
    batch.mergeRows([request]);
  }
  return batch;
}

/** One layer's step, which leaves the batch as it was, and the most memory that it takes. */
function stepOf(batch: KVCache, lengths: number[]): { run(): void; bytes: number } {
  const { device, kvHeads, headDim } = batch;
  const total = lengths.reduce((sum, count) => sum + count);
  const before = device.memory().usedBytes;
  const tokens = randomTensor(device, [1, total, kvHeads, headDim]);
  const queries = randomTensor(device, [1, total, QUERY_HEADS, headDim]);
  const run = (): number => {
    const step = batch.beginStep({ lengths });
    batch.append(tokens, tokens);
    const out = batch.attend(queries);
    const { usedBytes } = device.memory();
    out.dispose();
    step.abort();
    return usedBytes;
  };
  return { run, bytes: run() - before };
}

async function* mixedRows(context: number, rounds: number): AsyncIterable<Row> {
  using device = openBenchDevice();
  const batch = batchOf(device, 1 + DECODES, context);
  const decodes = new Array<number>(DECODES).fill(1);
  const mixed = stepOf(batch, [CHUNK, ...decodes]);
  const parts = [stepOf(batch, [CHUNK, ...decodes.map(() => 0)]), stepOf(batch, [0, ...decodes])];
  const times = await sample(
    {
      mixed: timedOn(device, mixed.run),
      apart: timedOn(device, () => parts.forEach((part) => part.run())),
    },
    { rounds },
  );
  const work = `A chunk of ${CHUNK} with ${DECODES} decodes, at ${context.toLocaleString('en-US')} tokens`;
  const apart = (value: number) => ({ name: 'the two apart', value });
  yield costRow({ work, unit: 's', ours: times.mixed, reference: apart(times.apart), target: 1.1 });
  const reference = apart(parts[0].bytes + parts[1].bytes);
  yield costRow({ work: 'Its memory', unit: 'B', ours: mixed.bytes, reference, target: 1.1 });
}

const SMOL = { layers: 30, kvHeads: 3, queryHeads: 9, headDim: 64, context: 16, passes: 200 };

/** The seconds that one layer of SmolLM2 spends on append, attend and read, from host arrays. */
function smallCalls(library: typeof current, inSteps: boolean): Contender {
  const { layers, kvHeads, queryHeads, headDim, context, passes } = SMOL;
  const device = library.openDevice({ threads: 1 });
  const newLayer = () => new library.KVCache(device, { kvHeads, headDim });
  const model = new library.ModelCache(Array.from({ length: layers }, newLayer));
  const prompt = randomValues((context - 1) * kvHeads * headDim);
  for (const layer of model.layers) layer.append(prompt, prompt);
  const token = randomValues(kvHeads * headDim);
  const queries = { data: randomValues(queryHeads * headDim), shape: [1, 1, queryHeads, headDim] };
  const result = new Float32Array(queryHeads * headDim);

  return () => {
    let total = 0;
    for (let pass = 0; pass < passes; pass++) {
      const start = performance.now();
      const step = inSteps ? model.beginStep({ lengths: [1] }) : undefined;
      for (const layer of model.layers) {
        layer.append(token, token);
        const out = layer.attend(step ? queries.data : queries);
        out.readInto(result);
        out.dispose();
      }
      step?.commit();
      total += performance.now() - start;
      model.rewind(context - 1);
    }
    return total / 1000 / passes / layers;
  };
}

async function* smallCallRows(): AsyncIterable<Row> {
  const work = `Append, attend and read at ${SMOL.context} tokens`;
  const folder = process.env.METAL_KV_BENCH_BASELINE;
  if (!folder) {
    yield skippedRow(work, 'set METAL_KV_BENCH_BASELINE to a built checkout of another release');
    return;
  }
  const baseline = createRequire(__filename)(resolve(folder)) as typeof current;
  const times = await sample(
    {
      baseline: smallCalls(baseline, false),
      plain: smallCalls(current, false),
      step: smallCalls(current, true),
    },
    { rounds: 15, warmUp: 3 },
  );
  const row = { unit: 's', reference: { name: 'the baseline', value: times.baseline } } as const;
  yield costRow({ ...row, work: `${work}, in a step`, ours: times.step, target: 0.5 });
  yield costRow({ ...row, work: 'The same without a step', ours: times.plain, target: 0.5 });
}

/** The seconds for each row, to make and admit so many one by one, and then to dispose them all. */
function turnOver(device: Device, rows: number, contiguous: boolean): Contender {
  const options = { kvHeads: 1, headDim: 64, maxTokens: 32, contiguous };
  const tokens = randomValues(4 * options.headDim);
  return async () => {
    const time = await seconds(() => {
      const batch = new KVCache(device, options);
      const requests = Array.from({ length: rows }, () => {
        const request = batch.makeEmptyBatch();
        request.append(tokens, tokens);
        batch.mergeRows([request]);
        return request;
      });
      for (const cache of [...requests, batch]) cache.dispose();
    });
    return time / rows;
  };
}

async function turnOverRow(contiguous: boolean): Promise<Row> {
  using device = openBenchDevice();
  const [few, many] = [1000, 10_000].map((rows) => turnOver(device, rows, contiguous));
  const times = await sample({ few, many }, { rounds: 7, warmUp: 2 });
  return costRow({
    work: `Admitting and disposing one of 10,000 ${contiguous ? 'contiguous ' : ''}rows`,
    unit: 's',
    ours: times.many,
    reference: { name: 'one of 1,000', value: times.few },
    target: 2,
  });
}

export const suite: Suite = {
  title: 'Steps',
  setting:
    'The mixed step is one layer with 32 query heads, from `beginStep` to its end, and its memory ' +
    'is the peak of `usedBytes` with its inputs and result. The small calls are per layer of ' +
    'SmolLM2 (3 KV heads and 9 query heads of 64), from and to host arrays; their baseline is the ' +
    'release `5d9ae51`. Ten times the rows would cost ten times as much each, if the ' +
    'work were quadratic.',
  async *run() {
    yield* mixedRows(512, 9);
    yield* mixedRows(5120, 3);
    yield* smallCallRows();
    yield await turnOverRow(false);
    yield await turnOverRow(true);
  },
};
