import { configOfGguf } from '../../lib/models/gguf-config';
import { readGgufHeader } from '../../lib/models/gguf';
import { withInputFile } from '../../lib/util/io/file';
import { expectError } from '../support/errors';
import { fixturePath } from '../support/fixtures';
import { layersFromConfig, planOf } from './plans';

const headerOf = (name, fields) => ({
  'general.architecture': name,
  ...Object.fromEntries(Object.entries(fields).map(([key, value]) => [`${name}.${key}`, value])),
});
const SIZES = {
  block_count: 4,
  embedding_length: 48,
  'attention.head_count': 6,
  'attention.head_count_kv': 2,
};
const SSM = {
  'ssm.conv_kernel': 4,
  'ssm.inner_size': 96,
  'ssm.state_size': 10,
  'ssm.time_step_rank': 8,
  'ssm.group_count': 2,
};
const CONFIG = {
  num_hidden_layers: 4,
  hidden_size: 48,
  num_attention_heads: 6,
  num_key_value_heads: 2,
  head_dim: 8,
};

// The sizes are those that scripts/peers/tiny-ggufs.py gave to files that llama.cpp runs.
test.each([
  ['llama', { kvHeads: 2, headDim: 64 }],
  ['qwen2', { kvHeads: 2, headDim: 32 }],
  ['qwen3', { kvHeads: 2, headDim: 128 }],
  ['gemma3', { kvHeads: 1, headDim: 64, window: 32 }],
  ['deepseek2', { kvLoraRank: 64, ropeHeadDim: 32 }],
  ['lfm2', { shapes: [[2, 64]] }],
])('the header of a tiny %s gives its first layer', async (name, options) => {
  const config = await withInputFile(fixturePath('gguf', `${name}.gguf`), (file) =>
    readGgufHeader(file, configOfGguf),
  );
  expect(layersFromConfig(config)[0].options).toMatchObject(options);
});

test.each([
  [
    'llama',
    { 'attention.head_count_kv': undefined },
    { model_type: 'llama', num_key_value_heads: 6 },
  ],
  ['glm4moe', { block_count: 5, nextn_predict_layers: 1 }, { model_type: 'glm4_moe' }],
  ['olmo2', { 'attention.sliding_window': 7 }, { model_type: 'olmo3', sliding_window: 7 }],
  ['phi3', { 'attention.sliding_window': 0 }, { model_type: 'phi3' }],
  ['exaone4', {}, { model_type: 'llama' }],
  ['gemma3', {}, { model_type: 'llama' }],
  ['llama4', {}, { model_type: 'llama4_text' }],
  [
    'llama4',
    { 'attention.sliding_window': 0 },
    { model_type: 'llama4_text', attention_chunk_size: null },
  ],
  [
    'gemma4',
    {
      'attention.sliding_window': 7,
      'attention.sliding_window_pattern': [true, false, true, false],
      'attention.shared_kv_layers': 2,
      'attention.key_length': 16,
      'attention.key_length_swa': 8,
      'attention.head_count_kv': [2, 1, 2, 1],
    },
    {
      model_type: 'gemma4_text',
      sliding_window: 7,
      sliding_window_pattern: 2,
      num_kv_shared_layers: 2,
      global_head_dim: 16,
      attention_k_eq_v: true,
      num_global_key_value_heads: 1,
    },
  ],
  [
    'nemotron_h',
    { ...SSM, 'attention.head_count_kv': [0, 0, 2, 0], feed_forward_length: [0, 20, 0, 0] },
    {
      model_type: 'nemotron_h',
      hybrid_override_pattern: 'M-*M',
      mamba_num_heads: 8,
      mamba_head_dim: 12,
      ssm_state_size: 10,
      n_groups: 2,
    },
  ],
  [
    'qwen35',
    { ...SSM, full_attention_interval: 2 },
    {
      model_type: 'qwen3_5',
      full_attention_interval: 2,
      linear_num_key_heads: 2,
      linear_key_head_dim: 10,
      linear_num_value_heads: 8,
      linear_value_head_dim: 12,
    },
  ],
])('the header of %s %j has the caches of its config', (name, fields, config) => {
  expect(planOf(configOfGguf(headerOf(name, { ...SIZES, ...fields })))).toEqual(
    planOf({ ...CONFIG, ...config }),
  );
});

test.each([
  ['bert', {}, /architecture is 'bert'/],
  ['llama', { 'attention.causal': false }, /not causal/],
])('the header of %s %j is refused', (name, fields, message) => {
  expectError(
    () => planOf(configOfGguf(headerOf(name, { ...SIZES, ...fields }))),
    'ERR_UNSUPPORTED',
    message,
  );
});
