// The files of test/fixtures/golden pin the stored formats. Every later release has to read them.

import { cpSync, readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { DiskStore, loadCache } from 'metal-kv';
import { bytesOf } from '../support/cache-files';
import { describeBackends } from '../support/devices';
import { fixturePath } from '../support/fixtures';
import { run } from '../support/lists';
import { build, observe } from '../support/plans';
import { useScratchDirectory } from '../support/scratch';
import { prefill, restarting } from '../support/stores';

const scratch = useScratchDirectory();
const golden = (...names) => fixturePath('golden', ...names);

const PLAN = [
  { kind: 'kv', kvHeads: 1, headDim: 32, dtype: 'q8', valueDtype: 'q4', groupSize: 32 },
  { kind: 'kv', kvHeads: 2, headDim: 2, window: 4, sinks: 1, rewindSlack: 2, contiguous: true },
  [
    { kind: 'mla', kvLoraRank: 2, ropeHeadDim: 1, dsa: { headDim: 1 }, dtype: 'bf16' },
    { kind: 'hidden', width: 3, maxTokens: 100 },
    { kind: 'recurrent', shapes: [[2, 2], [3]], dtype: ['f16', 'f32'] },
  ],
];
const METADATA = { model: 'golden' };
const SALT = { salt: 'tenant' };

function batchOn(device) {
  const batch = build(device, PLAN);
  for (const length of [12, 0, 3]) {
    using row = build(device, PLAN);
    prefill(row, run(0, length));
    batch.mergeRows([row]);
  }
  return batch;
}

const filesIn = (directory) =>
  readdirSync(directory)
    .filter((name) => name.endsWith('.metal-kv'))
    .map((name) => [name, readFileSync(join(directory, name), 'hex')]);

const Q4 = { kind: 'kv', kvHeads: 1, headDim: 32, dtype: 'q4', groupSize: 32 };
const PLAN_2 = [
  { ...Q4, rotate: true, exactTokens: 3, rewindSlack: 1 },
  { kind: 'kv', kvHeads: 1, headDim: 2, chunkSize: 4 },
];

function shiftedOn(device) {
  const batch = build(device, PLAN_2);
  prefill(batch, run(0, 14));
  batch.selectRows([0, 0]);
  batch.discard(2, 6, { row: 1, rope: { frequencies: [0.5] } });
  return batch;
}

describeBackends('version 2', (open) => {
  const serverOn = (directory) =>
    restarting(open(), PLAN_2, new DiskStore({ directory, maxBytes: 2 ** 20 }), 'golden');

  test('of the cache file is read, and written again with its marks', async () => {
    const device = open();
    using loaded = (await loadCache(device, golden('cache-v2.safetensors'))).cache;
    using expected = shiftedOn(device);
    expect(observe(loaded)).toEqual(observe(expected));
    for (const cache of [loaded, expected]) {
      const bytes = await bytesOf(cache);
      expect(bytes.toString('latin1')).toBe(readFileSync(golden('cache-v2.safetensors'), 'latin1'));
    }
  });

  test('of the store is read and written with exact tokens', async () => {
    await serverOn(scratch()).insert(run(0, 10));
    expect(filesIn(scratch())).toEqual(filesIn(golden('store-v2-exact')));
    const restored = await serverOn(scratch()).restore(run(0, 12));
    expect(restored).toMatchObject({ reused: 10, damaged: 0 });
  });
});

describeBackends('version 1', (open) => {
  const serverOn = (directory) =>
    restarting(open(), PLAN, new DiskStore({ directory, maxBytes: 2 ** 20 }), 'golden');

  test('of the cache file is read', async () => {
    const device = open();
    const { cache, metadata } = await loadCache(device, golden('cache-v1.safetensors'));
    using loaded = cache;
    using expected = batchOn(device);
    expect([observe(loaded), metadata]).toEqual([observe(expected), METADATA]);
  });

  test('of the cache file is written', async () => {
    using batch = batchOn(open());
    const bytes = await bytesOf(batch, { metadata: METADATA });
    expect(bytes.toString('latin1')).toBe(readFileSync(golden('cache-v1.safetensors'), 'latin1'));
  });

  test('of the store is read', async () => {
    cpSync(golden('store-v1'), scratch(), { recursive: true });
    const server = serverOn(scratch());
    expect(await server.restore(run(0, 80), SALT)).toMatchObject({ reused: 70, damaged: 0 });
  });

  test('of the store is written', async () => {
    await serverOn(scratch()).insert(run(0, 70), SALT);
    expect(filesIn(scratch())).toEqual(filesIn(golden('store-v1')));
  });
});
