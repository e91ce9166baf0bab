// Rotated planes, written and fetched. test/native checks the CPU's bits against their definition.

import { Plane } from '../../lib/device/dtype';
import { describeBackends, describeMetal } from '../support/devices';
import { seeded } from '../support/random';
import { awkwardGroups } from './awkward';
import { Rig } from './operations';
import { Pages } from './pages';

const rotated = (dtype, heads, dim, groupSize, scaleDtype) =>
  new Plane('keys', dtype, heads, dim, groupSize, scaleDtype, true);

describeMetal('rotated planes on Metal and on the CPU', (open) => {
  const values = awkwardGroups(2000);
  const cases = {
    'one block a head': [rotated('q4', 3, 64, 64, 'f16'), rotated('q8', 3, 128, 32, 'bf16')],
    'three blocks a head': [rotated('q8', 2, 96, 32, 'f32'), rotated('q4', 7, 192, 64, 'bf16')],
    'the largest blocks': [rotated('q8', 3, 512, 128, 'f16'), rotated('q8', 1, 256, 32, 'f32')],
    'plain planes beside them': [
      new Plane('keys', 'f16', 2, 5),
      rotated('q4', 2, 32, 32, 'f16'),
      new Plane('keys', 'q8', 1, 64, 32),
    ],
  };

  describe.each(Object.entries(cases))('with %s', (_, planes) => {
    function expectSameOnBoth(pageTokens, run) {
      const [metal, cpu] = ['metal', 'cpu'].map((backend) => {
        using rig = new Rig(open({}, backend));
        return Buffer.concat(run(new Pages(rig, planes, 30, { pageTokens })));
      });
      expect(metal.findIndex((byte, i) => byte !== cpu[i])).toBe(-1);
    }

    test.each([
      ['BTHD', 'f32'],
      ['BHTD', 'f16'],
    ])('store the same codes from %s, and fetch the same %s', (layout, dtype) => {
      expectSameOnBoth(8, (pages) => {
        pages.write(values, { layout });
        return [...pages.read(), ...pages.fetch({ layout, dtype, pad: 2 })];
      });
    });

    test('store the same codes in a ring', () => {
      expectSameOnBoth(30, (pages) => {
        pages.write(values, { ring: { capacity: 30, sinks: 0 }, position: 47 });
        return pages.read();
      });
    });
  });
});

describeBackends('a rotated plane', (open) => {
  /** Two heads of 96, so six blocks, which go in and come out again. */
  function roundTrip(scaleDtype, change) {
    const random = seeded(1);
    const values = Float32Array.from({ length: 192 }, () => 2 * random() - 1);
    change(values);
    using rig = new Rig(open());
    const pages = new Pages(rig, [rotated('q8', 2, 96, 32, scaleDtype)], 1);
    pages.write(values);
    return { values, fetched: new Float32Array(pages.fetch()[0].buffer) };
  }

  test('stores a NaN as 0, and spoils nothing beside it', () => {
    const { values, fetched } = roundTrip('f16', (values) => (values[40] = NaN));
    const errors = fetched.map((value, i) => Math.abs(value - (values[i] || 0)));
    expect(Math.max(...errors)).toBeLessThan(0.02);
  });

  test.each([
    ['f16', 65504],
    ['f32', 2 ** 118],
  ])('clamps an infinity with %s scales, and spoils no other block', (scaleDtype, limit) => {
    const { values, fetched } = roundTrip(scaleDtype, (values) => (values[41] = -Infinity));
    expect(fetched[41] / limit).toBeCloseTo(-1, 1);
    expect(fetched.every(Number.isFinite)).toBe(true);
    const errors = fetched.map((value, i) => (i >> 5 === 1 ? 0 : Math.abs(value - values[i])));
    expect(Math.max(...errors)).toBeLessThan(0.02);
  });
});
