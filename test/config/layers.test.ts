import { expectError } from '../support/errors';
import { layersFromConfig } from './plans';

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
    [LLAMA, { dtype: 'q4', rotate: true, exactTokens: 8 }, { rotate: true, exactTokens: 8 }],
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
    ['llm_config', { model_type: 'internvl_chat', llm_config: LLAMA }],
    ['language_config', { model_type: 'multi_modality', language_config: LLAMA }],
    ['thinker_config', { model_type: 'omni', thinker_config: { text_config: LLAMA } }],
    ['llm_config, under a type that was given to it', { model_type: 'llama', llm_config: LLAMA }],
  ])('has its decoder in %s', (_, config) => {
    expect(layersFromConfig(config)).toEqual(layersFromConfig(LLAMA));
  });

  test('may list the types of the layers that draft, after the others', () => {
    const config = { ...GEMMA, layer_types: [FULL, SLIDING, FULL], num_nextn_predict_layers: 1 };
    expect(optionsOf(config).map(({ window }) => window)).toEqual([undefined, 4096]);
  });

  test.each([
    [
      { model_type: 'bert' },
      /config.model_type is 'bert', whose layers are not known. If it is a causal/,
    ],
    [{ model_type: 'constructor' }, /'constructor'/],
    [
      { model_type: 'zamba9', mamba_d_state: 8, sliding_window: 8 },
      /It has Mamba layers, sliding windows/,
    ],
    [{ model_type: 'deepseek_v4', compress_ratios: [0, 4] }, /compressed groups of tokens/],
    [
      { text_config: { model_type: 'mllama_text_model', cross_attention_layers: [3] } },
      /config.text_config.cross_attention_layers.*cross-attention/,
    ],
    [{ layer_types: [FULL, 'chunked_attention'] }, /layer_types\[1\] is 'chunked_attention'/],
    [{ layer_types: ['linear_attention', FULL] }, /layer_types\[0\] is 'linear_attention'/],
    [{ ...DEEPSEEK, layer_types: [SLIDING] }, /layer_types\[0\] is 'sliding_attention'/],
    [{ per_layer_config: { 1: { skip: ['attention'] } } }, /per_layer_config.1 has skip/],
    [{ per_layer_config: { 1: { is_causal: false } } }, /per_layer_config.1.is_causal/],
    [{ per_layer_config: { 1: { v_head_dim: 32 } } }, /per_layer_config.1.v_head_dim/],
    [{ per_layer_config: { 1: { sliding_window: 8 } } }, /gives layer 1 a window/],
    [{ ...DEEPSEEK, use_mla: false }, /use_mla is false.*'deepseek'/],
    [{ is_encoder_decoder: true, text_config: LLAMA }, /config.is_encoder_decoder/],
    [{ is_causal: false }, /config.is_causal is false.*not causal/],
    [{ ...GEMMA, use_bidirectional_attention: true }, /not causal/],
    [{ model_type: 'gemma4_text', use_bidirectional_attention: 'all' }, /not causal/],
  ])('that is not understood is refused by name: %j', (fields, message) => {
    expectError(() => layersFromConfig({ ...LLAMA, ...fields }), 'ERR_UNSUPPORTED', message);
  });

  test.each([
    [{ num_kv_shared_layers: 1 }, /num_kv_shared_layers is 1.*share a cache/],
    [{ attention_chunk_size: 8192 }, /chunked attention/],
    [{ kv_lora_rank: 512 }, /kv_lora_rank is 512/],
    [{ v_head_dim: 64 }, /values another size than keys/],
    [{ hybrid_override_pattern: 'M*' }, /Mamba layers/],
    [
      { sliding_window: 4096, sliding_window_pattern: 4 },
      /sliding_window_pattern is 4.*which layers slide/,
    ],
    [{ sliding_window: 4096, use_sliding_window: true }, /use_sliding_window is true/],
    [
      { sliding_window: 4096, architectures: ['Starcoder2ForCausalLM'] },
      /gives 'Starcoder2ForCausalLM' a window/,
    ],
    [{ num_hidden_layers: undefined, n_layers: 3 }, /n_layers is 3.*stands for num_hidden_layers/],
    [{ num_key_value_heads: undefined, num_kv_heads: 1 }, /stands for num_key_value_heads/],
    [{ num_hidden_layers: undefined, lm: { num_hidden_layers: 2 } }, /its 'lm' has layers/],
  ])("of another model is not taken for a Llama's: %j", (fields, message) => {
    expectError(() => layersFromConfig({ ...LLAMA, ...fields }), 'ERR_UNSUPPORTED', message);
  });

  test('has the depth of the model around it, and the one KV head of a multi-query MPT', () => {
    const language_config = { model_type: 'deepseek_v2' };
    expect(layersFromConfig({ model_type: 'deepseek_vl_v2', language_config })).toHaveLength(30);
    const attn_config = { attn_type: 'multiquery_attention' };
    expect(layersFromConfig({ model_type: 'mpt', attn_config })[0].options.kvHeads).toBe(1);
  });

  test("keeps its own family inside another model, and a layer's keys in that family's names", () => {
    const language_config = {
      model_type: 'deepseek',
      use_mla: false,
      hidden_size: 64,
      num_attention_heads: 8,
    };
    const [inner] = layersFromConfig({ model_type: 'deepseek_vl_v2', language_config });
    expect(inner.options).toEqual(
      layersFromConfig({ ...language_config, num_hidden_layers: 1 })[0].options,
    );
    const gpt2 = { model_type: 'gpt2', n_layer: 2, per_layer_config: { 1: { n_head: 6 } } };
    expect(layersFromConfig(gpt2).map(({ options }) => options.kvHeads)).toEqual([12, 6]);
  });

  test('with a string that never ends is refused in one pass', () => {
    const text = `{"${'\\"'.repeat(500_000)}`;
    expectError(() => layersFromConfig(text), 'ERR_INVALID_ARGUMENT', /not valid JSON/);
  });

  test('of another model is taken for one if it says nothing that a Llama lacks', () => {
    const qwen = {
      architectures: ['Qwen2ForCausalLM'],
      sliding_window: 8,
      use_sliding_window: false,
    };
    const granite = { mamba_d_state: 256, layer_types: ['attention', 'attention'] };
    for (const fields of [qwen, granite]) {
      expect(layersFromConfig({ ...LLAMA, ...fields })).toEqual(layersFromConfig(LLAMA));
    }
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
    [{ per_layer_config: { 1: { head_dim: 0 } } }, /config.per_layer_config.1.head_dim/],
    [{ per_layer_config: { 2: {} } }, /each key of config.per_layer_config/],
    [
      { model_type: 'gemma3n_text', num_kv_shared_layers: 1, layer_types: [SLIDING, FULL] },
      /leaves a full layer for layer 1 to read/,
    ],
    [{ model_type: 'nemotron_h', hybrid_override_pattern: 'M?' }, /hybrid_override_pattern\[1\]/],
    [{ model_type: 'nemotron_h', hybrid_override_pattern: 'E-' }, /a layer that has a cache/],
    [{ model_type: 'internlm2', hidden_size: undefined }, /config.hidden_size, received undefined/],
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
