// Families with recurrent state, and those with two caches in a layer.

import type { Family, Pattern, Recurrence, RopeRule } from './family';
import * as layers from './patterns';
import {
  heads,
  inLayers,
  latent,
  LOCAL_BASE,
  LOCAL_ROPE,
  M_ROPE,
  NO_ROPE,
  type Sizes,
  theta,
  turning,
  windowed,
} from './rows';
import * as states from './states';

/** A family with recurrent layers among its others. */
function hybrid(family: Family, recurrence: Recurrence, pattern: Pattern): Family {
  return { ...family, recurrence, pattern };
}

function qwenDelta(sizes: Sizes, rope?: RopeRule): Family {
  const defaults = {
    full_attention_interval: 4,
    linear_conv_kernel_dim: 4,
    linear_num_key_heads: 16,
    linear_num_value_heads: 32,
    linear_key_head_dim: 128,
    linear_value_head_dim: 128,
    partial_rotary_factor: 0.25,
  };
  const pattern = layers.fullEvery('full_attention_interval', 'recurrent');
  return hybrid(heads(sizes, defaults, { rope }), states.deltaInF32, pattern);
}

const MAMBA_KEYS = {
  mamba_d_conv: 'conv_kernel',
  mamba_d_state: 'state_size',
  mamba_expand: 'expand',
  mamba_n_groups: 'n_groups',
};
const MAMBA = { mamba_d_conv: 4, mamba_d_state: 16, mamba_expand: 2 };
const MAMBA2 = {
  ...MAMBA,
  mamba_d_state: 256,
  mamba_n_heads: 128,
  mamba_d_head: 'auto',
  mamba_n_groups: 1,
};

const bailingHybrid = hybrid(
  latent(
    42,
    {
      num_attention_heads: 32,
      head_dim: 128,
      layer_group_size: 6,
      linear_conv_kernel_dim: 4,
      ...theta(6e6),
    },
    { spellings: { linear_conv_kernel_dim: 'short_conv_kernel_size' } },
  ),
  states.ling,
  layers.groupsEndFull,
);

const kimiLinear = hybrid(
  latent(
    27,
    {
      linear_attn_config: undefined,
      linear_num_heads: 32,
      linear_head_dim: 128,
      linear_conv_kernel_dim: 4,
    },
    {
      ...NO_ROPE,
      spellings: {
        linear_num_heads: 'linear_attn_config.num_heads',
        linear_head_dim: 'linear_attn_config.head_dim',
        linear_conv_kernel_dim: 'linear_attn_config.short_conv_kernel_size',
      },
    },
  ),
  states.withHeads(states.splitDelta, 'linear_num_heads', 'linear_head_dim'),
  layers.given(
    'linear_attn_config.kda_layers',
    layers.listedIn('linear_attn_config.kda_layers', 'recurrent', 'full', 1),
    (_, layer) => (layer > 0 && layer % 4 === 0 ? 'full' : 'recurrent'),
  ),
);

const lfm2 = (hidden: number): Family =>
  hybrid(
    heads([32, hidden, 32, 8], { conv_L_cache: 3, ...theta(1e6) }),
    states.convolution,
    layers.given(
      'full_attn_idxs',
      layers.listedIn('full_attn_idxs', 'full', 'recurrent'),
      layers.allFull,
    ),
  );

export const HYBRID = {
  // Recurrent layers, alone or between others.
  bailing_hybrid: bailingHybrid,
  bailing_moe_linear: hybrid(
    heads([], { layer_group_size: undefined, ...turning(1) }),
    states.lightning(),
    layers.groupsEndFull,
  ),
  bamba: hybrid(
    heads([32, 4096, 32, 8], { ...MAMBA2, ...turning(0.5) }),
    states.mamba2,
    layers.listedIn('attn_layer_indices', 'full', 'recurrent'),
  ),
  gear: hybrid(
    heads([], { sliding_window: 512, conv_L_cache: 3, ...LOCAL_BASE }, LOCAL_ROPE),
    states.keyValueMixer,
    layers.allFull,
  ),
  granitemoehybrid: hybrid(
    heads([32, 4096, 32], MAMBA2, {
      spellings: { layer_types: 'layers_block_type' },
      rope: { turns: ({ settings }) => settings.get('position_embedding_type') === 'rope' },
    }),
    states.mamba2,
    layers.allRecurrent,
  ),
  jamba: hybrid(
    heads(
      [32, 4096, 32, 8],
      { ...MAMBA, attn_layer_period: 8, attn_layer_offset: 4 },
      { ...NO_ROPE, spellings: { layer_types: 'layers_block_type' } },
    ),
    states.mamba,
    layers.attentionAtOffset,
  ),
  kimi_linear: kimiLinear,
  lfm2: lfm2(2560),
  lfm2_moe: lfm2(2048),
  mamba: hybrid(
    heads([32, 768], MAMBA, {
      spellings: {
        ...MAMBA_KEYS,
        mamba_d_ssm: 'intermediate_size',
        num_hidden_layers: 'n_layer',
        hidden_size: 'd_model',
      },
    }),
    states.mamba,
    layers.allRecurrent,
  ),
  mamba2: hybrid(
    heads(
      [64, 4096],
      { ...MAMBA2, mamba_d_state: 128, mamba_d_head: 64, mamba_n_groups: 8 },
      {
        spellings: { ...MAMBA_KEYS, mamba_n_heads: 'num_heads', mamba_d_head: 'head_dim' },
      },
    ),
    states.mamba2,
    layers.allRecurrent,
  ),
  minimax: hybrid(
    windowed([32, 4096, 32, 8], {
      attn_type_list: undefined,
      rotary_dim: undefined,
      ...theta(1e6),
    }),
    states.lightning(),
    layers.given(
      'attn_type_list',
      layers.codedIn('attn_type_list', [
        [0, 'recurrent'],
        [1, 'full'],
      ]),
      (_, layer) => (layer % 2 === 0 ? 'full' : 'recurrent'),
    ),
  ),
  nemotron_h: hybrid(
    heads(
      [undefined, 4096, 32, 8, 128],
      {
        ...MAMBA2,
        mamba_d_state: 128,
        mamba_d_head: 64,
        mamba_n_groups: 8,
        hybrid_override_pattern: 'ME*-',
      },
      {
        ...NO_ROPE,
        spellings: {
          ...MAMBA_KEYS,
          mamba_d_state: 'ssm_state_size',
          mamba_n_heads: 'mamba_num_heads',
          mamba_d_head: 'mamba_head_dim',
          layer_types: 'layers_block_type',
          head_dim: 'attention_head_dim',
        },
        depth: (settings) =>
          settings.lengthOf(
            settings.has('layer_types') ? 'layer_types' : 'hybrid_override_pattern',
          ),
      },
    ),
    states.mamba2,
    layers.repeating('hybrid_override_pattern', {
      M: 'recurrent',
      '*': 'full',
      '-': 'none',
      E: 'none',
    }),
  ),
  olmo_hybrid: hybrid(
    heads(
      [32, 3840, 30],
      { linear_conv_kernel_dim: 4 },
      {
        rope: { turns: ({ settings }) => settings.stated('rope_parameters.rope_theta') !== null },
      },
    ),
    states.splitDelta,
    (settings, layer) =>
      layer % 4 === Math.min(3, settings.layerCount - 1) ? 'full' : 'recurrent',
  ),
  plamo2: hybrid(
    heads(
      [],
      {
        ...MAMBA,
        mamba_d_state: 64,
        mamba_n_groups: 0,
        mamba_step: 2,
        mamba_enabled: true,
        sliding_window: 2048,
      },
      {
        spellings: {
          head_dim: 'hidden_size_per_head',
          mamba_d_head: 'hidden_size_per_head',
          mamba_n_heads: 'mamba_num_heads',
          sliding_window: 'attention_window_size',
        },
        // That key leaves out the query's own position.
        window: (settings) => settings.integer('sliding_window') + 1,
      },
    ),
    states.mamba2,
    layers.attentionInMiddle,
  ),
  qwen3_5_moe_text: qwenDelta([40, 2048, 16, 2, 256], M_ROPE.rope),
  qwen3_5_text: qwenDelta([32, 4096, 16, 4, 256], M_ROPE.rope),
  qwen3_next: qwenDelta([48, 2048, 16, 2, 256]),
  recurrent_gemma: hybrid(
    heads(
      [26, 2560, 10],
      {
        sliding_window: 2048,
        conv1d_width: 4,
        block_types: ['recurrent', 'recurrent', 'attention'],
        ...turning(0.5),
      },
      {
        spellings: { sliding_window: 'attention_window_size', block_types: '_block_types' },
      },
    ),
    states.griffin,
    layers.repeating('block_types', { recurrent: 'recurrent', attention: 'sliding' }),
  ),
  rwkv7: hybrid(heads(), states.rwkv, layers.allRecurrent),

  // Layers with two caches.
  baichuan_m1: hybrid(
    heads(
      [],
      { sliding_window: undefined, sliding_window_layers: undefined },
      {
        parts: ['state', 'heads'],
        redirects: inLayers('sliding', {
          num_attention_heads: 'num_swa_attention_heads',
          num_key_value_heads: 'num_swa_key_value_heads',
        }),
      },
    ),
    states.lastKeyAndValue,
    layers.listedIn('sliding_window_layers', 'sliding', 'full'),
  ),
  falcon_h1: hybrid(
    heads([32, 4096, 32, 8], { ...MAMBA2, mamba_d_ssm: 1024 }, { parts: ['state', 'heads'] }),
    states.mamba2,
    layers.allFull,
  ),
  longcat_flash: latent(
    undefined,
    { num_layers: 28, ...theta(1e7) },
    {
      parts: ['latent', 'latent'],
      // `num_hidden_layers`, where there is one, counts each layer twice.
      depth: (settings) => settings.integer('num_layers'),
    },
  ),
  minimax_m3_vl_text: heads(
    [60, 6144, 64, 4, 128],
    {
      sparse_attention_config: undefined,
      index_head_dim: 128,
      rotary_dim: 64,
      ...turning(0.5),
      ...theta(5e6),
    },
    {
      parts: ['heads', 'index'],
      spellings: {
        index_head_dim: 'sparse_attention_config.sparse_index_dim',
        sparse_attention_freq: 'sparse_attention_config.sparse_attention_freq',
      },
    },
  ),
} satisfies Record<string, Family>;
