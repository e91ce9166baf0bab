import { readdirSync, readFileSync, rmSync, statSync, truncateSync, writeFileSync } from 'node:fs';
import { DiskStore } from 'metal-kv';
import { BACKENDS, trackDevices } from '../support/devices';
import { expectError, expectRejection } from '../support/errors';
import { run } from '../support/lists';
import { serve } from '../support/processes';
import { useScratchDirectory } from '../support/scratch';
import { MODELS, restarting } from '../support/stores';
import { KiB } from '../support/values';

const scratch = useScratchDirectory();
const open = trackDevices();

/** A chunk of it takes 64 KiB. */
const WIDE = { kind: 'hidden', width: 256 };

const storeOf = (maxBytes = 2 ** 26) => new DiskStore({ directory: scratch('store'), maxBytes });
const files = () => readdirSync(scratch('store')).filter((name) => name.endsWith('.metal-kv'));
const bytesUsed = () =>
  files().reduce((sum, name) => sum + statSync(scratch('store', name)).size, 0);

test('a second process reuses what the first stored, on another backend too', async () => {
  const directory = scratch('store');
  expect((await serve({ directory, ids: [1] })).reused).toEqual([0]);
  const second = await serve({ directory, ids: [1, 2] }, { backend: BACKENDS.at(-1) });
  expect(second).toMatchObject({ reused: [200, 0], hits: 1, errors: 0 });
});

test('processes that share a directory at once lose nothing of each other', async () => {
  const directory = scratch('store');
  const lists = [0, 1, 2].map((process) => [...run(1, 4), ...run(10 * process + 10, 6)]);
  const results = await Promise.all(lists.map((ids) => serve({ directory, ids })));
  for (const result of results) expect(result).toMatchObject({ errors: 0, damaged: 0 });
  const ids = [...new Set(lists.flat())];
  expect((await serve({ directory, ids })).reused).toEqual(ids.map(() => 200));
});

test('namespaces and salts never become paths, and files are private', async () => {
  const server = restarting(open('cpu'), MODELS.hybrid, storeOf(), '../../etc/\0');
  const salt = `../${'x'.repeat(5000)}`;
  await server.insert(run(0, 70), { salt });
  expect((await server.restore(run(0, 71), { salt })).reused).toBe(70);
  for (const name of readdirSync(scratch(), { recursive: true })) {
    expect(name).toMatch(/^store(\/incoming|\/[0-9a-f]{64}-[a-z]+(-0)?\.metal-kv)?$/);
    expect(statSync(scratch(name)).mode & 0o077).toBe(0);
  }
  await expectRejection(storeOf().get('../key'), 'ERR_INVALID_ARGUMENT', /key/);
});

describe('at its limit', () => {
  const prompt = (id) => run(1000 * id, 192);
  const reusable = async (server, ids) => {
    const matches = await Promise.all(ids.map((id) => server.match([...prompt(id), 0])));
    return matches.map((match) => match.reusable);
  };

  test('the least recently used prompt goes first, from its end', async () => {
    const server = restarting(open('cpu'), WIDE, storeOf(760 * KiB));
    for (const id of [1, 2, 3]) await server.insert(prompt(id));
    await server.restore(prompt(1));
    await server.insert(prompt(4).slice(0, 128));
    const [first, second, ...others] = await reusable(server, [1, 2, 3, 4]);
    expect([first, ...others]).toEqual([192, 192, 128]);
    expect([64, 128]).toContain(second);
  });

  test('it is never passed, and other files are left alone', async () => {
    const server = restarting(open('cpu'), WIDE, storeOf(500 * KiB));
    await server.insert(prompt(0));
    writeFileSync(scratch('store', 'notes'), 'mine');
    for (const id of run(1, 8)) {
      await server.insert(prompt(id));
      expect(bytesUsed()).toBeLessThanOrEqual(500 * KiB);
      expect(await reusable(server, [id])).toEqual([192]);
    }
    expect(readFileSync(scratch('store', 'notes'), 'utf8')).toBe('mine');
  });

  test('stores that share a directory count what the others wrote', async () => {
    const limit = 2048 * KiB;
    const servers = [0, 1].map(() => restarting(open('cpu'), WIDE, storeOf(limit)));
    for (const id of run(1, 24)) {
      await servers[id % 2].insert(prompt(id));
      expect(bytesUsed()).toBeLessThanOrEqual(limit * (1 + 1 / 16));
    }
    expect(bytesUsed()).toBeGreaterThan(limit * 0.7);
  });

  test('a prompt that is too large for it keeps its start', async () => {
    const server = restarting(open('cpu'), WIDE, storeOf(320 * KiB));
    expect(await server.insert(run(0, 640))).toMatchObject({ dropped: 1, errors: 0 });
    expect((await server.restore(run(0, 640))).reused).toBe(192);
  });
});

test('a truncated file is a shorter hit, and a removed directory comes back', async () => {
  const server = restarting(open('cpu'), WIDE, storeOf());
  await server.insert(run(0, 64));
  const before = files();
  await server.insert(run(0, 128));
  const second = files().find((name) => name.includes('chunk') && !before.includes(name));
  truncateSync(scratch('store', second), 1000);
  expect(await server.restore(run(0, 129))).toMatchObject({ reused: 64, damaged: 1 });
  expect(files()).not.toContain(second);

  rmSync(scratch('store'), { recursive: true });
  expect(await server.restore(run(0, 129))).toMatchObject({ reused: 0, errors: 0 });
  await server.insert(run(0, 128));
  expect((await server.restore(run(0, 129))).reused).toBe(128);
});

test('a file in the place of the directory is a miss that names the cause', async () => {
  writeFileSync(scratch('store'), '');
  const { reused, lastError } = await restarting(open('cpu'), WIDE, storeOf()).restore(run(0, 70));
  expect([reused, lastError]).toEqual([0, expect.stringMatching(/not a directory/)]);
});

test.each([
  [/directory/, { maxBytes: 1 }],
  [/maxBytes/, { directory: 'store' }],
  [/timeout/, { directory: 'store', maxBytes: 1, timeout: 2 ** 31 }],
  [/Unknown option/, { directory: 'store', maxBytes: 1, ttl: 1 }],
])('bad options are refused: %s', (message, options) => {
  expectError(() => new DiskStore(options), 'ERR_INVALID_ARGUMENT', message);
});
