import fc from 'fast-check';
import { describeBackends } from '../support/devices';
import { propertyRuns } from '../support/property';
import { makeDice } from './dice';
import { anyKind, fullKind, makeCache, ringKind } from './kinds';
import { NaiveLayer } from './naive-layer';
import { operations, restoreAndCompare } from './operations';
import { Subject } from './subject';

const ONE_CACHE = [
  'append',
  'append',
  'append',
  'view',
  'store',
  'rewind',
  'rewind',
  'trim',
  'empty',
];
const BATCHES = [
  'append',
  'view',
  'rewind',
  'fork',
  'extract',
  'merge',
  'filter',
  'prefill',
  'round',
  'dispose',
];
const STEPS = [
  ...Array(6).fill('step'),
  'append',
  'rewind',
  'fork',
  'merge',
  'filter',
  'empty',
  'schedule',
];
const SHIFTS = ['append', 'append', 'discard', 'discard', 'fork', 'rewind', 'snapshot', 'restore'];
const SNAPSHOTS = [
  'append',
  'append',
  'rewind',
  'snapshot',
  'restore',
  'restore',
  'splitAndMerge',
  'schedule',
  'fork',
];

function play(device, kinds, steps) {
  const dice = makeDice(0);
  const newSubject = () =>
    new Subject(
      makeCache(device, kinds),
      kinds.map((kind) => new NaiveLayer(kind)),
      dice,
    );
  const world = { device, dice, subjects: [newSubject()], snapshots: [] };
  for (const [name, seed] of steps) {
    Object.assign(dice, makeDice(seed));
    operations[name](world, dice.pick(world.subjects));
    for (const subject of world.subjects) subject.expectCounters();
  }

  // Whatever happened beside them, every cache and every snapshot still has its own bytes.
  for (const subject of world.subjects) {
    if (subject.offset > 0) subject.expectView(1);
    subject.cache.dispose();
  }
  for (const saved of world.snapshots) {
    const subject = newSubject();
    if (saved.start > 0) {
      subject.setBatch(1);
      subject.append(saved.start);
    }
    if (restoreAndCompare(subject, saved, saved.end)) subject.expectView(1);
    subject.cache.dispose();
    saved.snapshot.dispose();
  }
  expect(device.memory().usedBytes).toBe(0);
}

describeBackends('random operations agree with a naive model', (open, backend) => {
  const scale = backend === 'metal' ? 1 : 2;
  const memoryLimit = 2 ** 24;
  const single = fc.oneof(fullKind, ringKind, ringKind).map((kind) => [kind]);
  const mixed = fc.array(anyKind, { minLength: 1, maxLength: 3 });

  test.each([
    ['appends, stores and rewinds of one cache', single, ONE_CACHE],
    ['batches, padded prefills and rounds', mixed, BATCHES],
    ['steps, trees, aborts and a full device', mixed, STEPS],
    ['snapshots', mixed, SNAPSHOTS],
    ['context shifts', single, SHIFTS],
    ['everything at once', mixed, Object.keys(operations).concat('append', 'append')],
  ])('%s', (_, kinds, names) => {
    const step = fc.tuple(fc.noBias(fc.constantFrom(...names)), fc.noShrink(fc.noBias(fc.nat())));
    const steps = fc.array(step, { maxLength: 50, size: 'max' });
    const devices = [1, 4, 7, 32].map((pageTokens) => open({ pageTokens, memoryLimit }));
    const property = fc.property(fc.nat(devices.length - 1), kinds, steps, (index, ...game) => {
      try {
        play(devices[index], ...game);
      } catch (error) {
        // A failed run leaves memory behind, which would fail every smaller run after it.
        devices[index].dispose();
        devices[index] = open({ pageTokens: [1, 4, 7, 32][index], memoryLimit });
        throw error;
      }
    });
    fc.assert(property, propertyRuns(25 * scale));
  });
});
