// What a second thread gains, beside what it gains in a loop that has nothing to coordinate.

import { availableParallelism } from 'node:os';

import { type Contender, type Row, sample, skippedRow, speedRow, type Suite } from './harness';
import { Attention, DECODE, operationsOf, PREFILL, type Shape } from './support/attention';
import { openBenchDevice } from './support/device';
import { Limits } from './support/limits';

export const suite: Suite = {
  title: 'Two threads',
  setting: 'The speed on two threads of the CPU over that on one, in f16.',
  async *run() {
    if (availableParallelism() < 2) {
      yield skippedRow('Two threads', 'this machine has one core');
      return;
    }
    using limits = new Limits();
    yield gainRow('Decode attention', DECODE, 'plain read', 31, (ours, threads) =>
      ours.plainRead(limits, threads),
    );
    yield gainRow('Prefill attention', PREFILL, 'FMA loop', 7, async (_, threads) =>
      limits.multiplyAdd(operationsOf(PREFILL), threads),
    );
  },
};

async function gainRow(
  work: string,
  shape: Shape,
  name: string,
  rounds: number,
  limit: (ours: Attention, threads: number) => Promise<Contender>,
): Promise<Row> {
  using single = openBenchDevice({ backend: 'cpu', threads: 1 });
  using double = openBenchDevice({ backend: 'cpu', threads: 2 });
  const [one, two] = [new Attention(single, shape), new Attention(double, shape)];
  const times = await sample(
    { one: one.run, limitOne: await limit(one, 1), two: two.run, limitTwo: await limit(two, 2) },
    { rounds },
  );
  const reference = { name, value: times.limitOne / times.limitTwo };
  return speedRow({ work, unit: '×', ours: times.one / times.two, reference, target: 0.9 });
}
