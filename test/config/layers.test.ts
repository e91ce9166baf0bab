import { layersFromConfig } from '../../lib/models/layers';
import { expectError } from '../support/errors';

const LLAMA = {
  model_type: 'llama',
  num_hidden_layers: 2,
  hidden_size: 512,
  num_attention_heads: 4,
  num_key_value_heads: 2,
  torch_dtype: 'bfloat16',
};
const GEMMA = { model_type: 'gemma2', num_hidden_layers: 2, dtype: 'float16' };
const DEEPSEEK = { model_type: 'deepseek_v32', num_hidden_layers: 1, dtype: 'bfloat16' };
const FULL = 'full_attention';
const SLIDING = 'sliding_attention';

const optionsOf = (config, options?) =>
  layersFromConfig(config, options).map((plan) => plan.options);

describe('options', () => {
  test('reach every attention layer', () => {
    const given = { dtype: 'f32', rewindSlack: 3, maxTokens: 99, contiguous: true };
    expect(optionsOf(GEMMA, given)).toEqual([
      { kvHeads: 4, headDim: 256, window: 4096, ...given },
      { kvHeads: 4, headDim: 256, ...given },
    ]);
    expect(optionsOf(DEEPSEEK, { dtype: 'f16', maxTokens: 99 })).toEqual([
      { kvLoraRank: 512, ropeHeadDim: 64, dsa: { headDim: 128 }, dtype: 'f16', maxTokens: 99 },
    ]);
  });

  test('that are undefined leave the defaults', () => {
    expect(optionsOf(LLAMA, { dtype: undefined })).toEqual(optionsOf(LLAMA));
  });

  test.each([
    [LLAMA, { dtype: 'q8' }, { dtype: 'q8', scaleDtype: 'bf16', groupSize: 64 }],
    [GEMMA, { dtype: 'q4' }, { dtype: 'q4', scaleDtype: 'f16' }],
    [LLAMA, { valueDtype: 'q4' }, { dtype: 'bf16', valueDtype: 'q4', scaleDtype: 'bf16' }],
    [{ ...LLAMA, head_dim: 96 }, { dtype: 'q8' }, { groupSize: 32 }],
    [LLAMA, { dtype: 'q8', groupSize: 128 }, { groupSize: 128 }],
    [LLAMA, { dtype: 'q8', scaleDtype: 'f32' }, { scaleDtype: 'f32' }],
  ])('choose groups and scales that suit the model (%#)', (config, given, chosen) => {
    expect(optionsOf(config, given)[0]).toMatchObject(chosen);
  });

  test('leave recurrent state in the type that the model keeps it in', () => {
    const delta = { model_type: 'qwen3_next', dtype: 'bfloat16' };
    const convolution = {
      model_type: 'lfm2',
      full_attn_idxs: [1],
      head_dim: 64,
      dtype: 'bfloat16',
    };
    expect(optionsOf(delta, { dtype: 'q4' })[0].dtype).toBe('f32');
    expect(optionsOf(convolution, { dtype: 'q4' })[0].dtype).toBe('bf16');
  });

  test('stand in for a dtype that no cache has', () => {
    const config = { ...LLAMA, torch_dtype: 'float8_e4m3fn' };
    expectError(() => optionsOf(config), 'ERR_UNSUPPORTED', /config.torch_dtype.*float8_e4m3fn/);
    expect(optionsOf(config, { dtype: 'f16' })[0].dtype).toBe('f16');
  });

  test.each([
    [LLAMA, { window: 4 }, 'ERR_INVALID_ARGUMENT', /Unknown option 'window'/],
    [LLAMA, { dtype: 'float16' }, 'ERR_INVALID_ARGUMENT', /for dtype, received 'float16'/],
    [{ ...LLAMA, head_dim: 80 }, { dtype: 'q8' }, 'ERR_INVALID_ARGUMENT', /head size 80/],
    [DEEPSEEK, { rewindSlack: -1 }, 'ERR_INVALID_ARGUMENT', /rewindSlack/],
    [DEEPSEEK, { dtype: 'q8' }, 'ERR_UNSUPPORTED', /latent attention, for dtype/],
    [DEEPSEEK, { valueDtype: 'f32' }, 'ERR_UNSUPPORTED', /latent attention, for valueDtype/],
    [DEEPSEEK, { contiguous: true }, 'ERR_UNSUPPORTED', /latent attention, for contiguous/],
  ])('are refused where they cannot hold (%#)', (config, given, code, message) => {
    expectError(() => layersFromConfig(config, given), code, message);
  });
});

describe('a config', () => {
  const text = JSON.stringify(LLAMA, null, 2);
  const withKey = (json) => text.replace('{', `{${json},`);

  test.each([
    ['text', text],
    ['bytes', Buffer.from(text)],
    ['text with a byte order mark', `\uFEFF${text}`],
    ['UTF-8 with a mark and CRLF', Buffer.from(`\uFEFF${text.replaceAll('\n', '\r\n')}`)],
    ['UTF-16LE', Buffer.from(`\uFEFF${text}`, 'utf16le')],
    ['UTF-16BE', Buffer.from(`\uFEFF${text}`, 'utf16le').swap16()],
    ["Python's JSON", withKey('"limits": [-Infinity, NaN, Infinity], "note": "a \\" NaN"')],
  ])('reads the same as %s', (_, source) => {
    expect(layersFromConfig(source)).toEqual(layersFromConfig(LLAMA));
  });

  test('has a window only in a family whose attention reads it', () => {
    expect(layersFromConfig({ ...LLAMA, sliding_window: 8 })).toEqual(layersFromConfig(LLAMA));
  });

  test("takes the decoder's dtype before that of the model around it", () => {
    const config = { model_type: 'llava', dtype: 'float32', text_config: LLAMA };
    expect(optionsOf(config)[0].dtype).toBe('bf16');
  });

  test.each([
    [{ model_type: 'mamba2' }, /config.model_type is 'mamba2'.*llama/],
    [{ model_type: 'constructor' }, /'constructor'/],
    [{ text_config: { model_type: 'llama4_text' } }, /config.text_config.model_type is 'llama4/],
    [{ layer_types: [FULL, 'chunked_attention'] }, /layer_types\[1\] is 'chunked_attention'/],
    [{ layer_types: ['linear_attention', FULL] }, /layer_types\[0\] is 'linear_attention'/],
    [{ ...DEEPSEEK, layer_types: [SLIDING] }, /layer_types\[0\] is 'sliding_attention'/],
    [{ num_kv_shared_layers: 1 }, /num_kv_shared_layers is 1.*share a cache/],
    [{ attention_chunk_size: 8192 }, /chunked attention/],
    [{ kv_lora_rank: 512 }, /kv_lora_rank is 512/],
    [{ per_layer_config: { 1: { head_dim: 8 } } }, /per_layer_config/],
    [{ is_encoder_decoder: true, text_config: LLAMA }, /config.is_encoder_decoder/],
    [{ ...GEMMA, use_bidirectional_attention: true }, /not causal/],
  ])('that is not understood is refused by name: %j', (fields, message) => {
    expectError(() => layersFromConfig({ ...LLAMA, ...fields }), 'ERR_UNSUPPORTED', message);
  });

  test.each([
    [{ model_type: undefined }, /string for config.model_type, received undefined/],
    [{ text_config: [] }, /object for config.text_config/],
    [{ num_hidden_layers: '2' }, /config.num_hidden_layers, received '2'/],
    [{ num_hidden_layers: 1e9 }, /config.num_hidden_layers/],
    [{ model_type: 'gpt2', num_hidden_layers: undefined, n_layer: 0 }, /config.n_layer/],
    [{ num_key_value_heads: 3 }, /divisor of config.num_attention_heads, 4/],
    [{ head_dim: 0 }, /config.head_dim, received 0/],
    [{ layer_types: [FULL] }, /2, as in config.num_hidden_layers, for the length/],
    [{ layer_types: [FULL, SLIDING] }, /config.sliding_window, received undefined/],
    [{ model_type: 'qwen2', layer_types: [FULL, SLIDING] }, /config.use_sliding_window/],
    [{ model_type: 'qwen2', use_sliding_window: 'false' }, /boolean for config.use_sliding/],
    [{ model_type: 'lfm2', full_attn_idxs: [2] }, /config.full_attn_idxs\[0\]/],
    [{ ...DEEPSEEK, index_topk_pattern: 'X' }, /config.index_topk_pattern\[0\]/],
  ])('with a wrong value is refused by name: %j', (fields, message) => {
    expectError(() => layersFromConfig({ ...LLAMA, ...fields }), 'ERR_INVALID_ARGUMENT', message);
  });

  test.each([
    [null, /an object for config/],
    [Promise.resolve(LLAMA), /an object for config, received Promise/],
    [new URL('file:///config.json'), /an object for config, received /],
    ['model/config.json', /the contents of a config.json/],
    [Buffer.alloc(0), /the contents of a config.json/],
    [text.slice(0, -1), /not valid JSON/],
    [text.replace('512', 'NaN'), /config.hidden_size, received 'NaN'/],
  ])('that is none is refused (%#)', (config, message) => {
    expectError(() => layersFromConfig(config), 'ERR_INVALID_ARGUMENT', message);
  });
});
