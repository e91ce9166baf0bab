// Every kind of client, of both major versions, against real servers.

import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { RedisStore } from 'metal-kv/redis';
import * as redis6 from 'redis';
import * as redis5 from 'redis-5';
import { slotOf } from '../../lib/prefix/stores/redis-shards';
import { trackDevices } from '../support/devices';
import { expectRejection } from '../support/errors';
import { run } from '../support/lists';
import { build } from '../support/plans';
import { hasRedis, startCluster, startSentinel, until } from '../support/redis';
import { MODELS, prefixesOn, restarting } from '../support/stores';
import { MiB } from '../support/values';

const open = trackDevices();
const VERSIONS = [
  [5, redis5],
  [6, redis6],
];

let clients = [];
afterEach(async () => {
  for (const client of clients) await client.destroy();
  clients = [];
});

async function connected(client) {
  await client.on('error', () => {}).connect();
  clients.push(client);
  return client;
}

/** Gives a list that has the servers while the tests of the block run. */
function useServers(start) {
  const servers = [];
  let folder;
  beforeAll(async () => {
    folder = mkdtempSync(join(tmpdir(), 'metal-kv-test-'));
    servers.push(...(await start(folder)));
  });
  afterAll(async () => {
    for (const server of servers) await server.stop();
    rmSync(folder, { recursive: true });
  });
  return servers;
}

(hasRedis ? describe : describe.skip)('a master and its sentinel', () => {
  const servers = useServers(startSentinel);
  beforeEach(() => servers[0].admin.flushAll());

  const KINDS = {
    client: (redis, options) => redis.createClient({ socket: servers[0].address, ...options }),
    pool: (redis, options) => redis.createClientPool({ socket: servers[0].address, ...options }),
    sentinel: (redis, options) =>
      redis.createSentinel({ name: 'main', sentinelRootNodes: [servers[1].address], ...options }),
  };

  describe.each(VERSIONS)('version %d', (_, redis) => {
    test.each(Object.keys(KINDS).flatMap((kind) => [2, 3].map((RESP) => [kind, RESP])))(
      'a %s with RESP%d shares entries with a plain client, and still gives its user text',
      async (kind, RESP) => {
        const { admin } = servers[0];
        const client = await connected(KINDS[kind](redis, { RESP }));
        const [ours, plain] = [client, admin].map((each) =>
          restarting(open('cpu'), MODELS.hybrid, new RedisStore(each, { timeout: 30_000 })),
        );
        await plain.insert(run(0, 150));
        expect(await ours.restore(run(0, 151))).toMatchObject({ reused: 150, lastError: null });
        expect(await ours.insert(run(0, 200))).toMatchObject({ dropped: 0, lastError: null });
        expect((await plain.restore(run(0, 201))).reused).toBe(200);
        await admin.set('own', 'text');
        expect(await client.get('own')).toBe('text');
      },
    );
  });
});

(hasRedis ? describe : describe.skip)('a cluster', () => {
  const nodes = useServers(startCluster);
  const connectCluster = (redis, options?) =>
    connected(redis.createCluster({ rootNodes: [{ socket: nodes[0].address }], ...options }));
  const onEach = (work) => Promise.all(nodes.map(({ admin }) => work(admin)));
  beforeEach(() => onEach((admin) => admin.flushAll()));

  test('has each key in the slot that we expect', async () => {
    const keys = [
      '',
      'a',
      'é',
      '{a}b',
      'x{a}{b}',
      '{}a',
      '{}{a}',
      '{{a}}',
      'a}{',
      '{a',
      'z'.repeat(99),
    ];
    const slots = await Promise.all(keys.map((key) => nodes[0].admin.clusterKeySlot(key)));
    expect(keys.map((key) => slotOf(Buffer.from(key)))).toEqual(slots);
  });

  test.each([
    ['5', redis5, {}],
    ['6', redis6, {}],
    ['6 with a keyPrefix', redis6, { keyPrefix: 'app:' }],
  ])('loses one time-out to a shard that hangs: version %s', async (_, redis, options) => {
    const store = new RedisStore(await connectCluster(redis, options), { timeout: 500 });
    const device = open('cpu');
    const app = restarting(device, MODELS.full, store);
    await app.insert(run(0, 768));
    using prefixes = prefixesOn(device, store, 0);
    using cache = build(device, MODELS.full);

    nodes[2].server.kill('SIGSTOP');
    try {
      await prefixes.restore(cache, run(0, 769));
      expect(await app.insert(run(5000, 768))).toMatchObject({ dropped: 0, errors: 0 });
      cache.clear();
      expect(await prefixes.restore(cache, run(5000, 769))).toBe(768);
      expect(prefixes.stats().store).toMatchObject({ timeouts: 1, errors: 1 });
    } finally {
      nodes[2].server.kill('SIGCONT');
    }
    await until(async () => (await app.match(run(0, 769))).reusable === 768);
  });

  test('evicts in order on every shard', async () => {
    const store = new RedisStore(await connectCluster(redis6, { keyPrefix: 'app:' }));
    await onEach(async (admin) => {
      const used = Number(/used_memory:(\d+)/.exec(await admin.info('memory'))[1]);
      await admin.configSet({ maxmemory: `${used + 8 * MiB}`, 'maxmemory-policy': 'allkeys-lru' });
    });
    try {
      const keys = run(0, 600).map(String);
      for (const key of keys) await store.set(key, new Uint8Array(60_000));
      for (const stats of await onEach((admin) => admin.info('stats'))) {
        expect(stats).toContain('evicted_keys:0\r');
      }
      const present = await store.has(keys);
      expect(present.slice(0, 100)).not.toContain(true);
      expect(present.slice(-200)).not.toContain(false);
    } finally {
      await onEach((admin) => admin.configSet('maxmemory', '0'));
    }
  });

  test('deletes the copies that an outage left', async () => {
    const client = await connectCluster(redis6);
    for (const name of ['a', 'a~1', 'a~15']) await client.set(`metal-kv:${name}`, 'value');
    await new RedisStore(client).delete('a');
    expect(await onEach((admin) => admin.dbSize())).toEqual([0, 0, 0]);
  });

  // Last, since the shard stays dead.
  test('keeps whole prompts on the other shards when one is dead, with no wait', async () => {
    const clusters = await Promise.all(VERSIONS.map(([, redis]) => connectCluster(redis)));
    const stores = clusters.map((cluster) => new RedisStore(cluster, { timeout: 30_000 }));
    const [first, second] = stores.map((store) => restarting(open('cpu'), MODELS.hybrid, store));
    await first.insert(run(0, 768));
    await nodes[2].stop();
    await until(() => clusters.every(({ masters }) => masters.some((m) => !m.client?.isReady)));

    for (const app of [first, second]) {
      expect(await app.restore(run(0, 769))).toMatchObject({ reused: 0, errors: 0 });
    }
    expect(await second.insert(run(0, 768))).toMatchObject({ dropped: 0, errors: 0 });
    expect(await first.restore(run(0, 769))).toMatchObject({ reused: 768, errors: 0 });
    await expectRejection(stores[0].delete('a'), 'ERR_IO', /Redis at .* is not connected/);
  });
});
