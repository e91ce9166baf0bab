// Families whose layers keep every token: as keys and values, or as latents.

import type { Family } from './family';
import * as layers from './patterns';
import {
  byLayer,
  heads,
  INTERLEAVED,
  latent,
  LLAMA3_BAND,
  M_ROPE,
  NO_ROPE,
  NORM_AFTER_ROPE,
  NUM_LAYERS,
  queryHeads,
  scaled,
  theta,
  type Traits,
  turning,
  UNSTATED_ROPE,
} from './rows';

const REVERSED = { rope: { reversed: true } } satisfies Traits;

const GPT2_KEYS = {
  num_hidden_layers: 'n_layer',
  hidden_size: 'n_embd',
  num_attention_heads: 'n_head',
};
const MPT_KEYS = {
  num_hidden_layers: 'n_layers',
  hidden_size: 'd_model',
  num_attention_heads: 'n_heads',
};
const DBRX_KEYS = {
  ...MPT_KEYS,
  num_key_value_heads: 'attn_config.kv_n_heads',
  rope_theta: 'attn_config.rope_theta',
};

/** Latent attention with DeepSeek's sparse attention (DSA). */
function indexed(layerCount: number): Family {
  const index = { index_head_dim: 128, index_topk_freq: 1, index_skip_topk_offset: 2 };
  return latent(layerCount, index, { parts: ['indexed latent'] });
}

export const FULL = {
  // Every layer is full.
  apertus: heads([32, 4096, 32], { ...theta(1.2e7), ...scaled('llama3', 8, 8192, LLAMA3_BAND) }),
  arcee: heads([32, 2560, 32]),
  bailing_moe: heads([], { ...turning(1), rotary_dim: undefined }),
  bitnet: heads([30, 2560, 20, 5], theta(5e5)),
  bloom: heads([2, 64, 8], {}, { ...NO_ROPE, spellings: { ...GPT2_KEYS, hidden_size: 'n_embed' } }),
  cohere: heads([40, 8192, 64], theta(5e5), INTERLEAVED),
  dbrx: heads([24, 2048, 16, 1], {}, { spellings: DBRX_KEYS }),
  deepseek: heads(),
  ernie4_5: heads([18, 1024, 16, 2, 128], theta(5e5), INTERLEAVED),
  ernie4_5_moe: heads([28, 2560, 20, 4], theta(5e5), INTERLEAVED),
  exaone: heads([32, 4096, 32, 8], theta(5e5), { spellings: NUM_LAYERS }),
  falcon: heads(
    [32, 4544, 71],
    { multi_query: true, num_kv_heads: undefined },
    {
      spellings: { ...GPT2_KEYS, hidden_size: 'n_embed' },
      rope: { turns: ({ settings }) => !settings.flag('alibi') },
      kvHeads: ({ settings }) =>
        settings.flag('multi_query') && !settings.flag('new_decoder_architecture')
          ? 1
          : settings.integerOr('num_kv_heads', () => queryHeads(settings)),
    },
  ),
  flex_olmo: heads([32, 4096, 32], theta(5e5)),
  gemma: heads([28, 3072, 16, 16, 256]),
  glm: heads([40, 4096, 32, 2, 128], turning(0.5), INTERLEAVED),
  glm4: heads([40, 4096, 32, 2, 128], turning(0.5), INTERLEAVED),
  glm4_moe: heads([46, 4096, 96, 8], turning(0.5)),
  glm4v_moe_text: heads([46, 4096, 96, 8], {}, M_ROPE),
  glm4v_text: heads([40, 4096, 32, 2], {}, M_ROPE),
  gpt2: heads([12, 768, 12], {}, { ...NO_ROPE, spellings: GPT2_KEYS }),
  gpt_bigcode: heads(
    [12, 768, 12],
    { multi_query: true },
    {
      ...NO_ROPE,
      spellings: GPT2_KEYS,
      kvHeads: ({ settings }) => (settings.flag('multi_query') ? 1 : queryHeads(settings)),
    },
  ),
  gpt_neox: heads([44, 6144, 64], turning(0.25), {
    spellings: { rope_theta: 'rotary_emb_base', partial_rotary_factor: 'rotary_pct' },
  }),
  gptj: heads([28, 4096, 16], { rotary_dim: 64 }, { ...INTERLEAVED, spellings: GPT2_KEYS }),
  granite: heads([32, 4096, 32]),
  helium: heads([24, 2560, 20, 20, 128], theta(1e5), INTERLEAVED),
  hunyuan_v1_dense: heads(
    [32, 4096, 32],
    {},
    { ...NORM_AFTER_ROPE, spellings: { head_dim: 'attention_head_dim' } },
  ),
  internlm2: heads(),
  internlm3: heads([48, 4096, 32, 2, 128]),
  iquestcoder: heads([80, 5120, 40, 8, 128]),
  Klear: heads(),
  'lille-130m': heads(
    [],
    {},
    { ...INTERLEAVED, spellings: { ...GPT2_KEYS, num_key_value_heads: 'n_kv_heads' } },
  ),
  llama: heads([32, 4096, 32]),
  minicpm: heads(),
  minimax_m2: heads([62, 3072, 48, 8, 128], {
    ...theta(5e6),
    ...turning(1),
    rotary_dim: undefined,
  }),
  molmo: heads([], {}, UNSTATED_ROPE),
  mpt: heads(
    [24, 2048, 16],
    {},
    {
      spellings: DBRX_KEYS,
      rope: { turns: ({ settings }) => settings.flag('attn_config.rope') },
      kvHeads: ({ settings }) =>
        settings.get('attn_config.attn_type') === 'multiquery_attention'
          ? 1
          : settings.integerOr('num_key_value_heads', () => queryHeads(settings)),
    },
  ),
  nanochat: heads([12, 768, 6], {}, REVERSED),
  nemotron: heads([32, 6144, 48], turning(0.5), { spellings: { head_dim: 'kv_channels' } }),
  olmo: heads([32, 4096, 32], {}, { spellings: MPT_KEYS }),
  olmo2: heads([32, 4096, 32]),
  olmoe: heads([16, 2048, 16]),
  opt: heads([12, 768, 12], {}, NO_ROPE),
  persimmon: heads([36, 4096, 64], turning(0.5)),
  phi: heads([24, 2048, 32], turning(0.5)),
  phi3small: heads([], theta(1e6), { spellings: { rope_theta: 'rope_embedding_base' } }),
  phixtral: heads([], { rotary_dim: 32 }, { spellings: GPT2_KEYS }),
  plamo: heads(
    [],
    { n_shared_head: 8 },
    {
      kvHeads: ({ settings }) =>
        Math.ceil(queryHeads(settings) / settings.integer('n_shared_head')),
    },
  ),
  qwen: heads([], {}, { spellings: { head_dim: 'kv_channels', rope_theta: 'rotary_emb_base' } }),
  qwen3_asr_text: heads([], {}, M_ROPE),
  qwen3_vl_moe_text: heads([24, 2048, 16, 16], {}, M_ROPE),
  qwen3_vl_text: heads([32, 4096, 32, 32, 128], {}, M_ROPE),
  seed_oss: heads([64, 4096, 80, 8, 128]),
  solar_open: heads([48, 4096, 64, 8, 128], { ...theta(1e6), ...turning(1) }),
  stablelm: heads([32, 2560, 32, 32], turning(0.25)),
  talkie: heads([], theta(1e6), REVERSED),
  telechat3: heads(),

  // Sizes that differ by layer.
  'nemotron-nas': heads(
    [],
    { block_configs: undefined },
    {
      pattern: layers.unlessRemoved,
      kvHeads: ({ settings, index }) =>
        Math.floor(
          queryHeads(settings) /
            settings.integer(`block_configs.${index}.attention.n_heads_in_group`),
        ),
    },
  ),
  openelm: heads(
    [],
    { num_kv_heads: undefined },
    {
      spellings: { num_hidden_layers: 'num_transformer_layers', rope_theta: 'rope_freq_constant' },
      redirects: byLayer({
        num_attention_heads: 'num_query_heads',
        num_key_value_heads: 'num_kv_heads',
      }),
    },
  ),

  // The same layers run several times, and each run has its own caches.
  iquestloopcoder: heads(
    [],
    { loop_num: 2, sliding_window: 64, ...theta(5e5) },
    {
      spellings: { sliding_window: 'loop_window_size' },
      depth: (settings) => settings.layerCount * settings.integer('loop_num'),
      pattern: (settings, layer) => (layer < settings.layerCount ? 'full' : 'sliding'),
    },
  ),
  nanbeige: heads(
    [],
    { num_loops: 1 },
    {
      depth(settings) {
        // This list has an item for each run but the last.
        const weights = settings.get('loop_loss_weights');
        const extra = Array.isArray(weights) ? weights.length : 0;
        return settings.layerCount * (extra > 0 ? extra + 1 : settings.integer('num_loops'));
      },
    },
  ),

  // Latent attention.
  deepseek_v2: latent(32),
  deepseek_v3: latent(61),
  deepseek_v32: indexed(61),
  glm4_moe_lite: latent(47),
  glm_moe_dsa: indexed(78),
  minicpm3: latent(62, { kv_lora_rank: 256, qk_rope_head_dim: 32, rope_interleave: false }),
  mistral4: latent(36, { kv_lora_rank: 256, ...scaled('yarn', 128, 8192) }),
  youtu: latent(32),
} satisfies Record<string, Family>;
