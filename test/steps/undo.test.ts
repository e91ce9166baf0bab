// A padded prefill or a speculative round that fails halfway can be rewound to where it began.

import { KVCache, ModelCache, PrefixCache, RecurrentCache } from 'metal-kv';
import { filled, labels, tinyCache, write } from '../support/counting';
import { describeBackends } from '../support/devices';
import { expectError } from '../support/errors';
import { range } from '../support/lists';
import { feed, observe, randomly } from '../support/plans';
import { seeded } from '../support/random';
import { MiB } from '../support/values';

const HEADS = { kvHeads: 2, headDim: 64 };

/** Windows and state come first, so that they have moved on when the full layer runs out. */
function hybrid(device) {
  return new ModelCache([
    new KVCache(device, { ...HEADS, window: 40 }),
    new RecurrentCache(device, { shapes: [[4]] }),
    new KVCache(device, HEADS),
  ]);
}

/** A tensor that leaves the device only so many bytes. */
function allBut(device, bytes) {
  const size = Math.floor((device.memory().availableBytes - bytes) / 4);
  return device.tensor(new Float32Array(size), [size]);
}

describeBackends('undoing', (open) => {
  const make = randomly(seeded(1));

  test.each([
    ['a padded prefill', (model) => model.preparePrefill({ lengths: [1, 5000] })],
    ['a speculative round', (model) => model.specRoundBegin()],
  ])('%s that runs out of memory', (_, begin) => {
    const device = open({ memoryLimit: 2 * MiB });
    using model = hybrid(device);
    feed(model, 100, make, 2);
    const before = observe(model);
    begin(model);
    expectError(() => {
      for (;;) feed(model, 100, make, 2);
    }, 'ERR_OUT_OF_MEMORY');

    expectError(() => model.rewind(99), 'ERR_STATE');
    expect([model.canRewind(100), model.rewind([100, 100])]).toEqual([true, true]);
    expect(observe(model)).toEqual(before);
    model.filterRows([1]);
  });

  test('a prefill of a cache that had no rows', () => {
    using model = hybrid(open());
    const before = model.rowOffsets;
    model.preparePrefill({ lengths: [1, 3] });
    feed(model.layers[0], 3, make);
    expect([model.rewind(before), model.batchSize]).toEqual([true, 0]);
  });

  test.each([
    ['rewind', false, (model) => model.rewind(0)],
    ['reset', false, (model) => model.reset()],
    ['the rewind of a round', true, (model) => model.rewind(0)],
    ['a rollback', true, (model) => model.specRoundRollback(0)],
  ])('a first pass that reached one layer, by %s', (_, inRound, undo) => {
    using model = hybrid(open());
    if (inRound) model.specRoundBegin();
    feed(model.layers[0], 3, make);
    undo(model);
    expect([model.batchSize, model.canStep([1, 1])]).toEqual([0, true]);
  });

  test('a prefill that the longest row sits out, back to what the model reports', () => {
    using model = new ModelCache([tinyCache(open())].flatMap((one) => [one, one.fork()]));
    write(model, range(0, 9), range(0, 9));
    model.rewind([9, 2]);
    model.preparePrefill({ lengths: [0, 3] });
    write(model.layers[0], [0, 0, 0], [1, 2, 3]);
    expect(model.rowOffsets).toEqual([9, 2]);
    expect(model.rewind(model.rowOffsets)).toBe(true);
  });

  test('a pass leaves none of its tokens in a scheduled snapshot', () => {
    using model = new ModelCache([filled(open(), 2)].flatMap((one) => [one, one.fork()]));
    model.prepareSnapshots([4]);
    write(model.layers[0], [7, 7, 7]);
    model.rewind(2);
    write(model, [9, 9, 9]);
    using snapshot = model.takeSnapshots()[0];
    model.restore(snapshot);
    expect(model.layers.map((layer) => labels(layer)[0])).toEqual(Array(2).fill([0, 1, 9, 9]));

    model.prepareSnapshots([6]);
    write(model.layers[0], [7, 7, 7]);
    model.layers[0].rewind(4);
    expect(model.takeSnapshots()).toEqual([null]);
  });

  test.each([0, 2])('a pass, by the restore of a prefix of %i tokens', async (known) => {
    const device = open();
    using prefixes = new PrefixCache(device, { maxBytes: MiB, namespace: 'n' });
    using model = new ModelCache([filled(device, known)].flatMap((one) => [one, one.fork()]));
    await prefixes.insert(model, range(0, known));
    model.prepareSnapshots([known + 1]);
    write(model.layers[0], [7, 7]);
    expect(await prefixes.restore(model, range(0, 9))).toBe(known);
    write(model, [9, 9]);
    using snapshot = model.takeSnapshots()[0];
    model.restore(snapshot);
    expect(model.layers.map((layer) => labels(layer)[0].at(-1))).toEqual([9, 9]);
  });

  test('but a snapshot that a recurrent layer has skipped is no sign of a failed pass', () => {
    const device = open();
    using model = new ModelCache([
      new RecurrentCache(device, { shapes: [[1]] }),
      tinyCache(device),
    ]);
    model.prepareSnapshots([4, 8]);
    write(model, range(0, 8));
    model.rewind(0);
    model.rewind(0);
    const snapshots = model.takeSnapshots();
    expect(snapshots.map((snapshot) => snapshot?.end)).toEqual([4, 8]);
    for (const snapshot of snapshots) snapshot.dispose();
  });

  test("a contiguous cache's prefill gives up its way back for its exact tokens", () => {
    const device = open({ memoryLimit: 2 * MiB });
    using cache = new KVCache(device, { ...HEADS, dtype: 'q8', exactTokens: 32, contiguous: true });
    cache.initialize(1, 400, { maxChunk: 64 });
    for (let chunk = 0; chunk < 2; chunk++) feed(cache, 64, make);
    using ballast = allBut(device, 0);
    cache.preparePrefill({ lengths: [256] });
    for (let chunk = 0; chunk < 4; chunk++) feed(cache, 64, make);
    expect([cache.offset, ballast.disposed]).toEqual([384, false]);
  });

  test("a prefill gives up its way back before it breaks initialize's promise", () => {
    const device = open({ memoryLimit: 2 * MiB });
    using model = hybrid(device);
    model.initialize(1, 1000, { maxChunk: 32 });
    for (let chunk = 0; chunk < 4; chunk++) feed(model, 32, make);
    using ballast = allBut(device, 0);
    model.preparePrefill({ lengths: [320] });
    for (let chunk = 0; chunk < 10; chunk++) feed(model, 32, make);
    expect(model.rewind(128)).toBe(false);
    model.finalizePrefill();
    expect([model.offset, ballast.disposed]).toEqual([448, false]);
  });
});
