// Caches, tensors and prefixes of several sizes on a device that is nearly full.

import { KVCache, ModelCache, PrefixCache } from 'metal-kv';
import { describeBackends } from '../support/devices';
import { expectError } from '../support/errors';
import { range } from '../support/lists';
import { propertyRuns } from '../support/property';
import { makeRoll, pick } from '../support/random';
import { KiB, MiB, take } from '../support/values';

const kv = (device, headDim, options = {}) =>
  new KVCache(device, { kvHeads: 1, headDim, dtype: 'f32', ...options });

const floats = (device, bytes, label = 0) =>
  device.tensor(new Float32Array(bytes / 4).fill(label), [bytes / 4]);

/** Each value says which cache and which position it belongs to. */
function append(cache, tokens, id = 0) {
  const { headDim, offset } = cache;
  const data = new Float32Array(tokens * headDim);
  for (let i = 0; i < tokens; i++) data.fill(1e4 * id + offset + i, i * headDim, (i + 1) * headDim);
  cache.append(data, data);
}

/** Reads pages where they lie, since a full device has no room for a fetch. */
function wrongTokens(cache, id) {
  const ends = new Float32Array(1);
  return range(0, cache.offset).filter((position) => {
    if (position % 32 !== 0 && position !== cache.offset - 1) return false;
    const { buffer, keyOffset, valueOffset } = cache.locate(position);
    const offsets = [keyOffset, valueOffset + 4 * (cache.headDim - 1)];
    return offsets.some((offset) => buffer.readInto(ends, offset)[0] !== 1e4 * id + position);
  });
}

/** Half of the device is prefixes, and a quarter is a live cache that shares its pages with one. */
async function crowd(device) {
  const prefixes = new PrefixCache(device, { maxBytes: 2 ** 30, namespace: 'model' });
  for (const id of range(0, 16)) {
    using cache = kv(device, 128);
    append(cache, 256);
    await prefixes.insert(cache, new Array(256).fill(id));
  }
  const live = kv(device, 128);
  append(live, 2048);
  await prefixes.insert(live, new Array(2048).fill(99));
  return {
    prefixes,
    live,
    [Symbol.dispose]: () => [prefixes, live].forEach((each) => each.dispose()),
  };
}

describeBackends('a device under pressure', (open) => {
  test('does what canStep and availableBytes say, and keeps every value', async () => {
    const { seed, numRuns } = propertyRuns(3);
    const seen = { refusals: 0, hits: 0, evictions: 0, bytesCopied: 0 };
    for (const run of range(0, numRuns)) {
      const roll = makeRoll(seed + run);
      const device = open({ memoryLimit: 3 * MiB });
      using prefixes = new PrefixCache(device, { maxBytes: 2 ** 30, namespace: 'model' });
      const [caches, tensors, prompts] = [[], [], []];
      const takeAny = (list) => list.splice(roll(list.length), 1)[0];
      const actions = [
        function grow() {
          if (caches.length < 6)
            caches.push({ id: ++ids, cache: kv(device, pick(roll, [16, 84, 256])) });
          const { id, cache } = pick(roll, caches);
          const tokens = 1 + roll(Math.floor(100_000 / cache.headDim));
          if (cache.canStep([tokens])) return append(cache, tokens, id);
          const before = [device.memory(), prefixes.stats()];
          const { details } = expectError(() => append(cache, tokens, id), 'ERR_OUT_OF_MEMORY');
          expect(details.neededBytes).toBeGreaterThan(device.memory().availableBytes);
          expect([device.memory(), prefixes.stats()]).toEqual(before);
          seen.refusals++;
        },
        async function finish() {
          if (caches.length === 0) return;
          const { id, cache } = takeAny(caches);
          expect(wrongTokens(cache, id)).toEqual([]);
          if (cache.offset > 0) await prefixes.insert(cache, new Array(cache.offset).fill(id));
          prompts.push({
            id,
            headDim: cache.headDim,
            tokens: new Array(cache.offset + 1).fill(id),
          });
          cache.dispose();
        },
        async function resume() {
          if (prompts.length === 0) return;
          const { id, headDim, tokens } = prompts.pop();
          caches.push({ id, cache: kv(device, headDim) });
          await prefixes.restore(caches.at(-1).cache, tokens);
          seen.hits += Number(caches.at(-1).cache.offset > 0);
        },
        function pin() {
          const cache = pick(roll, caches)?.cache;
          if (cache?.offset > 0) cache.locate(roll(cache.offset));
        },
        function takeAll() {
          const { availableBytes } = device.memory();
          if (availableBytes === 0) return;
          if (roll(2)) return floats(device, availableBytes).dispose();
          using cache = kv(device, 128, { contiguous: true });
          cache.initialize(1, availableBytes / KiB);
        },
        function swapTensor() {
          if (tensors.length > 3) {
            const { label, tensor } = takeAny(tensors);
            expect([...new Set(take(tensor))]).toEqual([label]);
          }
          const bytes = Math.min(4 + 4 * roll(40 * KiB), device.memory().availableBytes);
          if (bytes > 0) tensors.push({ label: ++ids, tensor: floats(device, bytes, ids) });
        },
      ];
      let ids = 0;
      for (let step = 0; step < 150; step++) {
        await (roll(3) === 0 ? actions[0] : pick(roll, actions))();
        expect(device.memory().reservedBytes).toBeLessThanOrEqual(3 * MiB);
      }
      while (caches.length > 0) await actions[1]();
      for (const { tensor } of tensors) tensor.dispose();
      expect(device.memory().evictableBytes).toBe(device.memory().usedBytes);
      seen.evictions += prefixes.stats().evictions;
      seen.bytesCopied += device.stats().bytesCopied;
    }
    for (const count of Object.values(seen)) expect(count).toBeGreaterThan(0);
  }, 600_000);

  test('tells what is used, evictable, promised and available', async () => {
    const device = open({ memoryLimit: 8 * MiB });
    const empty = device.memory().availableBytes;
    using held = await crowd(device);
    using promised = kv(device, 128);
    promised.initialize(1, 1024);
    append(promised, 256);
    expect(device.memory()).toMatchObject({
      usedBytes: held.prefixes.stats().bytes + 0.25 * MiB,
      evictableBytes: 4 * MiB,
      promisedBytes: 0.75 * MiB,
      availableBytes: empty - 3 * MiB,
    });
  });

  const model = (device, options = {}) =>
    new ModelCache(range(0, 8).map(() => kv(device, 128, options)));
  test.each([
    ['initialize', (device) => kv(device, 128), (cache) => cache.initialize(1, 6144)],
    ["a model's initialize", model, (cache) => cache.initialize(1, 768)],
    [
      "a contiguous model's initialize",
      (device) => model(device, { contiguous: true }),
      (cache) => cache.initialize(2, 384),
    ],
    ['a step', model, (cache) => cache.beginStep({ lengths: [384, 384] })],
    [
      'an append whose fetch is too much',
      (device) => kv(device, 96),
      (cache) => cache.appendAndFetch(new Float32Array(4096 * 96), new Float32Array(4096 * 96)),
    ],
    [
      'a merge into contiguous rows',
      (device) => kv(device, 128, { contiguous: true, maxTokens: 2048 }),
      (cache, live) => cache.mergeRows([live, live, live]),
    ],
  ])('evicts nothing for %s that cannot fit', async (_, make, call) => {
    const device = open({ memoryLimit: 8 * MiB });
    using held = await crowd(device);
    using cache = make(device);
    const before = device.memory();
    const { details } = expectError(() => call(cache, held.live), 'ERR_OUT_OF_MEMORY');
    expect(details).toEqual({ neededBytes: 6 * MiB, availableBytes: before.availableBytes });
    expect([device.memory(), held.prefixes.stats().entries]).toEqual([before, 17]);
  });

  test('does not lose the buffer of a large tensor to a small one', () => {
    const device = open({ memoryLimit: 16 * MiB });
    floats(device, 9 * MiB).dispose();
    using small = floats(device, 16 * KiB, 7);
    floats(device, 13 * MiB).dispose();
    expect([small.toFloat32Array()[0], device.stats().bytesCopied]).toEqual([7, 0]);
  });

  test('names the pins that are in the way, until their cache changes', () => {
    const device = open({ memoryLimit: 8 * MiB });
    const [kept, other] = [kv(device, 128), kv(device, 128)];
    for (let i = 0; i < 25; i++) {
      append(kept, 32);
      append(other, 192);
    }
    other.dispose();
    kept.pageTable();
    expectError(() => floats(device, 4 * MiB), 'ERR_OUT_OF_MEMORY', /pageTable\(\) pinned/);
    append(kept, 1);
    floats(device, 4 * MiB).dispose();
    expect(wrongTokens(kept, 0)).toEqual([]);
    kept.dispose();
  });

  test('refuses more tiny pages than fit, or than can be kept track of, before it makes them', () => {
    const device = open({ memoryLimit: 12 * 2 ** 30 });
    using cache = new KVCache(device, { kvHeads: 1, headDim: 1 });
    const { details } = expectError(() => cache.initialize(1, 2 ** 31 - 1), 'ERR_OUT_OF_MEMORY');
    expect(details.neededBytes).toBe(2 ** 34);
    expectError(() => cache.initialize(1, 2 ** 29), 'ERR_OUT_OF_MEMORY', /pageTokens/);
  });
});
