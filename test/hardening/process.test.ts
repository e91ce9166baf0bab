import { BACKENDS } from '../support/devices';
import { programsIn } from '../support/processes';

const runProgram = programsIn(__dirname);

test('a process survives workers that are terminated while they load the addon', async () => {
  expect(await runProgram('loading-workers')).toEqual(new Array(12).fill(1));
});

describe.each(BACKENDS)('a process (%s)', (backend) => {
  test('survives eight workers that are terminated in the middle of their work', async () => {
    const { exitCodes, own } = await runProgram('workers', [], { backend });
    expect(exitCodes).toEqual(new Array(8).fill(1));
    expect(own).toBeCloseTo(0.5);
  });

  test.each(['forget', 'dispose', 'await', 'dispose while awaiting', 'process.exit'])(
    'exits with work in flight: %s',
    async (ending) => expect(await runProgram('exit', [ending], { backend })).toBe(backend),
  );

  test('collects forgotten handles and devices', async () => {
    const { usedBefore, leftOver, freedMiB } = await runProgram('collect', [], { backend });
    expect([usedBefore > 0, leftOver]).toEqual([true, 0]);
    expect(freedMiB).toBeGreaterThan(200);
  });
});
