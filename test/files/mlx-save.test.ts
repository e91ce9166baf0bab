import { readFileSync } from 'node:fs';
import { loadMlxPromptCache, saveMlxPromptCache } from 'metal-kv/mlx';
import { splitFile } from '../support/cache-files';
import { describeBackends } from '../support/devices';
import { expectRejection } from '../support/errors';
import { range } from '../support/lists';
import { build, contentsOf, feed, layersOf, randomly } from '../support/plans';
import { seeded } from '../support/random';
import { useScratchDirectory } from '../support/scratch';
import { maxError } from '../support/values';
import { expectTokens, fixture } from './mlx-fixtures';

const scratch = useScratchDirectory();

/** A file's metadata, and each tensor's type, shape and bytes. */
function readWhole(path) {
  const { metadata, tensors, data } = splitFile(readFileSync(path));
  const entries = Object.entries(tensors).map(([name, { dtype, shape, data_offsets }]) => [
    name,
    { dtype, shape, bytes: data.toString('hex', ...data_offsets) },
  ]);
  return { metadata, tensors: Object.fromEntries(entries) };
}

describeBackends('saveMlxPromptCache', (open) => {
  async function rewrite(name, options) {
    const { cache, metadata } = await loadMlxPromptCache(open(), fixture(`${name}.safetensors`));
    const saving = saveMlxPromptCache(cache, scratch('ours'), { metadata, ...options });
    cache.dispose();
    await saving;
    return [readWhole(scratch('ours')), readWhole(fixture(`${name}.safetensors`))];
  }

  test.each(['kv-f16', 'kv-bf16', 'quantized-8bit', 'rotating-before-wrap', 'batch-kv', 'arrays'])(
    'writes the same tensors and metadata as mlx-lm 0.31: %s',
    async (name) => {
      const [ours, theirs] = await rewrite(`0.31/${name}`, { mlxLm: '0.31' });
      expect(ours).toEqual(theirs);
    },
  );

  test.each(['batch', 'quantized'])('lays out %s as mlx-lm 0.32 does', async (name) => {
    const [ours, theirs] = await rewrite(`0.32/${name}`, {});
    const types = ({ tensors }) =>
      Object.entries(tensors)
        .map(([key, t]) => [key, t.dtype])
        .sort();
    expect(ours.metadata).toEqual(theirs.metadata);
    expect(types(ours)).toEqual(types(theirs));
  });

  const kv = { kind: 'kv', kvHeads: 3, headDim: 32, valueDim: 64, groupSize: 32 };
  const ring = { ...kv, window: 6 };
  const states = { kind: 'recurrent', shapes: [[2, 3], [5]], dtype: ['bf16', 'f32'] };
  const hidden = { kind: 'hidden', width: 5 };

  describe.each(['0.31', '0.32'])('for %s', (mlxLm) => {
    test.each([
      [[50], [kv, { ...ring, sinks: 2, contiguous: true }, [states, [ring]], hidden]],
      [
        [9, 9],
        [{ ...kv, dtype: 'q4', scaleDtype: 'f32' }, { ...ring, sinks: 1 }, states],
      ],
      [
        [3, 0, 40],
        [kv, ring, states],
      ],
      [[0], [kv, ring, states, { ...kv, dtype: 'q8' }]],
      [[600], [{ kind: 'kv', kvHeads: 2, headDim: 256, valueDim: 1, dtype: 'f32' }]],
    ])('keeps rows of %j', async (lengths, plan) => {
      const device = open();
      using model = build(device, plan);
      for (const length of lengths) {
        using row = build(device, plan);
        if (length > 0) feed(row, length, randomly(seeded(length)));
        model.mergeRows([row]);
      }
      await saveMlxPromptCache(model, scratch('cache'), { mlxLm, metadata: { 'a.b': 'c' } });
      const { cache, metadata } = await loadMlxPromptCache(device, scratch('cache'));
      using loaded = cache;
      expect([metadata, loaded.rowOffsets]).toEqual([{ 'a.b': 'c' }, lengths]);
      const [actual, wanted] = [loaded, model].map((one) => layersOf(one).map(contentsOf).flat(2));
      expect(maxError(actual, wanted)).toBe(0);
      loaded.mergeRows([model]); // The geometry is the same.
    });

    test("writes an MLA layer as mlx-lm's DeepSeek models have it", async () => {
      const device = open();
      using mla = build(device, {
        kind: 'mla',
        kvLoraRank: 8,
        ropeHeadDim: 2,
        dsa: { headDim: 4 },
      });
      feed(mla, 7, randomly(seeded(1)));
      await saveMlxPromptCache(mla, scratch('cache'), { mlxLm });
      using loaded = (await loadMlxPromptCache(device, scratch('cache'))).cache;
      const [latent, rope, dsa] = contentsOf(mla);
      const [attention, indexer] = loaded.layers[0].layers.map(contentsOf);
      expect(attention).toEqual([latent, rope, [0]]);
      expect(indexer).toEqual(mlxLm === '0.31' ? [dsa, [0]] : [dsa, dsa, [0]]);
    });
  });

  test('writes a chunked layer back with all that it holds', async () => {
    const [ours] = await rewrite('0.31/chunked', {});
    expect(ours.metadata['1.0']).toBe('ChunkedKVCache');
    using model = (await loadMlxPromptCache(open(), scratch('ours'))).cache;
    expect(ours.tensors['1.0'].shape[2]).toBe(9);
    expectTokens(model.layers[1], 1, range(16, 21));
  });

  test('writes a window as a chunked layer if it is told to', async () => {
    using model = build(open(), ring);
    feed(model, 3, randomly(seeded(1)));
    await saveMlxPromptCache(model, scratch('cache'), { chunked: true });
    using loaded = (await loadMlxPromptCache(open(), scratch('cache'))).cache;
    expect(loaded.layers[0].chunkSize).toBe(ring.window);
  });

  test.each([
    [/layer 1 \(kv:sliding\).*a quantized window/, { ...ring, dtype: 'q8' }, {}],
    [/keys in q8 with values in q4/, { ...kv, dtype: 'q8', valueDtype: 'q4' }, {}],
    [/quantized rows of different lengths/, { ...kv, dtype: 'q8' }, {}],
    [/layer 1.0 .*sinks in rows of different lengths/, [{ ...ring, sinks: 1 }], {}],
    [/chunked rows of different lengths/, ring, { chunked: true }],
  ])('refuses by name what mlx-lm cannot represent: %s', async (message, layer, options) => {
    using model = build(open(), [kv, layer]);
    feed(model, 3, randomly(seeded(1)), 2);
    model.rewind([3, 2]);
    const saving = saveMlxPromptCache(model, scratch('cache'), options);
    await expectRejection(saving, 'ERR_UNSUPPORTED', message);
  });

  test.each([{ metadata: { a: '', 'a.b': '' } }, { metadata: { '': '' } }, { mlxLm: '0.30' }])(
    'refuses the options %j',
    async (options) => {
      const saving = saveMlxPromptCache(build(open(), kv), scratch('cache'), options);
      await expectRejection(saving, 'ERR_INVALID_ARGUMENT');
    },
  );
});
