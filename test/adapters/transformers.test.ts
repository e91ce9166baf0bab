import { DiskStore, KVCache, PrefixCache } from 'metal-kv';
import { RedisStore } from 'metal-kv/redis';
import { withPrefixCache } from 'metal-kv/transformers';
import { createClient } from 'redis';
import { contextOf } from '../../lib/device/device';
import { describeBackends } from '../support/devices';
import { range, run } from '../support/lists';
import { hasRedis, startRedis } from '../support/redis';
import { useScratchDirectory } from '../support/scratch';
import { detach } from '../support/values';
import { decoderInputs, FakeModel } from './fake-peer';

const idsOf = (tensor) => Array.from(tensor.data, Number);
const prefixesOn = (device, options = {}) =>
  new PrefixCache(device, { maxBytes: 2 ** 24, namespace: 'toy', ...options });

/** The fake model needs its very values back, and of these only the exact copies have them. */
const ALL_EXACT = { dtype: 'q4', groupSize: 32, rotate: true, exactTokens: 128 };

function outOfMemory() {
  throw Object.assign(new Error('Full'), { code: 'ERR_OUT_OF_MEMORY' });
}

/** Generates with reuse, and checks the output and the work against the plain model. */
async function ask(model, prefixes, prompt, { storage = undefined, salt = undefined } = {}) {
  const input_ids = model.tokens(prompt);
  const plain = idsOf(await model.generate({ input_ids }));
  const onRestore = jest.fn();
  const wrapped = withPrefixCache(model, prefixes, storage);
  const output = idsOf(await wrapped.generate({ input_ids, prefix_cache: { salt, onRestore } }));
  const reused = prompt.length - model.calls.at(-1).prefilled;
  expect(output).toEqual(plain);
  expect(onRestore.mock.calls).toEqual([[reused]]);
  return { output, reused };
}

describeBackends('withPrefixCache', (open) => {
  const scratch = useScratchDirectory();

  test.each([
    ['float32', undefined],
    ['float16', undefined],
    ['float32', { dtype: 'bf16' }],
    ['float16', { dtype: 'q8', groupSize: 32 }],
    ['float32', { dtype: 'q8', valueDtype: 'q4', groupSize: 32 }],
    ['float32', ALL_EXACT],
  ])(
    'gives the plain output over turns, branches and full hits: %s as %j',
    async (type, storage) => {
      using prefixes = prefixesOn(open({ pageTokens: 4 }));
      const model = new FakeModel({ inputs: decoderInputs(type) });
      const turn = (prompt) => ask(model, prefixes, prompt, { storage });

      const first = await turn(range(0, 10));
      const second = await turn([...first.output, 7, 8]);
      const third = await turn([...second.output, 9]);
      const branch = await turn([...range(0, 6), 500, 501]);
      const again = await turn(range(0, 10));
      const single = await turn([0]);
      // The last token of an answer has no K/V, and the last of a prompt has to give the logits.
      const turns = [first, second, third, branch, again, single];
      expect(turns.map(({ reused }) => reused)).toEqual([0, 13, 19, 6, 9, 0]);
    },
  );

  test('stores the type that is asked for, and only what is new', async () => {
    const bytesAfter = async (storage, repeats) => {
      using prefixes = prefixesOn(open({ pageTokens: 4 }));
      for (let i = 0; i < repeats; i++)
        await ask(new FakeModel(), prefixes, range(0, 13), { storage });
      return prefixes.stats().bytes;
    };
    const values = 16 * (2 * (32 + 32) + 3 * (32 + 64));
    expect(await bytesAfter(undefined, 1)).toBe(values * 4);
    expect(await bytesAfter(undefined, 3)).toBe(values * 4);
    expect(await bytesAfter({ dtype: 'f16' }, 1)).toBe(values * 2);
    expect(await bytesAfter({ dtype: 'q4', groupSize: 32 }, 1)).toBeLessThan(values);
  });

  /** Two servers in turn, the second of which has only the store to go on. */
  async function expectReuseThrough(store, storage) {
    const serve = async (prompt) => {
      using prefixes = prefixesOn(open(), { store });
      const answer = await ask(new FakeModel(), prefixes, prompt, { storage });
      await prefixes.flush();
      return answer;
    };
    const { output } = await serve(range(0, 40));
    expect(await serve([...output, 1])).toMatchObject({ reused: 43 });
  }

  test.each([undefined, { dtype: 'q8', groupSize: 32 }, ALL_EXACT])(
    'reuses from disk, as %j',
    (storage) =>
      expectReuseThrough(new DiskStore({ directory: scratch(), maxBytes: 2 ** 24 }), storage),
  );

  (hasRedis ? test : test.skip)('reuses from Redis', async () => {
    const { socket, stop } = await startRedis(scratch());
    const client = createClient({ socket: { path: socket } });
    try {
      await expectReuseThrough(new RedisStore(await client.connect(), { timeout: 30_000 }));
    } finally {
      client.destroy();
      await stop();
    }
  });

  test('never shares between salts, kinds of model, or types of weights', async () => {
    using prefixes = prefixesOn(open());
    const reused = async (options, salt) =>
      (await ask(new FakeModel(options), prefixes, range(0, 5), { salt })).reused;
    const cases = [[{}], [{}, 'a'], [{}, ''], [{ dtype: 'q4' }], [{ config: { model_type: 'b' } }]];
    for (const [options, salt] of cases) expect(await reused(options, salt)).toBe(0);
    for (const [options, salt] of cases) expect(await reused(options, salt)).toBe(4);
  });

  test('serves calls that overlap, and longer and shorter ones after them', async () => {
    using prefixes = prefixesOn(open({ pageTokens: 4 }));
    const model = new FakeModel();
    const firsts = [100, 200, 300];
    for (const first of firsts) await ask(model, prefixes, run(first, 20));
    const wrapped = withPrefixCache(model, prefixes);
    for (const length of [9, 10, 20, 3]) {
      const calls = firsts.map((first) => ({ inputs: model.tokens(run(first, length)) }));
      const outputs = (generator) => Promise.all(calls.map((call) => generator.generate(call)));
      expect(await outputs(wrapped)).toEqual(await outputs(model));
    }
    expect(prefixes.stats()).toMatchObject({ hits: 12 });
  });

  describe('copies a past only if the last call had another', () => {
    afterEach(() => jest.restoreAllMocks());

    /** A model that has stored `range(0, 12)`, and a call that says whether it copied its past. */
    async function serve(prefixes) {
      const model = new FakeModel();
      const wrapped = withPrefixCache(model, prefixes);
      const fetch = jest.spyOn(KVCache.prototype, 'fetch');
      const copies = async (prompt, salt = undefined) => {
        const input_ids = model.tokens(prompt);
        const plain = await model.generate({ input_ids });
        fetch.mockClear();
        expect(await wrapped.generate({ input_ids, prefix_cache: { salt } })).toEqual(plain);
        return fetch.mock.calls.length > 0;
      };
      await copies(range(0, 12));
      return { model, wrapped, fetch, copies };
    }

    test('by its tokens, its length and its salt', async () => {
      using prefixes = prefixesOn(open({ pageTokens: 4 }));
      const { copies } = await serve(prefixes);
      await copies(run(100, 12));
      await copies(range(0, 12), 'tenant');

      expect(await copies([...range(0, 8), 500])).toBe(true);
      expect(await copies([...range(0, 8), 501, 502])).toBe(false);
      expect(await copies(run(900, 3))).toBe(false); // a miss, which leaves the arrays alone
      expect(await copies([...range(0, 8), 503])).toBe(false);
      expect(await copies([...range(0, 7), 504])).toBe(true);
      expect(await copies([...run(100, 7), 505])).toBe(true);
      expect(await copies([...range(0, 7), 506])).toBe(true);
      expect(await copies([...range(0, 7), 507], 'tenant')).toBe(true);
    });

    test('once the prefix cache has been cleared', async () => {
      using prefixes = prefixesOn(open({ pageTokens: 4 }));
      const { copies } = await serve(prefixes);
      await copies([...range(0, 8), 500]);
      prefixes.clear();
      await copies(range(0, 12));
      expect(await copies([...range(0, 8), 501])).toBe(true);
    });

    test('though the caller writes over its prompt', async () => {
      using prefixes = prefixesOn(open({ pageTokens: 4 }));
      const { model, wrapped, copies } = await serve(prefixes);
      await copies(run(100, 12));
      const input_ids = model.tokens(range(0, 9));
      await wrapped.generate({ input_ids });
      input_ids.data.set(model.tokens(run(100, 9)).data);
      expect(await copies(run(100, 9))).toBe(true);
    });

    test('or if the runtime has detached the arrays', async () => {
      using prefixes = prefixesOn(open({ pageTokens: 4 }));
      const { model, copies } = await serve(prefixes);
      await copies(range(0, 9));
      detach(model.calls.at(-1).pastArrays.at(-1));
      expect(await copies(range(0, 9))).toBe(true);
    });

    test('or if a copy has failed half way', async () => {
      using prefixes = prefixesOn(open({ pageTokens: 4 }));
      const { fetch: realFetch } = KVCache.prototype;
      const { fetch, copies } = await serve(prefixes);
      await copies(run(100, 12));
      await copies(range(0, 9));
      fetch.mockImplementationOnce(realFetch).mockImplementationOnce(outOfMemory);
      await copies(run(100, 9));
      expect(await copies(range(0, 9))).toBe(true);
    });
  });

  test('gives a dictionary exactly when the plain model would', async () => {
    using prefixes = prefixesOn(open());
    const model = new FakeModel();
    const wrapped = withPrefixCache(model, prefixes);
    const [yes, no] = [true, false].map((wanted) => ({ return_dict_in_generate: wanted }));
    for (const defaults of [null, yes]) {
      model.generation_config = defaults;
      for (const args of [
        {},
        yes,
        no,
        { generation_config: yes },
        { generation_config: yes, ...no },
      ]) {
        const call = { input_ids: model.tokens(range(0, 5)), ...args };
        expect(await wrapped.generate(call)).toEqual(await model.generate(call));
      }
    }
  });

  test('passes on, untouched, the calls whose tokens alone do not give their K/V', async () => {
    using prefixes = prefixesOn(open());
    const model = new FakeModel();
    await ask(model, prefixes, range(0, 4));
    const before = prefixes.stats();
    const input_ids = model.tokens(range(0, 4));
    model.generate = jest.fn(async () => 'plain');
    for (const args of [
      { input_ids: model.tokens(range(0, 4), 2) },
      { input_ids, attention_mask: model.tokens([0, 1, 1, 1]) },
      { input_ids, attention_mask: model.tokens([1, 1, 1, 1, 1]) },
      { input_ids, position_ids: model.tokens(run(9, 4)) },
      { input_ids, past_key_values: {} },
      { input_ids, inputs_embeds: {} },
      { input_ids: range(0, 4) },
      {},
    ]) {
      const onRestore = jest.fn();
      const call = { ...args, prefix_cache: { onRestore } };
      expect(await withPrefixCache(model, prefixes).generate(call)).toBe('plain');
      expect(model.generate).toHaveBeenLastCalledWith(args);
      expect(onRestore.mock.calls).toEqual([[0]]);
    }
    expect(prefixes.stats()).toEqual(before);
  });

  test.each([
    { rope_scaling: { type: 'longrope' }, original_max_position_embeddings: 10 },
    { rope_parameters: { rope_type: 'dynamic' }, max_position_embeddings: 10 },
  ])('keeps clear of the lengths at which RoPE changes earlier keys: %j', async (config) => {
    using prefixes = prefixesOn(open());
    const model = new FakeModel({ config });
    const reused = async (length) => (await ask(model, prefixes, range(0, length))).reused;
    const counts = [];
    for (const length of [8, 7, 10, 11]) counts.push(await reused(length));
    // The first answer went past the limit, and was not stored.
    expect(counts).toEqual([0, 0, 7, 0]);
  });

  test('answers when the device has no room to store, or to restore', async () => {
    const device = open({ memoryLimit: 256 * 1024, pageTokens: 4 });
    using prefixes = prefixesOn(device);
    const model = new FakeModel();
    await ask(model, prefixes, range(0, 200));
    expect(prefixes.stats()).toMatchObject({ entries: 0 });

    await ask(model, prefixes, range(0, 20));
    const allocate = jest
      .spyOn(contextOf(device).pool, 'allocate')
      .mockImplementationOnce(outOfMemory);
    expect(await ask(model, prefixes, range(0, 20))).toMatchObject({ reused: 0 });
    allocate.mockRestore();
    expect(await ask(model, prefixes, range(0, 20))).toMatchObject({ reused: 19 });
  });

  test('keeps an answer that outlives the device, and refuses the next call', async () => {
    const device = open();
    const model = new FakeModel();
    const wrapped = withPrefixCache(model, prefixesOn(device));
    const input_ids = model.tokens(range(0, 5));
    const output = await wrapped.generate({ input_ids, onToken: () => device.dispose() });
    expect(output).toEqual(await model.generate({ input_ids }));
    await expect(wrapped.generate({ input_ids })).rejects.toMatchObject({ code: 'ERR_DISPOSED' });
  });

  test('holds nothing of a call that throws', async () => {
    const device = open({ pageTokens: 4 });
    using prefixes = prefixesOn(device);
    const model = new FakeModel();
    await ask(model, prefixes, range(0, 5));
    const before = device.memory().usedBytes;
    const fail = () => {
      throw new Error('Cancelled');
    };
    for (const args of [{ onToken: fail }, { prefix_cache: { onRestore: fail } }]) {
      const call = { input_ids: model.tokens(range(0, 9)), ...args };
      await expect(withPrefixCache(model, prefixes).generate(call)).rejects.toThrow('Cancelled');
    }
    expect(device.memory().usedBytes).toBe(before);
  });
});
