import { setImmediate } from 'node:timers/promises';
import { describeBackends, trackDevices } from '../support/devices';
import { expectRejection } from '../support/errors';
import { run } from '../support/lists';
import { build } from '../support/plans';
import {
  expectHolds,
  hold,
  MapStore,
  MODELS,
  prefill,
  prefixesOn,
  restarting,
} from '../support/stores';

const PLANS = { ...MODELS, unwrapped: { kind: 'kv', kvHeads: 1, headDim: 4, window: 1000 } };

/** Inserts a prompt whose state is wrong from `from` on, as after an overflow. */
async function insert(prefixes, plan, tokens, from = Infinity) {
  using cache = build(prefixes.device, plan);
  prefill(
    cache,
    tokens.map((token, at) => (at === from ? token + 1 : token)),
  );
  await prefixes.insert(cache, tokens);
}

/** Checks that what is restored is right, and gives its length. */
async function reused(prefixes, plan, tokens) {
  using cache = build(prefixes.device, plan);
  const length = await prefixes.restore(cache, [...tokens, 0]);
  expectHolds(cache, plan, tokens.slice(0, length));
  return length;
}

async function forget(prefixes, plan, tokens, options?) {
  using cache = build(prefixes.device, plan);
  await prefixes.delete(cache, tokens, options);
}

describeBackends('delete', (open, backend) => {
  describe.each(backend === 'cpu' ? [0, 64, 70] : [70])('from %i', (from) => {
    test.each(['full', 'hybrid', 'unwrapped'])(
      'lets all that came of it be inserted anew: %s',
      async (name) => {
        const [device, store, plan] = [open(), new MapStore(), PLANS[name]];
        using prefixes = prefixesOn(device, store);
        const reusedOf = async (tokens) => {
          await prefixes.flush();
          const stored = await restarting(device, plan, store).restore([...tokens, 0]);
          return [await reused(prefixes, plan, tokens), stored.reused, stored.missing];
        };
        const [prompt, other] = [run(0, 150), run(5000, 90)];
        const derived = [run(0, 100), prompt, run(0, 300), [...run(0, 140), ...run(900, 20)]];
        for (const tokens of [other, run(0, from)]) await insert(prefixes, plan, tokens);
        for (const tokens of derived) await insert(prefixes, plan, tokens, from);

        await forget(prefixes, plan, prompt, { from });
        for (const tokens of derived) expect(await reusedOf(tokens)).toEqual([from, from, 0]);
        expect(await reusedOf(other)).toEqual([90, 90, 0]);
        for (const tokens of derived) {
          await insert(prefixes, plan, tokens);
          expect(await reusedOf(tokens)).toEqual([tokens.length, tokens.length, 0]);
        }
      },
    );
  });
});

describe('delete', () => {
  const open = trackDevices();
  const [plan, tokens] = [MODELS.full, run(0, 200)];

  test('keeps the head of a chunk of several parts', async () => {
    const [device, store] = [open('cpu'), new MapStore()];
    const wide = { kind: 'kv', kvHeads: 4, headDim: 3000, dtype: 'f32' };
    using prefixes = prefixesOn(device, store, 0);
    await insert(prefixes, wide, run(0, 64), 50);
    await forget(prefixes, wide, run(0, 64), { from: 50 });
    expect(store.keys('chunk')).toHaveLength(2);
    expect(await reused(prefixes, wide, run(0, 64))).toBe(50);
  });

  test('goes on past a chunk that the store has lost', async () => {
    const store = new MapStore();
    using prefixes = prefixesOn(open('cpu'), store, 0);
    await insert(prefixes, plan, tokens, 0);
    await prefixes.flush();
    for (const key of [store.keys('chunk')[0], ...store.keys('branches')])
      store.entries.delete(key);
    await forget(prefixes, plan, tokens);
    expect([...store.entries.keys()]).toEqual([]);
  });

  test.each([40, 100, 128])(
    'reaches all of many chats on a system prompt of %i',
    async (length) => {
      const store = new MapStore();
      using prefixes = prefixesOn(open('cpu'), store, 0);
      const chats = run(1, 40).map((chat) => [...run(0, length), ...run(1000 * chat, 150)]);
      for (const chat of chats) await insert(prefixes, plan, chat, 0);
      await forget(prefixes, plan, chats[7]);
      expect([...store.entries.keys()]).toEqual([]);
    },
  );

  test.each([1, 2, 3, 4, 5, 6])('reaches a chat whose write %i failed', async (call) => {
    const store = new MapStore();
    using prefixes = prefixesOn(open('cpu'), store, 0);
    const chats = [1000, 2000].map((first) => [...run(0, 70), ...run(first, 150)]);
    await insert(prefixes, plan, chats[0], 0);
    await prefixes.flush();
    const set = store.set.bind(store);
    store.set = (...args) => (--call === 0 ? Promise.reject(new Error('down')) : set(...args));
    for (let turn = 0; turn < 2; turn++) await insert(prefixes, plan, chats[1], 0);
    await forget(prefixes, plan, chats[0]);
    expect(store.keys('chunk')).toEqual([]);
  });

  test('can rely on the archive of a chat that is in use', async () => {
    const store = Object.assign(new MapStore(), { touch: jest.fn(async () => {}) });
    using prefixes = prefixesOn(open('cpu'), store, 0);
    const chats = run(1, 17).map((chat) => [...run(0, 70), ...run(1000 * chat, 100)]);
    for (const chat of chats) await insert(prefixes, plan, chat);
    await prefixes.flush();
    const [archive] = store.keys('branches-');
    for (const use of [insert, reused]) {
      store.touch.mockClear();
      await use(prefixes, plan, chats[0]);
      await prefixes.flush();
      expect(store.touch.mock.calls.flat(2)).toContain(archive);
    }
  });

  test('works on a store that is too full to write', async () => {
    const store = new MapStore();
    using prefixes = prefixesOn(open('cpu'), store, 0);
    await insert(prefixes, plan, tokens, 70);
    await prefixes.flush();
    jest.spyOn(store, 'set').mockRejectedValue(new Error('full'));
    await forget(prefixes, plan, tokens, { from: 70 });
    expect(store.keys('chunk')).toHaveLength(1);
  });

  test('lets state be read again when one of two calls at once has failed', async () => {
    const store = new MapStore();
    using prefixes = prefixesOn(open('cpu'), store, 0);
    jest.spyOn(store, 'delete').mockRejectedValueOnce(new Error('down'));
    await Promise.allSettled([forget(prefixes, plan, tokens), forget(prefixes, plan, tokens)]);
    await insert(prefixes, plan, tokens);
    await prefixes.flush();
    expect(await reused(prefixes, plan, tokens)).toBe(200);
  });

  test('leaves other salts and media alone', async () => {
    const device = open('cpu');
    using prefixes = prefixesOn(device, new MapStore());
    using cache = build(device, plan);
    prefill(cache, tokens);
    const image = (id) => ({ media: [{ start: 20, end: 90, id }] });
    const all = [{ salt: 'a' }, image('cat'), image('dog')];
    for (const options of all) await prefixes.insert(cache, tokens, options);
    await prefixes.delete(cache, tokens, { ...image('cat'), from: 50 });
    for (const tier of ['memory', 'store']) {
      if (tier === 'store') prefixes.clear();
      const matches = await Promise.all(
        all.map((options) => prefixes.match(cache, tokens, options)),
      );
      expect(matches.map(({ matched }) => matched)).toEqual([200, 20, 200]);
    }
  });

  test('holds for restores that are reading, or that begin before it has ended', async () => {
    const store = new MapStore();
    using prefixes = prefixesOn(open('cpu'), store, 0);
    await insert(prefixes, plan, tokens, 70);
    await prefixes.flush();
    const last = store.keys('chunk').at(-1);
    let answer;
    const answered = new Promise((resolve) => (answer = resolve));
    store.get = async (key) => (key === last && (await answered), store.entries.get(key));
    const release = hold(store, 'delete');
    const early = reused(prefixes, plan, tokens);
    await setImmediate();
    const deleting = forget(prefixes, plan, tokens, { from: 70 });
    expect(await early).toBeLessThanOrEqual(70);
    expect(await reused(prefixes, plan, tokens)).toBe(70);
    answer();
    await insert(prefixes, plan, tokens);
    release();
    await Promise.all([deleting, prefixes.flush()]);
    expect(await reused(prefixes, plan, tokens)).toBe(200);
  });

  test('rejects if the store fails, and can be repeated', async () => {
    const store = new MapStore();
    using prefixes = prefixesOn(open('cpu'), store);
    await insert(prefixes, plan, tokens, 0);
    jest.spyOn(store, 'delete').mockRejectedValueOnce(new Error('read-only'));
    await expectRejection(forget(prefixes, plan, tokens), 'ERR_IO', /read-only/);
    await expectRejection(
      forget(prefixes, plan, tokens, { from: 201 }),
      'ERR_OUT_OF_RANGE',
      /from/,
    );
    await forget(prefixes, plan, tokens);
    expect(await reused(prefixes, plan, tokens)).toBe(0);
  });

  test.each([1, 2, 3, 4, 5, 6])(
    'serves nothing after failing at call %i, and can go on',
    async (call) => {
      const store = new MapStore();
      using prefixes = prefixesOn(open('cpu'), store, 0);
      await insert(prefixes, plan, tokens, 0);
      const remove = store.delete.bind(store);
      store.delete = (key) => (--call === 0 ? Promise.reject(new Error('down')) : remove(key));
      await expectRejection(forget(prefixes, plan, run(0, 40)), 'ERR_IO', /down/);
      expect(await reused(prefixes, plan, tokens)).toBe(0);
      await forget(prefixes, plan, run(0, 40));
      await insert(prefixes, plan, tokens);
      await prefixes.flush();
      expect(await reused(prefixes, plan, tokens)).toBe(200);
    },
  );

  test('is not needed to empty memory, which clear does', async () => {
    const device = open('cpu');
    using prefixes = prefixesOn(device, new MapStore());
    await insert(prefixes, plan, tokens);
    prefixes.clear();
    await prefixes.flush();
    expect([prefixes.stats(), device.memory()]).toMatchObject([
      { bytes: 0, entries: 0 },
      { usedBytes: 0 },
    ]);
    expect(await reused(prefixes, plan, tokens)).toBe(200);
  });
});
