import { PrefixCache } from 'metal-kv';
import { RedisStore } from 'metal-kv/redis';
import { createClient } from 'redis';
import { trackDevices } from '../support/devices';
import { expectError } from '../support/errors';
import { run } from '../support/lists';
import { build } from '../support/plans';
import { serve } from '../support/processes';
import { hasRedis, startRedis, until } from '../support/redis';
import { useScratchDirectory } from '../support/scratch';
import { expectHolds, MODELS, prefill, restarting } from '../support/stores';
import { MiB } from '../support/values';

const scratch = useScratchDirectory();
const open = trackDevices();

/** Unlike `events.once`, this is not ended by the errors of a client that is reconnecting. */
const ready = (client) => new Promise((resolve) => client.once('ready', resolve));

(hasRedis ? describe : describe.skip)('RedisStore', () => {
  let redis;
  let client;

  beforeEach(async () => {
    redis = await startRedis(scratch());
    const socket = { path: redis.socket, reconnectStrategy: 20 };
    client = await createClient({ socket }).connect();
  });

  afterEach(async () => {
    client.destroy();
    await redis.stop();
  });

  test('a second process reuses what the first stored', async () => {
    const socket = redis.socket;
    expect((await serve({ socket, ids: [1] })).reused).toEqual([0]);
    expect(await serve({ socket, ids: [1, 2] })).toMatchObject({ reused: [200, 0], errors: 0 });
  });

  test('entries have its prefix, and expire unless they are used', async () => {
    const store = new RedisStore(client, { keyPrefix: 'fleet:', ttl: 600_000 });
    const app = restarting(open('cpu'), MODELS.hybrid, store);
    await app.insert(run(0, 150));
    const keys = await client.keys('*');
    const lifetimes = () => Promise.all(keys.map((key) => client.pTTL(key)));
    expect(keys).toEqual(Array(8).fill(expect.stringMatching(/^fleet:[0-9a-f]{64}-/)));
    expect(Math.min(...(await lifetimes()))).toBeGreaterThan(500_000);

    for (const key of keys) await client.pExpire(key, 100_000);
    expect((await app.restore(run(0, 151))).reused).toBe(150);
    expect(Math.min(...(await lifetimes()))).toBeGreaterThan(500_000);

    for (const key of keys) await client.pExpire(key, 0);
    expect(await app.restore(run(0, 151))).toMatchObject({ reused: 0, errors: 0 });
  });

  test('a damaged value is deleted, and a server that is full drops the write', async () => {
    const app = restarting(open('cpu'), MODELS.full, new RedisStore(client));
    await app.insert(run(0, 50));
    const [key] = await client.keys('*chunk*');
    await client.setRange(key, 100, 'damage');
    expect(await app.restore(run(0, 51))).toMatchObject({ reused: 0, damaged: 1 });
    expect(await client.exists(key)).toBe(0);

    await client.configSet('maxmemory', '1');
    const lastError = expect.stringMatching(/OOM/);
    expect(await app.insert(run(0, 50))).toMatchObject({ dropped: 1, lastError });
  });

  test('serving goes on when Redis is killed in the middle of a request, and after', async () => {
    const [device, store] = [open('cpu'), new RedisStore(client)];
    const app = restarting(device, MODELS.full, store);
    await app.insert(run(0, 2000));

    const get = store.get.bind(store);
    let gets = 0;
    store.get = async (...args) => {
      if (++gets === 12) await redis.stop();
      return get(...args);
    };
    const { reused, errors } = await app.restore(run(0, 2001));
    expect([reused > 0, reused < 2000, errors > 0]).toEqual([true, true, true]);

    using prefixes = new PrefixCache(device, { maxBytes: 2 ** 24, namespace: 'model', store });
    using cache = build(device, MODELS.full);
    prefill(cache, run(0, 100));
    await prefixes.insert(cache, run(0, 100));
    await prefixes.flush();
    expect(await prefixes.restore(cache, run(0, 200))).toBe(100);
    expectHolds(cache, MODELS.full, run(0, 100));
    expect(prefixes.stats().store).toMatchObject({
      timeouts: 0,
      lastError: 'Redis is not connected',
    });

    [redis] = await Promise.all([startRedis(scratch()), ready(client)]);
    await app.insert(run(0, 100));
    expect((await app.restore(run(0, 200))).reused).toBe(100);
  });

  test('a server that has stopped answering costs a time-out and a miss', async () => {
    const device = open('cpu');
    const patient = restarting(device, MODELS.full, new RedisStore(client, { timeout: 30_000 }));
    await patient.insert(run(0, 100));
    redis.server.kill('SIGSTOP');
    const hurried = restarting(device, MODELS.full, new RedisStore(client, { timeout: 50 }));
    expect(await hurried.restore(run(0, 101))).toMatchObject({ reused: 0, timeouts: 1 });
    const again = await hurried.restore(run(0, 101));
    expect(again).toMatchObject({ timeouts: 0, lastError: 'Redis has stopped answering' });
    redis.server.kill('SIGCONT');
    expect((await patient.restore(run(0, 101))).reused).toBe(100);
    await until(async () => (await hurried.match(run(0, 101))).reusable === 100);
  });

  describe('on a server that evicts by LRU', () => {
    /** A chunk of it takes 48 KiB, and a prompt 1.5 MiB. */
    const WIDE = { kind: 'hidden', width: 192 };
    const prompt = (id) => run(10_000 * id, 2048);
    const info = async (name) => Number(new RegExp(`${name}:(\\d+)`).exec(await client.info())[1]);

    beforeEach(async () => {
      const maxmemory = String((await info('used_memory')) + 8 * MiB);
      await client.configSet({ maxmemory, 'maxmemory-policy': 'volatile-lru' });
    });

    test('all that it holds can be reused, and a prompt that was used stays', async () => {
      const app = restarting(open('cpu'), WIDE, new RedisStore(client, { timeout: 30_000 }));
      const ids = run(0, 8);
      for (const id of ids) {
        await app.insert(prompt(id));
        if (id % 2 === 1) await app.restore([...prompt(0), 0]);
      }
      const matches = await Promise.all(ids.map((id) => app.match([...prompt(id), 0])));
      const reusable = matches.map((match) => match.reusable);
      const held = 64 * (await client.keys('*-chunk-0')).length;
      expect(reusable.reduce((a, b) => a + b)).toBe(held);
      expect([0, 1, 2, 6, 7].map((id) => reusable[id])).toEqual([2048, 0, 0, 2048, 2048]);
    });

    test('older keys of other programs go before ours', async () => {
      const value = Buffer.alloc(48_000);
      for (const i of run(0, 200)) await client.pSetEx(`other:${i}`, 600_000, value);
      const [other] = await client.keys('other:*');
      await until(async () => (await client.objectIdleTime(other)) >= 2);
      const store = new RedisStore(client);
      const keys = run(0, 50).map(String);
      for (const key of keys) await store.set(key, value);
      expect((await store.has(keys)).filter(Boolean).length).toBeGreaterThan(45);
    });

    test('the ranking forgets entries that are gone, and expires itself', async () => {
      const store = new RedisStore(client, { ttl: 600_000 });
      for (const key of ['a', 'b', 'c']) await store.set(key, new Uint8Array(1));
      await store.delete('a');
      await store.touch(['b']);
      expect(await client.zRange('metal-kv:~order-0', 0, -1)).toEqual(['metal-kv:c', 'metal-kv:b']);
      expect(await client.pTTL('metal-kv:~order-0')).toBeGreaterThan(500_000);
    });

    test('a user who may not run scripts loses only the order', async () => {
      await client.aclSetUser('default', '-@scripting');
      const app = restarting(open('cpu'), MODELS.full, new RedisStore(client));
      expect(await app.insert(run(0, 100))).toMatchObject({ dropped: 0, errors: 0 });
      expect(await app.restore(run(0, 101))).toMatchObject({ reused: 100, errors: 0 });
    });
  });
});

test('RedisStore refuses what is not a client, and bad options', () => {
  const client = { withCommandOptions() {} };
  expectError(() => new RedisStore(undefined), 'ERR_INVALID_ARGUMENT', /'redis' package/);
  expectError(() => new RedisStore(Promise.resolve(client)), 'ERR_INVALID_ARGUMENT', /client/);
  expectError(() => new RedisStore(client, { ttl: 0 }), 'ERR_INVALID_ARGUMENT', /ttl/);
  expectError(() => new RedisStore(client, { prefix: '' }), 'ERR_INVALID_ARGUMENT', /Unknown/);
});
