import { setImmediate, setTimeout } from 'node:timers/promises';
import { KVCache, loadCache, saveCache } from 'metal-kv';
import { withBitFlipped } from '../support/bytes';
import { describeSimulated, simulator, trackDevices } from '../support/devices';
import { expectError, expectRejection } from '../support/errors';
import { run } from '../support/lists';
import { build } from '../support/plans';
import { useScratchDirectory } from '../support/scratch';
import { hold, MapStore, MODELS, prefixesOn, restarting } from '../support/stores';

const scratch = useScratchDirectory();
const never = () => new Promise(() => {});

describe('a damaged or missing entry', () => {
  const open = trackDevices();

  /** Stores prompts one chunk longer at a time, so that the keys are in the prompt's order. */
  async function stored(plan) {
    const store = new MapStore();
    const server = restarting(open('cpu'), plan, store);
    for (const length of [64, 128, 192, 200]) await server.insert(run(0, length));
    return { store, server };
  }

  const flip = (at) => (value) => withBitFlipped(value, at, 2);

  test.each([
    [/checksum/, flip(100)],
    [/checksum/, flip(13)],
    [/did not write it/, flip(0)],
    [/version 5/, flip(4)],
    [/holds \d+ bytes, not/, flip(9)],
    [/holds \d+ bytes, not/, (value) => value.subarray(0, -2)],
    [/cut short/, (value) => value.subarray(0, 3)],
    [/checksum/, (_, other) => other],
  ])('is a shorter hit, is counted, and is written anew: %s', async (message, damage) => {
    const { store, server } = await stored(MODELS.full);
    const [first, , third] = store.keys('chunk');
    store.entries.set(third, damage(store.entries.get(third), store.entries.get(first)));
    const lastError = expect.stringMatching(message);
    expect(await server.restore(run(0, 210))).toMatchObject({ reused: 128, damaged: 1, lastError });
    await server.insert(run(0, 200));
    expect(await server.restore(run(0, 210))).toMatchObject({ reused: 200, damaged: 0 });
  });

  test.each(['full', 'hybrid'])('never gives a wrong state, whichever it is: %s', async (name) => {
    const { store, server } = await stored(MODELS[name]);
    const intact = new Map(store.entries);
    const hits = new Set();
    for (const [key, value] of intact) {
      for (const damaged of [undefined, flip(value.length - 1)(value)]) {
        store.entries = new Map(intact);
        if (damaged) store.entries.set(key, damaged);
        else store.entries.delete(key);
        const { reused, ...stats } = await server.restore(run(0, 210));
        hits.add(reused);
        if (key.includes('-chunk')) expect(stats[damaged ? 'damaged' : 'missing']).toBe(1);
        await server.insert(run(0, 200));
        expect((await server.restore(run(0, 210))).reused).toBe(200);
      }
    }
    expect([...hits].sort((a, b) => a - b)).toEqual([0, 64, 128, 192, 200]);
  });

  test('takes no memory for the chunks after it', async () => {
    const [device, store] = [open('cpu'), new MapStore()];
    const plan = { kind: 'hidden', width: 4096 };
    await restarting(open('cpu'), plan, store).insert(run(0, 64));
    await restarting(open('cpu'), plan, store).insert(run(0, 256));
    const [first] = store.keys('chunk');
    store.entries.set(first, flip(100)(store.entries.get(first)));
    const before = device.memory();
    expect(await restarting(device, plan, store).restore(run(0, 257))).toMatchObject({ reused: 0 });
    expect(device.memory()).toEqual(before);
  });

  test('that goes between the look-up and the read is counted too', async () => {
    const { store, server } = await stored(MODELS.hybrid);
    const gone = store.keys('state').at(-1);
    store.get = async (key) => (key === gone ? null : store.entries.get(key));
    expect(await server.restore(run(0, 210))).toMatchObject({ reused: 192, missing: 1 });
  });
});

describe('a store that fails', () => {
  const open = trackDevices();

  const failures = {
    rejects: () => Promise.reject(new Error('down')),
    throws: () => {
      throw 'down';
    },
    hangs: never,
  };

  describe.each(Object.keys(failures))('and %s', (failure) => {
    test.each(['get', 'has', 'set', 'touch'])('in %s fails no request', async (method) => {
      const store = Object.assign(new MapStore(), { timeout: 20 });
      const server = restarting(open('cpu'), MODELS.hybrid, store);
      await server.insert(run(0, 70));
      store[method] = failures[failure];
      const { reused, ...restore } = await server.restore(run(0, 99));
      const insert = await server.insert(run(0, 99));
      expect(reused).toBe(['get', 'has'].includes(method) ? 0 : 70);
      expect(restore.errors).toBe(method === 'set' ? 0 : 1);
      expect(insert).toMatchObject({ errors: 1, dropped: 1, queued: 0 });
      expect(insert.timeouts).toBe(failure === 'hangs' ? 1 : 0);
      expect(insert.lastError).toMatch(/down|within 20 ms/);
      await server.match(run(0, 99));
    });
  });

  test.each([
    ['text', (value) => value.toString()],
    ['an ArrayBuffer', (value) => new Uint8Array(value).buffer],
    ['JSON', (value) => value.toJSON()],
  ])('by giving %s loses no entry', async (_, decode) => {
    const store = new MapStore();
    const server = restarting(open('cpu'), MODELS.hybrid, store);
    await server.insert(run(0, 70));
    const get = store.get.bind(store);
    store.get = (key) => get(key).then((value) => value && decode(value));
    const lastError = expect.stringMatching(/Expected a Uint8Array for the store's value/);
    expect(await server.restore(run(0, 99))).toMatchObject({ reused: 0, damaged: 0, lastError });
    store.get = get;
    expect((await server.restore(run(0, 99))).reused).toBe(70);
  });

  test('part of the way leaves the chunks that were read before', async () => {
    const store = new MapStore();
    const server = restarting(open('cpu'), MODELS.full, store);
    for (const length of [64, 128, 192]) await server.insert(run(0, length));
    const third = store.keys('chunk')[2];
    store.get = (key) =>
      key === third ? failures.rejects() : Promise.resolve(store.entries.get(key));
    expect(await server.restore(run(0, 193))).toMatchObject({ reused: 128, errors: 1 });
  });

  test('to answer in time is left alone until it has answered', async () => {
    const [device, store] = [open('cpu'), Object.assign(new MapStore(), { timeout: 20 })];
    await restarting(device, MODELS.full, store).insert(run(0, 70));
    const answer = hold(store, 'has');
    const has = jest.spyOn(store, 'has');
    using prefixes = prefixesOn(device, store);
    using cache = build(device, MODELS.full);
    for (let i = 0; i < 3; i++) expect(await prefixes.restore(cache, run(0, 99))).toBe(0);
    expect(has).toHaveBeenCalledTimes(1);
    expect(has.mock.calls[0][1].aborted).toBe(true);
    answer();
    await setImmediate();
    expect(await prefixes.restore(cache, run(0, 99))).toBe(70);
  });

  test('is not blamed for a blocked event loop', async () => {
    const [device, store] = [open('cpu'), Object.assign(new MapStore(), { timeout: 50 })];
    const answer = hold(store, 'has');
    const restoring = restarting(device, MODELS.full, store).restore(run(0, 99));
    Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 120);
    await setTimeout(1);
    await setTimeout(1);
    answer();
    expect(await restoring).toMatchObject({ errors: 0 });
  });

  test('to be a store is refused', () => {
    const bad = [null, {}, Object.assign(new MapStore(), { timeout: 0 })];
    for (const store of bad) {
      expectError(() => prefixesOn(open('cpu'), store), 'ERR_INVALID_ARGUMENT', /store/);
    }
  });
});

describeSimulated('a device whose work has failed', (open) => {
  test('has nothing saved or stored', async () => {
    const [device, store] = [open(), new MapStore()];
    const prefixes = prefixesOn(device, store);
    const cache = new KVCache(device, { kvHeads: 1, headDim: 4 });
    const values = device.tensor(new Float32Array(400), [1, 100, 1, 4]);
    simulator.configure({ failCommandBuffer: 1 });
    cache.append(values, values);
    const saving = saveCache(cache, scratch('cache'));
    await Promise.all([
      expectRejection(saving, 'ERR_DEVICE'),
      prefixes.insert(cache, run(0, 100)),
      prefixes.flush(),
    ]);
    device.dispose();
    expect([...store.entries.keys()]).toEqual([]);
    await expectRejection(loadCache(open({}, 'cpu'), scratch('cache')), 'ERR_IO', /no such file/);
  });
});
