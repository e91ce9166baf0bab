// A DiskStore of so many entries that its surveys run beside its writes.

import * as fs from 'node:fs';
import fsPromises from 'node:fs/promises';
import { setTimeout } from 'node:timers/promises';
import fc from 'fast-check';
import { DiskStore } from 'metal-kv';
import { OldestEntries } from '../../lib/prefix/stores/oldest';
import { trackDevices } from '../support/devices';
import { run } from '../support/lists';
import { build } from '../support/plans';
import { propertyRuns } from '../support/property';
import { useScratchDirectory } from '../support/scratch';
import { MODELS, prefill, prefixesOn, restarting } from '../support/stores';

const scratch = useScratchDirectory();
const open = trackDevices();
afterEach(() => jest.restoreAllMocks());

const BLOCK = 4096;
const OLD = 4800;
const VALUE = new Uint8Array(1);

/** Limits are in entries, since each of these takes one block. */
const storeOf = (entries, timeout?) =>
  new DiskStore({ directory: scratch(), maxBytes: entries * BLOCK, timeout });
const count = () => fs.readdirSync(scratch()).filter((name) => name.endsWith('.metal-kv')).length;
const keysOf = (stem, length) => run(0, length).map((i) => `${stem}-${i}`);

/** Entries as every release has written them, of which `old-0` is the oldest. */
function fill() {
  for (const [i, key] of keysOf('old', OLD).entries()) {
    const file = fs.openSync(scratch(`${key}.metal-kv`), 'w');
    fs.futimesSync(file, 1000 + i, 1000 + i);
    fs.closeSync(file);
  }
}

/** Makes listings stop just before their end, until `finish` is called. */
function slowListings() {
  const [reached, finished] = [0, 1].map(() => {
    const gate = {};
    gate.promise = new Promise((resolve) => (gate.open = resolve));
    return gate;
  });
  const { opendir } = fsPromises;
  jest.spyOn(fsPromises, 'opendir').mockImplementation(async (...args) => {
    const listing = await opendir(...args);
    return (async function* () {
      yield* listing;
      reached.open();
      await finished.promise;
    })();
  });
  return { reached: reached.promise, finish: finished.open };
}

async function untilAtMost(entries) {
  while (count() > entries) await setTimeout(10);
}

test('a survey that outlasts the time-out costs no hit and no insert', async () => {
  const device = open('cpu');
  await restarting(device, MODELS.full, storeOf(2 * OLD)).insert(run(0, 100));
  fill();
  const { finish } = slowListings();
  const app = restarting(device, MODELS.full, storeOf(2 * OLD));
  for (const id of run(1, 10)) {
    expect(await app.insert(run(1000 * id, 100))).toMatchObject({ dropped: 0, errors: 0 });
    expect((await app.restore(run(0, 101))).reused).toBe(100);
  }
  finish();
});

test('a write that finds no room in time is dropped, and hits go on', async () => {
  const device = open('cpu');
  await restarting(device, MODELS.full, storeOf(OLD)).insert(run(0, 100));
  const { finish } = slowListings();
  using prefixes = prefixesOn(device, storeOf(OLD, 500), 0);
  using cache = build(device, MODELS.full);
  prefill(cache, run(1000, 50));
  await prefixes.insert(cache, run(1000, 50));
  await prefixes.flush();
  expect(prefixes.stats().store).toMatchObject({ dropped: 1, timeouts: 1 });
  cache.clear();
  expect(await prefixes.restore(cache, run(0, 101))).toBe(100);
  finish();
});

test('until its first survey ends, a store adds a thirty-second of the limit and no more', async () => {
  fill();
  const { reached, finish } = slowListings();
  const store = storeOf(OLD);
  for (const key of keysOf('new', OLD / 32)) await store.set(key, VALUE);
  const waiting = store.set('late', VALUE);
  await reached;
  await store.touch(['old-0']);
  expect(count()).toBe(OLD + OLD / 32);

  finish();
  await waiting;
  await untilAtMost(OLD - OLD / 32 + 1);
  // As many as were written and one allowance, but not the one that was used after it was listed.
  const gone = 2 * (OLD / 32);
  const present = await store.has(keysOf('old', OLD));
  expect(present).toEqual(run(0, OLD).map((i) => i === 0 || i > gone));
});

test.each([1, 2])(
  '%d stores hold the limit through many surveys, and keep the latest',
  async (n) => {
    fill();
    // A survey leaves 1/32 of the limit free, which a new store may fill before its own has ended.
    const limit = Math.ceil((OLD * 32) / 31);
    const stores = run(0, n).map(() => storeOf(limit));
    const keys = keysOf('new', 640);
    for (let at = 0; at < keys.length; at += 32) {
      await Promise.all(keys.slice(at, at + 32).map((key, i) => stores[i % n].set(key, VALUE)));
      expect(count()).toBeLessThanOrEqual(limit * (1 + (n - 1) / 16));
    }
    expect(count()).toBeGreaterThan(limit * 0.85);
    expect(await stores[0].has(keys)).not.toContain(false);
  },
);

test('a limit that was lowered far is reached, from the oldest on', async () => {
  fill();
  const store = storeOf(16);
  await store.set('new', VALUE);
  expect(count()).toBe(16);
  expect(await store.has(keysOf('old', OLD).slice(-15))).not.toContain(false);
});

test('OldestEntries agrees with sorting', async () => {
  const entry = fc.record({ footprint: fc.integer({ min: 1, max: 9 }), usedAt: fc.nat() });
  const entries = fc.uniqueArray(entry, { selector: ({ usedAt }) => usedAt, size: 'medium' });
  const property = fc.asyncProperty(
    entries,
    fc.integer({ min: 1, max: 300 }),
    async (all, bytes) => {
      const oldest = new OldestEntries(bytes);
      for (const each of all) oldest.add(each);
      const wanted = [];
      for (const each of all.toSorted((a, b) => a.usedAt - b.usedAt)) {
        if (bytes > 0) wanted.unshift(each);
        bytes -= each.footprint;
      }
      expect(await oldest.takeAll()).toEqual(wanted);
    },
  );
  await fc.assert(property, propertyRuns(50));
});
