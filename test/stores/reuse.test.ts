import fc from 'fast-check';
import { PrefixCache } from 'metal-kv';
import { BACKENDS, describeBackends, trackDevices } from '../support/devices';
import { commonLength, run } from '../support/lists';
import { build } from '../support/plans';
import { propertyRuns } from '../support/property';
import { expectHolds, MapStore, MODELS, prefill, restarting } from '../support/stores';

/** Prompts that share long prefixes, and part at any position. */
const prompts = fc
  .array(fc.tuple(fc.constantFrom(0, 0, 1000), fc.constantFrom(1, 5, 31, 58, 64, 70)), {
    minLength: 1,
    maxLength: 4,
  })
  .map((pieces) => pieces.flatMap(([base, length]) => Array(length).fill(base)))
  .map((bases) => bases.map((base, position) => base + position));

describeBackends('a prefix cache with a store', (open, backend) => {
  test.each(Object.keys(MODELS))(
    'reuses after a restart what a naive search does: %s',
    async (name) => {
      const device = open({ pageTokens: 24 });
      const needsCheckpoints = name === 'hybrid' || name === 'recurrent';
      const lists = fc.array(prompts, { minLength: 1, maxLength: 4 });
      const property = fc.asyncProperty(lists, lists, async (stored, asked) => {
        const server = restarting(device, MODELS[name], new MapStore());
        for (const tokens of stored) await server.insert(tokens);
        for (const tokens of [...asked, stored[0], [...stored[0], 5]]) {
          const matched = Math.max(...stored.map((other) => commonLength(tokens, other)));
          const checkpoints = stored
            .filter((other) => other.length < tokens.length)
            .filter((other) => commonLength(other, tokens) === other.length);
          const reusable = needsCheckpoints
            ? Math.max(0, ...checkpoints.map((other) => other.length))
            : Math.min(matched, tokens.length - 1);
          expect(await server.match(tokens)).toEqual({ matched, reusable });
          const { reused, errors, missing, damaged } = await server.restore(tokens);
          expect([reused, errors, missing, damaged]).toEqual([reusable, 0, 0, 0]);
        }
      });
      await fc.assert(property, propertyRuns(backend === 'cpu' ? 25 : 2));
    },
  );

  test('goes back to the checkpoint at 96 when a prompt departs at 98 from one of 100', async () => {
    const server = restarting(open(), MODELS.hybrid, new MapStore());
    await server.insert(run(0, 96));
    await server.insert(run(0, 100));
    const prompt = [...run(0, 98), ...run(500, 9)];
    expect(await server.match(prompt)).toEqual({ matched: 98, reusable: 96 });
    expect(await server.restore(prompt)).toMatchObject({ reused: 96, hits: 1, tokensLoaded: 96 });
  });

  test.each(['full', 'hybrid'])('reads only what memory lacks: %s', async (name) => {
    const [device, store, plan] = [open(), new MapStore(), MODELS[name]];
    const server = restarting(device, plan, store);
    await server.insert(run(0, 300));
    const whole = await server.restore(run(0, 310));

    using prefixes = new PrefixCache(device, { maxBytes: 2 ** 24, namespace: 'model', store });
    using cache = build(device, plan);
    prefill(cache, run(0, 270));
    await prefixes.insert(cache, run(0, 270));
    expect(await prefixes.restore(cache, run(0, 310))).toBe(300);
    expect(prefixes.stats().store.tokensLoaded).toBe(30);
    expect(prefixes.stats().store.bytesRead).toBeLessThan(whole.bytesRead / 3);
    prefill(cache, run(0, 310));
    expectHolds(cache, plan, run(0, 310));
  });

  test.each(['full', 'hybrid'])(
    'matches what memory and the store have together: %s',
    async (name) => {
      const [device, store, plan] = [open(), new MapStore(), MODELS[name]];
      await restarting(device, plan, store).insert(run(0, 300));
      using prefixes = new PrefixCache(device, { maxBytes: 2 ** 24, namespace: 'model', store });
      using cache = build(device, plan);
      prefill(cache, run(0, 150));
      await prefixes.insert(cache, run(0, 150));
      await prefixes.flush();
      await store.delete(store.keys('chunk')[0]);
      expect(await prefixes.match(cache, run(0, 310))).toEqual({ matched: 300, reusable: 300 });
      expect(await prefixes.restore(cache, run(0, 310))).toBe(300);
    },
  );
});

describe('a store', () => {
  const open = trackDevices();

  test('holds a shared prefix once', async () => {
    const store = new MapStore();
    const server = restarting(open('cpu'), MODELS.full, store);
    await server.insert([...run(0, 640), 1]);
    await server.insert([...run(0, 640), 2]);
    expect(store.keys('chunk')).toHaveLength(12);
    expect((await server.insert([...run(0, 640), 2])).bytesWritten).toBe(0);
  });

  test('still finds whole prompts and a shared preamble after many have branched from it', async () => {
    const server = restarting(open('cpu'), MODELS.full, new MapStore());
    const asking = (question) => [...run(0, 70), ...run(1000 * question, 8)];
    for (const question of run(1, 40)) await server.insert(asking(question));
    expect((await server.restore([...asking(1), 5])).reused).toBe(78);
    expect((await server.restore(asking(99))).reused).toBe(70);
  });

  test('never exchanges states of another dtype, model or salt', async () => {
    const [device, store, tokens] = [open('cpu'), new MapStore(), run(0, 80)];
    const plan = { kind: 'kv', kvHeads: 2, headDim: 4, dtype: 'f16' };
    const reused = async (changes, namespace, salt) => {
      const server = restarting(device, { ...plan, ...changes }, store, namespace);
      return (await server.restore([...tokens, 0], { salt })).reused;
    };
    await restarting(device, plan, store, 'ab').insert(tokens, { salt: 'c' });
    await restarting(device, plan, store, 'ab').insert(tokens.slice(0, 9));
    await restarting(device, plan, store, 'ab').insert(tokens, { salt: '\ud800' });
    expect(await reused({}, 'ab', 'c')).toBe(80);
    expect(await reused({ contiguous: true, maxTokens: 50 }, 'ab', 'c')).toBe(50);
    expect(await reused({}, 'ab', undefined)).toBe(9);
    expect(await reused({ dtype: 'bf16' }, 'ab', 'c')).toBe(0);
    expect(await reused({ kvHeads: 4, headDim: 2 }, 'ab', 'c')).toBe(0);
    expect(await reused({}, 'a', 'bc')).toBe(0);
    expect(await reused({}, 'ab', '')).toBe(0);
    expect(await reused({}, 'ab', '\ud801')).toBe(0);
  });

  test('serves another backend and page size, and a memory that keeps nothing', async () => {
    const store = new MapStore();
    await restarting(open(BACKENDS.at(-1), { pageTokens: 5 }), MODELS.hybrid, store).insert(
      run(0, 150),
    );
    const device = open('cpu', { pageTokens: 256 });
    using prefixes = new PrefixCache(device, { maxBytes: 0, namespace: 'model', store });
    using cache = build(device, MODELS.hybrid);
    expect(await prefixes.restore(cache, run(0, 160))).toBe(150);
    expectHolds(cache, MODELS.hybrid, run(0, 150));
    expect(prefixes.stats().bytes).toBe(0);
  });

  test('takes large chunks and checkpoints in parts of at most 4 MiB', async () => {
    const store = new MapStore();
    const wide = { kind: 'kv', kvHeads: 3, headDim: 3000, dtype: 'f32' };
    const server = restarting(open('cpu'), [wide, { ...wide, window: 60 }], store);
    await server.insert(run(0, 66));
    expect([store.keys('chunk').length, store.keys('state').length]).toEqual([3, 2]);
    for (const value of store.entries.values()) expect(value.length).toBeLessThan(2 ** 22 + 17);
    expect((await server.restore(run(0, 67))).reused).toBe(66);
  });
});

describe('a store that fills the spare array', () => {
  const open = trackDevices();

  test.each(['full', 'hybrid'])(
    'needs few of them, and gives the right state: %s',
    async (name) => {
      const [store, spares] = [new MapStore(), new Set()];
      store.get = async (key, _, spare) => {
        const value = store.entries.get(key);
        if (!value || !spare) return value;
        expect(spare).toHaveLength(value.length);
        spares.add(spare.buffer);
        spare.set(value);
        return spare;
      };
      const server = restarting(open('cpu'), MODELS[name], store);
      await server.insert(run(0, 1280));
      expect(await server.restore(run(0, 1281))).toMatchObject({ reused: 1280, errors: 0 });
      expect(spares.size).toBe(name === 'full' ? 4 : 5);
    },
  );
});
