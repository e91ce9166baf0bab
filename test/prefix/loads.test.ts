import { setImmediate } from 'node:timers/promises';
import { KVCache } from 'metal-kv';
import { describeBackends } from '../support/devices';
import { run } from '../support/lists';
import { build, contentsOf } from '../support/plans';
import {
  expectHolds,
  hold,
  MapStore,
  MODELS,
  prefill,
  prefixesOn,
  restarting,
} from '../support/stores';
import { MiB } from '../support/values';

/** Makes the reading of one key wait. `reached` resolves when it is asked for. */
function stall(store, key) {
  const get = store.get.bind(store);
  let arrive, release;
  const reached = new Promise((resolve) => (arrive = resolve));
  const released = new Promise((resolve) => (release = resolve));
  store.get = async (asked) => {
    if (asked === key) await (arrive(), released);
    return get(asked);
  };
  return { reached: reached.then(() => setImmediate()), release };
}

describeBackends('restores that read a store', (open) => {
  /** Restores all prompts at once, checks each, and gives their lengths. */
  const restoreAll = (prefixes, plan, prompts, options = []) =>
    Promise.all(
      prompts.map(async (tokens, i) => {
        using cache = build(prefixes.device, plan);
        const reused = await prefixes.restore(cache, tokens, options[i]).catch(() => 0);
        expectHolds(cache, plan, tokens.slice(0, reused));
        return reused;
      }),
    );

  describe.each([0, 64 * MiB])('with room for %i bytes', (maxBytes) => {
    test.each(['full', 'hybrid'])('read one prompt once: %s', async (name) => {
      const [device, store, plan] = [open(), new MapStore(), MODELS[name]];
      await restarting(device, plan, store).insert(run(0, 300));
      const get = jest.spyOn(store, 'get');
      using prefixes = prefixesOn(device, store, maxBytes);
      const prompts = run(0, 8).map((i) => [...run(0, 300), 1000 + i]);
      expect(await restoreAll(prefixes, plan, prompts)).toEqual(Array(8).fill(300));
      const read = get.mock.calls.map(([key]) => key).filter((key) => !key.endsWith('branches'));
      expect(read.sort()).toEqual([...store.keys('chunk'), ...store.keys('state')].sort());
    });

    test.each(['full', 'hybrid'])('read a shared beginning once: %s', async (name) => {
      const [device, store, plan] = [open(), new MapStore(), MODELS[name]];
      const prompts = run(1, 4).map((i) => [...run(0, 64 * i), ...run(1000 * i, 100)]);
      for (const tokens of prompts) await restarting(device, plan, store).insert(tokens);
      const get = jest.spyOn(store, 'get');
      using prefixes = prefixesOn(device, store, maxBytes);
      const asked = prompts.map((tokens) => [...tokens, 0]);
      expect(await restoreAll(prefixes, plan, asked)).toEqual([164, 228, 292, 356]);
      const read = get.mock.calls.map(([key]) => key).filter((key) => key.includes('chunk'));
      expect(read.sort()).toEqual(store.keys('chunk').sort());
    });
  });

  async function stalledAtChunk(device, chunk) {
    const store = new MapStore();
    for (const chunks of run(1, 8)) {
      await restarting(device, MODELS.full, store).insert(run(0, 64 * chunks));
    }
    return { store, ...stall(store, store.keys('chunk')[chunk]) };
  }

  test('take no exact tokens from a prompt that departs before what another has read', async () => {
    const [device, store] = [open(), new MapStore()];
    const plan = { ...MODELS.quantized, exactTokens: 32 };
    const { insert } = restarting(device, plan, store);
    const long = run(0, 200);
    await insert(long);
    // These push the long prompt off the list of branches, so a look-up finds only 70 tokens.
    for (let chat = 1; chat <= 16; chat++) await insert([...run(0, 70), ...run(1000 * chat, 30)]);

    using prefixes = prefixesOn(device, store);
    using cache = build(device, plan);
    using other = build(device, plan);
    const { reached, release } = stall(store, store.keys('branches')[1]);
    const restoring = prefixes.restore(cache, [...run(0, 90), 5]);
    await reached;
    await prefixes.restore(other, long);
    release();
    expect(await restoring).toBe(90);
    other.rewind(90);
    expect(contentsOf(cache)).toEqual(contentsOf(other));
  });

  test('wait for another only as far as they share its prompt', async () => {
    const device = open();
    const { store, reached, release } = await stalledAtChunk(device, 6);
    using prefixes = prefixesOn(device, store);
    const long = restoreAll(prefixes, MODELS.full, [run(0, 513)]);
    await reached;
    expect(await restoreAll(prefixes, MODELS.full, [run(0, 129)])).toEqual([128]);
    release();
    expect(await long).toEqual([512]);
  });

  test('go on by themselves when the one that they wait for is aborted', async () => {
    const device = open();
    const { store, reached, release } = await stalledAtChunk(device, 3);
    using prefixes = prefixesOn(device, store);
    const controller = new AbortController();
    const prompts = [run(0, 513), run(0, 513)];
    const both = restoreAll(prefixes, MODELS.full, prompts, [{ signal: controller.signal }]);
    await reached;
    controller.abort();
    release();
    expect(await both).toEqual([0, 512]);
  });

  test('stop at a signal, without waiting for the store, and leave the cache as it was', async () => {
    const device = open();
    const { store, reached, release } = await stalledAtChunk(device, 2);
    const get = jest.spyOn(store, 'get');
    using prefixes = prefixesOn(device, store);
    using cache = build(device, MODELS.full);
    prefill(cache, run(900, 7));
    const { usedBytes } = device.memory();
    const controller = new AbortController();
    const restoring = prefixes.restore(cache, run(0, 513), { signal: controller.signal });
    await reached;
    const reads = get.mock.calls.length;
    controller.abort('gone');
    await expect(restoring).rejects.toBe('gone');
    expect(device.memory().usedBytes).toBe(usedBytes);
    expect(prefixes.stats()).toMatchObject({ hits: 0, misses: 0, store: { errors: 0 } });
    expectHolds(cache, MODELS.full, run(900, 7));
    release();
    await setImmediate();
    expect([reads < 8, get.mock.calls.length]).toEqual([true, reads]);
  });

  test.each(['restore', 'match', 'checkpoints'])(
    '%s stops at a signal in a look-up',
    async (call) => {
      const [device, store] = [open(), new MapStore()];
      const release = hold(store, 'has');
      using stored = prefixesOn(device, store);
      using plain = prefixesOn(device, undefined);
      using cache = build(device, MODELS.hybrid);
      for (const prefixes of [stored, plain]) {
        const controller = new AbortController();
        const start = () => prefixes[call](cache, run(0, 99), { signal: controller.signal });
        const pending = start();
        controller.abort('gone');
        await expect(pending).rejects.toBe('gone');
        await expect(start()).rejects.toBe('gone');
      }
      release();
    },
  );

  test('give way to a live request, and keep what it leaves them', async () => {
    const wide = { kind: 'kv', kvHeads: 1, headDim: 512, dtype: 'f32' }; // 256 KiB a chunk
    const store = new MapStore();
    for (const chunks of run(1, 12)) {
      await restarting(open({}), wide, store).insert(run(0, 64 * chunks));
    }
    const { reached, release } = stall(store, store.keys('chunk')[11]);
    const device = open({ memoryLimit: 8 * MiB });
    using prefixes = prefixesOn(device, store);
    const restoring = restoreAll(prefixes, wide, [run(0, 800)]);
    await reached;
    while (device.memory().evictableBytes < 2.75 * MiB) await setImmediate();
    {
      using live = new KVCache(device, { kvHeads: 1, headDim: 512, dtype: 'f32' });
      live.initialize(1, 64 * Math.floor((device.memory().availableBytes - MiB) / (MiB / 4)));
    }
    const [reused] = await restoring;
    release();
    expect([reused > 0, reused < 64 * 11]).toEqual([true, true]);
    expect(prefixes.stats().store.lastError).toMatch(/memory limit/);
  });
});
