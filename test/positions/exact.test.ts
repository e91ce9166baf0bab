import { KVCache, loadCache, PrefixCache, Snapshot } from 'metal-kv';
import { Readable } from 'node:stream';
import { bytesOf } from '../support/cache-files';
import { describeBackends } from '../support/devices';
import { expectError } from '../support/errors';
import { chunks, range, run } from '../support/lists';
import { build, layersOf, observe } from '../support/plans';
import { seeded } from '../support/random';
import { attendToken } from '../support/reference';
import { MapStore, prefill } from '../support/stores';
import { maxError, MiB, randomInput, take, zeros } from '../support/values';
import { filled, tokensIn } from './helpers';

const Q4 = { kvHeads: 1, headDim: 64, dtype: 'q4', scaleDtype: 'f32', rotate: true };
const EXACT = { ...Q4, exactTokens: 8, rewindSlack: 4 };

/** The positions at which a full layer fetches exactly the keys that it was given. */
const exactIn = (cache, keys) =>
  tokensIn(cache).keys.flatMap((key, at) => (maxError(key, keys[at]) === 0 ? [at] : []));

describeBackends('rotate', (open) => {
  test.each([64, 96, 192])('keeps heads of %i accurate beside a few huge channels', (headDim) => {
    const keys = randomInput([1, 50, 1, headDim], seeded(1));
    keys.data = keys.data.map((value, i) => (i % 32 === 5 ? 100 * value : value));
    const [plain, rotated] = [false, true].map((rotate) => {
      using cache = new KVCache(open(), { ...Q4, headDim, groupSize: 32, rotate });
      cache.append(keys, keys);
      const stored = tokensIn(cache);
      const query = randomInput([1, 1, 2, headDim], seeded(2));
      const wanted = attendToken(query.data, stored.keys, stored.values, { kvHeads: 1, headDim });
      expect(maxError(take(cache.attend(query)), wanted)).toBeLessThan(2e-3);
      return stored.keys.flat().reduce((sum, value, i) => sum + (value - keys.data[i]) ** 2, 0);
    });
    expect(rotated).toBeLessThan(0.8 * plain);
  });

  test('and exact tokens change nothing where nothing is quantized', () => {
    const device = open();
    using plain = filled(device, { kvHeads: 1, headDim: 64 }, 20);
    using other = filled(device, { kvHeads: 1, headDim: 64, rotate: true, exactTokens: 8 }, 20);
    plain.cache.mergeRows([other.cache]);
    expect(plain.cache.byteLength).toBe(2 * other.cache.byteLength);
  });

  test.each([Q4, { ...EXACT, rotate: false }])("keeps an engine's kernels off %j", (options) => {
    using subject = filled(open(), options, 2);
    using plain = new KVCache(subject.cache.device, { ...Q4, rotate: false });
    for (const call of ['locate', 'pageTable', 'beginWrite', 'commitWrite']) {
      expectError(() => subject.cache[call](1), 'ERR_UNSUPPORTED', /rotate or exactTokens/);
    }
    expectError(() => plain.mergeRows([subject.cache]), 'ERR_INCOMPATIBLE');
  });
});

describeBackends('exact tokens', (open) => {
  test.each([1, 4, 60])('are the last of each of %i queries', (count) => {
    const device = open();
    using subject = filled(device, EXACT, 100);
    using twin = filled(device, Q4, 100);
    const quantized = tokensIn(twin.cache);
    const queries = randomInput([1, count, 4, 64], seeded(3));
    const wanted = chunks(queries.data, 256).flatMap((query, i) => {
      const end = 101 - count + i;
      const seen = (name) => [
        ...quantized[name].slice(0, end - 8),
        ...subject[name].slice(end - 8, end),
      ];
      return attendToken(query, seen('keys'), seen('values'), Q4);
    });
    expect(maxError(take(subject.cache.attend(queries)), wanted)).toBeLessThan(1e-4);
  });

  test('outlast a rewind within the slack, and give way to the quantized after a longer one', () => {
    using subject = filled(open(), EXACT, 100);
    const { cache, keys } = subject;
    const after = [96, 90, 50].map((position) => cache.rewind(position) && exactIn(cache, keys));
    expect(after).toEqual([range(88, 96), range(88, 90), []]);
    cache.append(Float32Array.from(keys[50]), Float32Array.from(keys[50]));
    expect(exactIn(cache, keys)).toEqual([50]);
  });

  test('count in the sizes, and are reserved by initialize', () => {
    const device = open();
    using cache = new KVCache(device, EXACT);
    const [quantized, exact] = [2 * (32 + 8), 2 * 64 * 4];
    cache.initialize(1, 600);
    const { reservedBytes } = device.memory();
    for (const tokens of [500, 1]) cache.append(zeros(1, tokens, 1, 64), zeros(1, tokens, 1, 64));
    expect([cache.bytesPerToken(), cache.byteLength, cache.projectedBytes(501)]).toEqual([
      quantized,
      ...Array(2).fill(501 * quantized + 12 * exact),
    ]);
    expect(device.memory().reservedBytes).toBe(reservedBytes);
  });

  test('go through snapshots, and a part without them still restores', () => {
    using subject = filled(open(), EXACT, 100);
    using copy = subject.cache.makeEmptyBatch();
    const parts = subject.cache.snapshot().split(60);
    const after = parts.map((part) => copy.restore(part) && exactIn(copy, subject.keys));
    expect(after).toEqual([[], range(92, 100)]);
    for (const part of parts) part.dispose();
  });

  test("are the row's own before the start of a snapshot", () => {
    using subject = filled(open(), EXACT, 100);
    using other = filled(subject.cache.device, EXACT, 97, 2);
    using snapshot = subject.cache.snapshot(97);
    other.cache.restore(snapshot);
    expect(exactIn(other.cache, [...other.keys, ...subject.keys.slice(97)])).toEqual(
      range(92, 100),
    );
  });

  test('come from each of two merged snapshots for its own positions', () => {
    using subject = filled(open(), EXACT, 100);
    using other = filled(subject.cache.device, EXACT, 97, 2);
    using merged = Snapshot.merge(other.cache.snapshot(), subject.cache.snapshot(97));
    using copy = subject.cache.makeEmptyBatch();
    copy.restore(merged);
    expect(exactIn(copy, [...other.keys, ...subject.keys.slice(97)])).toEqual(range(92, 100));

    using whole = Snapshot.merge(...subject.cache.snapshot().split(97));
    copy.restore(whole);
    expect(exactIn(copy, subject.keys)).toEqual(range(92, 100));
  });

  test('go through files, as far as each row has them', async () => {
    const device = open();
    using model = build(device, [
      { kind: 'kv', ...EXACT },
      [{ kind: 'kv', ...EXACT, chunkSize: 50 }],
      { kind: 'hidden', width: 2 },
    ]);
    prefill(model, run(0, 90));
    model.selectRows([0, 0, 0]);
    model.rewind([90, 81, 60]);
    const { cache } = await loadCache(device, Readable.from([await bytesOf(model)]));
    using loaded = cache;
    expect(observe(loaded)).toEqual(observe(model));
  });
});

describeBackends('exact tokens in a PrefixCache', (open) => {
  const full = { kind: 'kv', ...EXACT };

  /** Inserts `length` tokens. Gives `restore`, from memory and then from the store alone. */
  async function serving(plan, length) {
    const device = open();
    const settings = { maxBytes: MiB, namespace: 'model', store: new MapStore() };
    const prefixes = new PrefixCache(device, settings);
    using source = build(device, plan);
    prefill(source, run(0, length));
    await prefixes.insert(source, run(0, length));
    await prefixes.flush();

    /** The tokens reused, and how many of the first layer's are exact. */
    async function restoreFrom(tier, tokens) {
      using cache = build(device, plan);
      const reused = await tier.restore(cache, tokens);
      if (reused === 0) return [0, 0];
      using exact = build(device, { kind: 'kv', kvHeads: 1, headDim: 64, dtype: 'f32' });
      prefill(exact, tokens.slice(0, reused));
      return [reused, exactIn(layersOf(cache)[0], tokensIn(exact).keys).length];
    }
    async function restore(tokens) {
      using restarted = new PrefixCache(device, settings);
      const results = [await restoreFrom(prefixes, tokens), await restoreFrom(restarted, tokens)];
      await restarted.flush();
      return results;
    }
    return { ...settings, prefixes, restore, [Symbol.dispose]: () => prefixes.dispose() };
  }

  test.each([100, 128, 130])('come back at and near the end of %i tokens', async (length) => {
    using server = await serving(full, length);
    const cases = [
      [run(0, 150), [length, 8]],
      [run(0, length), [length - 1, 7]],
      [
        [...run(0, length - 1), 999, 999],
        [length - 1, 7],
      ],
      [run(0, 61), [60, 0]],
    ];
    for (const [tokens, wanted] of cases) {
      expect(await server.restore(tokens)).toEqual([wanted, wanted]);
    }
  });

  test('are all kept for a prompt that ends just before a longer one', async () => {
    using server = await serving(full, 100);
    using cache = build(server.prefixes.device, full);
    prefill(cache, run(0, 95));
    await server.prefixes.insert(cache, run(0, 95));
    await server.prefixes.flush();
    expect((await server.restore([...run(0, 95), 999]))[0]).toEqual([95, 8]);
  });

  test('come back with the checkpoint of a window', async () => {
    using server = await serving([full, { ...full, window: 20 }], 100);
    expect(await server.restore(run(0, 150))).toEqual(Array(2).fill([100, 8]));
  });

  test.each([[full], [[full, { ...full, window: 20 }]]])('can be lost or damaged', async (plan) => {
    using server = await serving(plan, 100);
    const [key] = server.store.keys('exact');
    server.store.entries.get(key)[40] ^= 1;
    expect((await server.restore(run(0, 150)))[1]).toEqual([100, 0]);
    server.store.entries.delete(key);
    expect((await server.restore(run(0, 150)))[1]).toEqual([100, 0]);
  });

  test('are deleted with their prompt', async () => {
    using server = await serving(full, 100);
    using cache = build(server.prefixes.device, full);
    await server.prefixes.delete(cache, run(0, 100), { from: 97 });
    expect(server.store.keys('exact')).toEqual([]);
    expect(await server.restore(run(0, 150))).toEqual(Array(2).fill([97, 0]));
  });
});
