import { readFileSync, writeFileSync } from 'node:fs';
import { resealed, withHeader } from '../support/cache-files';
import { fixturePath } from '../support/fixtures';
import { useScratchDirectory } from '../support/scratch';
import { metalKv, NO_ADDON } from './run';

const scratch = useScratchDirectory();

const inspect = (...args) => metalKv(['inspect', ...args], { cwd: fixturePath(), env: NO_ADDON });

test('describes a file of saveCache', () => {
  expect(inspect('golden/cache-v1.safetensors').stdout).toBe(`\
golden/cache-v1.safetensors: metal-kv cache
  Size      3.2 KiB
  Format    version 1, checksums correct
  Tokens    12, 0, 3 in 3 rows
  1 layer   kv { kvHeads: 1, headDim: 32, dtype: 'q8', valueDtype: 'q4', groupSize: 32, scaleDtype: 'f16' }
  1 layer   kv { kvHeads: 2, headDim: 2, dtype: 'f16', window: 4, sinks: 1, rewindSlack: 2, contiguous: true }
  1 layer   mla { kvLoraRank: 2, ropeHeadDim: 1, dsa: { headDim: 1 }, dtype: 'bf16' }
  1 layer   hidden { width: 3, dtype: 'f32', maxTokens: 100 }
  1 layer   recurrent { shapes: [ [ 2, 2 ], [ 3 ] ], dtype: [ 'f16', 'f32' ] }
  Metadata  'model': 'golden'
`);
});

test("describes a file of mlx-lm, with each layer's class", () => {
  expect(inspect('mlx-lm/0.32/batch.safetensors').stdout).toBe(`\
mlx-lm/0.32/batch.safetensors: mlx-lm prompt cache
  Size      34.0 KiB
  Format    the layout of mlx-lm 0.32
  Tokens    20, 18, 21 in 3 rows
  1 layer   BatchKVCache { kvHeads: 2, headDim: 16, dtype: 'f16' }
  1 layer   BatchRotatingKVCache { kvHeads: 2, headDim: 16, dtype: 'f16', window: 16 }
  1 layer   BatchRotatingKVCache { kvHeads: 2, headDim: 16, dtype: 'f16', window: 8 }
  1 layer   BatchRotatingKVCache { kvHeads: 2, headDim: 16, dtype: 'f16', window: 32 }
  Metadata  'model': 'synthetic'
`);
});

test('refuses a header that is intact but untrue, as loading does', () => {
  const file = readFileSync(fixturePath('golden/cache-v1.safetensors'));
  writeFileSync(
    scratch('edited'),
    resealed(file, ({ lengths }) => lengths[2]++),
  );
  const { status, stderr } = inspect(scratch('edited'));
  expect([status, stderr]).toEqual([1, expect.not.stringMatching(/checksum/)]);
});

test('describes the directory of a store', () => {
  expect(inspect('golden/store-v1').stdout).toMatch(/prefix store\n +Size +28.0 KiB in 6 files/);
  expect(JSON.parse(inspect('golden/store-v1', '--json').stdout)).toMatchObject({
    kind: 'store',
    chunks: { count: 2 },
    checkpoints: { count: 1, byteLength: 4096 },
  });
});

test('says in one line what is wrong with anything else', () => {
  const failure = (message) => ({ status: 1, stdout: '', stderr: expect.stringMatching(message) });
  expect(inspect(scratch())).toEqual(failure(/no entries of a DiskStore\n$/));

  const damaged = readFileSync(fixturePath('golden/cache-v1.safetensors'));
  damaged[damaged.length - 45] ^= 1;
  writeFileSync(scratch('damaged'), damaged);
  expect(inspect(scratch('damaged'))).toEqual(failure(/layers.4.states.1 is damaged/));

  writeFileSync(scratch('weights'), withHeader('{}'));
  expect(inspect(scratch('weights'))).toEqual(failure(/neither metal-kv nor mlx-lm/));
  expect(inspect('mlx-lm/0.32/three-bits.safetensors')).toEqual(failure(/layer 1 .*3 bits/));
});
