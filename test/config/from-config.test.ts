import { KVCache, MLACache, ModelCache, RecurrentCache } from 'metal-kv';

import published from '../fixtures/configs/published.json';
import { describeBackends } from '../support/devices';
import { expectError } from '../support/errors';
import { seeded } from '../support/random';
import { randomInput } from '../support/values';

describeBackends('ModelCache.fromConfig', (open) => {
  test.each([
    ['Llama-3.1-8B', KVCache, 32 * 2 * 8 * 128 * 2],
    ['Qwen3-Next-80B-A3B-Thinking', RecurrentCache, 12 * 2 * 2 * 256 * 2],
    ['GLM-5.2', MLACache, (78 * (512 + 64) + 21 * 128) * 2],
  ])('makes the layers of %s, and takes no memory yet', (name, firstKind, bytesPerToken) => {
    const device = open();
    using model = ModelCache.fromConfig(device, published[name]);
    expect(model.layers).toHaveLength(published[name].num_hidden_layers);
    expect(model.layers[0]).toBeInstanceOf(firstKind);
    expect(model.bytesPerToken()).toBe(bytesPerToken);
    expect(device.memory().usedBytes).toBe(0);
  });

  test.each([
    [{ model_type: 'gemma3', text_config: { model_type: 'gemma3_text' } }, 'images'],
    [{ model_type: 'gemma3_text' }, null],
    [{ model_type: 'paligemma', text_config: { model_type: 'gemma' } }, 'prefix'],
    [
      {
        model_type: 'paligemma',
        text_config: { model_type: 'gemma2', use_bidirectional_attention: true },
      },
      'prefix',
    ],
    [{ model_type: 'gemma4_text', use_bidirectional_attention: 'vision' }, 'images-in-windows'],
    [{ model_type: 'gemma4_unified' }, 'images-in-windows'],
    [{ model_type: 'gemma4' }, null],
    [{ model_type: 'mpt', attn_config: { prefix_lm: true } }, 'prefix'],
    [{ model_type: 'qwen2', causal_attn: false }, 'blocks'],
  ])('says which tokens of %j see later ones', (config, spans) => {
    using model = ModelCache.fromConfig(open(), config);
    expect(model.bidirectional).toBe(spans);
  });

  test.each(['bf16', 'q8'])('keeps the values of a bf16 model past 65,504 in %s', (dtype) => {
    const config = { model_type: 'llama', num_hidden_layers: 1, dtype: 'bfloat16' };
    using model = ModelCache.fromConfig(open(), config, dtype === 'q8' ? { dtype } : {});
    const [layer] = model.layers;
    const { data } = randomInput([32 * 128], seeded(1));
    data[0] = 1e6;
    using held = layer.appendAndFetch(data, data);
    expect(held.keys.toFloat32Array()[0] / 1e6).toBeCloseTo(1, 1);
  });

  test('refuses what is not a device', () => {
    const call = () => ModelCache.fromConfig({}, published['Qwen3-8B']);
    expectError(call, 'ERR_INVALID_ARGUMENT', /device/);
  });
});
