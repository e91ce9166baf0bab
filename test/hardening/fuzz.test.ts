import { BACKENDS } from '../support/devices';
import { runProgram } from './child';

test.each(BACKENDS)(
  'seeded fuzzing finds nothing in the addon or in any parser (%s)',
  async (backend) => {
    const report = await runProgram('fuzz', backend, backend === 'cpu' ? 4000 : 1600);
    // A target that refused everything, or nothing, would have tested little.
    const { storeEntries, ...refusing } = report;
    expect(storeEntries.accepted).toBeGreaterThan(0);
    const oneSided = Object.entries(refusing).filter(
      ([, { accepted, refused }]) => !accepted || !refused,
    );
    expect(oneSided).toEqual([]);
  },
  600_000,
);
