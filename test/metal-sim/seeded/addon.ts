import { readFileSync } from 'node:fs';
import { createRequire } from 'node:module';
import { join } from 'node:path';
import { buildAddon } from '../../../tools/metal-sim/build';
import type { Simulator } from '../simulator';
import { describeSimulator } from './suite';

export let simulator: Simulator;
/** Runs a scenario, or else the kernel of that name. */
export let run: (name: string, faulty?: boolean) => { words?: Uint32Array; error?: string };

export const range = (count: number, at: (index: number) => number) =>
  Array.from({ length: count }, (_, index) => at(index));

export const wordsOf = (name: string, count: number, faulty = false) =>
  Array.from(run(name, faulty).words!.subarray(0, count));

/** Expects the right version to pass and leak nothing. Gives the results of the faulty one. */
export function expectCaught(name: string, violation: RegExp) {
  const before = simulator.live();
  // Twice, since the order of the threads changes from one dispatch to the next.
  for (let turn = 0; turn < 2; turn++) expect(run(name, false).error).toBeUndefined();
  simulator.drain();
  expect(simulator.violations()).toEqual([]);
  expect(simulator.live()).toEqual(before);

  return [0, 1].map(() => {
    const result = run(name, true);
    simulator.drain();
    expect(simulator.violations()[0]).toMatch(violation);
    return result;
  });
}

/** A suite whose tests start with default settings, and must leave no violation unread. */
export function describeSeeded(name: string, body: () => void): void {
  describeSimulator(name, () => {
    beforeAll(async () => {
      const sources = ['module.mm', 'scenarios.mm', 'queues.mm', 'limits.mm'];
      const path = await buildAddon({
        name: 'seeded',
        sources: [
          ...sources.map((file) => join(__dirname, file)),
          'tools/metal-sim/addon/simulator.cc',
        ],
        includes: ['tools/metal-sim'],
        shader: ['kernels.metal', 'matrices.metal']
          .map((file) => `#line 1 "${file}"\n${readFileSync(join(__dirname, file), 'utf8')}`)
          .join(''),
      });
      ({ simulator, run } = createRequire(__filename)(path));
    }, 600_000);

    beforeEach(() => {
      simulator.reset();
      simulator.configure({ profile: 'standard', quiet: true });
    });

    afterEach(() => {
      simulator.drain();
      simulator.reset();
      expect(simulator.violations()).toEqual([]);
    });

    body();
  });
}
