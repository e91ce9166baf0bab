// scripts/peers/mlx-from-config.py has mlx-lm's own models go on from such files.

import { readFileSync } from 'node:fs';
import { ModelCache, PrefixCache } from 'metal-kv';
import { loadMlxPromptCache, saveMlxPromptCache } from 'metal-kv/mlx';

import { splitFile } from '../support/cache-files';
import { describeBackends } from '../support/devices';
import { expectRejection } from '../support/errors';
import { range } from '../support/lists';
import { build, contentsOf, feed, randomly } from '../support/plans';
import { seeded } from '../support/random';
import { roundTo } from '../support/reference';
import { useScratchDirectory } from '../support/scratch';
import { MiB } from '../support/values';

const scratch = useScratchDirectory();

const SIZES = {
  num_hidden_layers: 2,
  num_attention_heads: 1,
  num_key_value_heads: 1,
  head_dim: 32,
};
const GEMMA = { ...SIZES, model_type: 'gemma2', sliding_window: 4 };
const LATENT = { num_hidden_layers: 2, kv_lora_rank: 8, qk_rope_head_dim: 2 };

describeBackends('a cache from a config, saved for mlx-lm', (open) => {
  function filled(config, tokens, options = {}) {
    const model = ModelCache.fromConfig(open(), config, { rewindSlack: 2, ...options });
    feed(model, tokens, randomly(seeded(1)));
    return model;
  }

  async function roundTrip(model, options?) {
    await saveMlxPromptCache(model, scratch('cache'), options);
    return loadMlxPromptCache(model.device, scratch('cache'));
  }

  const classesInFile = () => {
    const { metadata } = splitFile(readFileSync(scratch('cache')));
    return [metadata['1.0'], metadata['1.1']];
  };

  test.each([
    [
      { ...LATENT, model_type: 'deepseek_v2' },
      {},
      /layer 0: mlx-lm's 'deepseek_v2' keeps whole keys/,
    ],
    [
      { ...LATENT, model_type: 'glm_moe_dsa', index_topk_pattern: 'FS' },
      {},
      /layer 1: .*index keys in every layer/,
    ],
    [
      {
        ...SIZES,
        model_type: 'nemotron-nas',
        block_configs: [{ replace_with_linear: true }, { n_heads_in_group: 1 }].map(
          (attention) => ({ attention }),
        ),
      },
      {},
      /an empty cache for each replace_with_linear layer/,
    ],
    [GEMMA, {}, /layer 0: mlx-lm's 'gemma2' attends to every token/],
    [{ ...SIZES, model_type: 'llama' }, { dtype: 'q8', rotate: true }, /the option rotate/],
  ])('is refused where its model needs more (%#)', async (config, options, message) => {
    using model = filled(config, 7, options);
    using fork = model.fork();
    await expectRejection(saveMlxPromptCache(fork, scratch('cache')), 'ERR_UNSUPPORTED', message);
  });

  test('is refused if its caches are not in the order of its layers', async () => {
    using model = filled({ ...SIZES, model_type: 'llama' }, 2);
    using swapped = new ModelCache(
      model.layers.map((layer) => layer.fork()),
      { decoderLayers: [1, 0] },
    );
    await expectRejection(roundTrip(swapped), 'ERR_UNSUPPORTED', /order of its decoderLayers/);
  });

  test('has no window for a model that has none there, while it holds every token', async () => {
    using model = filled(GEMMA, 6);
    using loaded = (await roundTrip(model)).cache;
    expect(classesInFile()).toEqual(['KVCache', 'KVCache']);
    using held = model.layers[0].fetch({ queries: 6 });
    expect(contentsOf(loaded.layers[0])[0]).toEqual([...held.keys.toFloat32Array()]);
  });

  test('keeps the windows of a model that has them there', async () => {
    using model = filled({ ...GEMMA, model_type: 'gemma3_text', sliding_window_pattern: 2 }, 9);
    await saveMlxPromptCache(model, scratch('cache'));
    expect(classesInFile()).toEqual(['RotatingKVCache', 'KVCache']);
  });

  test("has Llama 4's chunks, which load as chunks", async () => {
    const text_config = { ...SIZES, attention_chunk_size: 4, no_rope_layers: [1, 0] };
    using model = filled({ model_type: 'llama4', text_config }, 11);
    using loaded = (await roundTrip(model)).cache;
    expect(classesInFile()).toEqual(['ChunkedKVCache', 'KVCache']);
    expect(loaded.layers.map(contentsOf)).toEqual(model.layers.map(contentsOf));
    loaded.mergeRows([model]); // The geometry is the same.
  });

  test.each([
    ['bfloat16', 'bf16'],
    ['float16', 'f16'],
    ['float32', 'f32'],
  ])("has Qwen's convolution inputs in %s", async (name, dtype) => {
    const delta = {
      linear_num_key_heads: 1,
      linear_num_value_heads: 1,
      linear_key_head_dim: 4,
      linear_value_head_dim: 2,
    };
    using model = filled(
      { ...SIZES, ...delta, model_type: 'qwen3_next', full_attention_interval: 2, dtype: name },
      3,
    );
    using loaded = (await roundTrip(model)).cache;
    const [inputs, matrix] = contentsOf(model.layers[0]);
    expect([loaded.layers[0].dtype].flat()[0]).toBe(dtype);
    expect(contentsOf(loaded.layers[0])).toEqual([
      inputs.map((value) => roundTo(dtype, value)),
      matrix,
    ]);
  });

  test('has the quantized tokens of a layer that also has exact ones', async () => {
    const config = { ...SIZES, model_type: 'llama' };
    using model = filled(config, 5, { dtype: 'q8', exactTokens: 2 });
    using plain = filled(config, 5, { dtype: 'q8' });
    using loaded = (await roundTrip(model)).cache;
    expect(loaded.layers.map(contentsOf)).toEqual(plain.layers.map(contentsOf));
  });

  test('still keeps moved tokens out of a prefix cache', async () => {
    const device = open();
    using model = build(device, [{ kind: 'kv', kvHeads: 1, headDim: 2 }]);
    feed(model, 9, randomly(seeded(1)));
    model.discard(3, 5, { rope: null });
    const { cache, metadata } = await roundTrip(model, { metadata: { model: 'mine' } });
    using loaded = cache;
    using prefixes = new PrefixCache(device, { namespace: 'mine', maxBytes: MiB });
    await prefixes.insert(loaded, range(0, 7));
    expect([metadata, (await prefixes.match(loaded, range(0, 8))).reusable]).toEqual([
      { model: 'mine' },
      3,
    ]);
  });
});
