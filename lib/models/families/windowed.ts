// Families with sliding or chunked layers, and those whose layers share a cache.

import type { Fields } from '../parse';
import type { DecoderLayer, Family } from './family';
import * as layers from './patterns';
import {
  alternating,
  byLayer,
  byType,
  heads,
  inLayers,
  isFull,
  isListed,
  isSliding,
  LLAMA3_BAND,
  LOCAL_BASE,
  LOCAL_ROPE,
  M_ROPE,
  NORM_AFTER_ROPE,
  NUM_LAYERS,
  qwen,
  scaled,
  type Sizes,
  theta,
  turning,
  UNSTATED_ROPE,
  windowed,
} from './rows';

function gemma4(window: number, use_bidirectional_attention?: string): Family {
  const defaults = {
    global_head_dim: 512,
    num_kv_shared_layers: 0,
    use_bidirectional_attention,
    ...byType({ rope_type: 'proportional', ...turning(0.25), ...theta(1e6) }, theta(1e4)),
    ...turning(1),
  };
  return alternating([30, 2304, 8, 4, 256], [window, 6], defaults, {
    pattern: (settings, layer) =>
      layer === settings.layerCount - 1 ? 'full' : layers.slidingThenFull(settings, layer),
    redirects(layer) {
      // Newer configs have the sizes of full layers in `per_layer_config`.
      if (layer.settings.has('per_layer_config')) return {};
      const hasOwnHeads = layer.settings.flag('attention_k_eq_v');
      return inLayers('full', {
        head_dim: 'global_head_dim',
        ...(hasOwnHeads && { num_key_value_heads: 'num_global_key_value_heads' }),
      })(layer);
    },
  });
}

function muse(sizes: Sizes, defaults: Fields = {}): Family {
  const turns = ({ settings, index, type }: DecoderLayer): boolean =>
    settings.has('layer_rope_theta')
      ? settings.ofLayer('layer_rope_theta', index, (_, base) => Boolean(base))
      : type === 'sliding';
  const traits = { pattern: layers.fullFromTop, rope: { turns } };
  return windowed(sizes, { sliding_window: 2048, ...defaults }, traits);
}

const exaone4 = alternating(
  [32, 4096, 32, 32],
  [4096, 4],
  {},
  {
    pattern: layers.periodOrLetters,
    // In a model with windows, only the sliding layers have RoPE.
    rope: { turns: (layer) => isSliding(layer) || !layer.settings.has('sliding_window') },
  },
);

export const WINDOWED = {
  // Every layer slides, if there is a window.
  ministral: windowed([32, 4096, 32, 8], { sliding_window: 4096 }),
  ministral3: windowed([34, 4096, 32, 8, 128], { ...theta(1e6), ...scaled('yarn', 16, 16384) }),
  mistral: windowed([32, 4096, 32, 8], { sliding_window: 4096 }),
  mixtral: windowed([32, 4096, 32, 8], theta(1e6)),
  phi3: windowed([32, 3072, 32], turning(1)),
  phi4_multimodal: windowed([32, 3072, 32, 8], turning(1)),
  phimoe: windowed([32, 4096, 32, 8], theta(1e6)),
  qwen3_omni_moe_text: windowed([28, 2048, 28, 4], { use_sliding_window: true }, M_ROPE),
  starcoder2: windowed([30, 3072, 24, 2]),

  // Some layers slide, if the config turns that on.
  dots1: qwen([62, 4608, 32, 32], { use_sliding_window: true, max_window_layers: 62 }),
  mimo: qwen([]),
  minicpmv: qwen([], {}, UNSTATED_ROPE),
  qwen2: qwen([32, 4096, 32, 32]),
  qwen2_5_omni_text: qwen([28, 3584, 28, 4], { sliding_window: 32768 }, M_ROPE),
  qwen2_5_vl_text: qwen([80, 8192, 64, 8], { max_window_layers: 80 }, M_ROPE),
  qwen2_moe: qwen([24, 2048, 16, 16], {}, { pattern: layers.lowerLayersAlternate }),
  qwen2_vl_text: qwen([80, 8192, 64, 8], { max_window_layers: 80 }, M_ROPE),
  qwen3: qwen([32, 4096, 32, 32, 128]),
  qwen3_moe: qwen([24, 2048, 32, 4], {}, { pattern: layers.slidingIfSet }),
  smollm3: qwen(
    [36, 2048, 16, 4],
    { sliding_window: undefined, no_rope_layer_interval: 4, ...theta(2e6) },
    {
      pattern: (settings, layer) =>
        layers.isListedWithRope(settings, layer) ? 'full' : layers.slidingIfSet(settings, layer),
      rope: { turns: isListed },
    },
  ),

  // Sliding or chunked layers between full ones.
  afmoe: alternating(
    [32, 2048, 16, undefined, 128],
    [1024, 4],
    {},
    {
      spellings: { sliding_window_pattern: 'global_attn_every_n_layers' },
      rope: { turns: isSliding },
    },
  ),
  cohere2: alternating(
    [40, 8192, 64],
    [4096, 4],
    {},
    { rope: { interleaved: true, turns: isSliding } },
  ),
  cwm: windowed(
    [64, 6144, 48, 8, 128],
    { sliding_window: 8192, ...theta(1e6), ...scaled('llama3', 16, 8192, LLAMA3_BAND) },
    {
      pattern: (_, layer) => (layer % 4 === 0 ? 'full' : 'sliding'),
    },
  ),
  exaone4,
  exaone_moe: exaone4,
  gemma2: alternating([26, 2304, 8, 4, 256], [4096, 2]),
  gemma3_text: alternating([26, 2304, 8, 4, 256], [4096, 6], LOCAL_BASE, LOCAL_ROPE),
  gpt_oss: alternating(
    [36, 2880, 64, 8, 64],
    [128, 2],
    { ...theta(1.5e5), ...scaled('yarn', 32, 4096, { truncate: false }) },
    { dtype: 'bf16' },
  ),
  laguna: heads([40, 2048, 48, 8, 128], {
    sliding_window: 512,
    ...turning(1),
    ...byType({ ...theta(5e5), ...turning(0.5) }, theta(1e4)),
  }),
  llama4_text: heads(
    [48, 5120, 40, 8, 128],
    { attention_chunk_size: 8192, no_rope_layer_interval: 4, ...theta(5e5) },
    {
      pattern: (settings, layer) =>
        layers.isListedWithRope(settings, layer) && settings.has('attention_chunk_size')
          ? 'chunked'
          : 'full',
      rope: { interleaved: true, turns: isListed },
    },
  ),
  mellum: heads([28, 2304, 32, 4, 128], {
    sliding_window: 1024,
    ...byType(theta(5e5), theta(1e4)),
  }),
  mimo_v2_flash: heads(
    [48, 4096, 64, 4, 192],
    {
      // Its configs repeat the window there. No layer is chunked.
      attention_chunk_size: undefined,
      v_head_dim: 128,
      sliding_window: 129,
      hybrid_layer_pattern: undefined,
      swa_rope_theta: 1e4,
      ...theta(5e6),
      ...turning(0.334),
    },
    {
      pattern: layers.given(
        'hybrid_layer_pattern',
        layers.codedIn('hybrid_layer_pattern', [
          [0, 'full'],
          [1, 'sliding'],
        ]),
        (_, layer) => (layer === 0 || (layer + 1) % 6 === 0 ? 'full' : 'sliding'),
      ),
      redirects: inLayers('sliding', {
        head_dim: 'swa_head_dim',
        v_head_dim: 'swa_v_head_dim',
        rope_theta: 'swa_rope_theta',
      }),
      kvHeads({ settings, type }) {
        const usual = settings.integer('num_key_value_heads');
        return type === 'full'
          ? usual
          : settings.integerOr('swa_num_key_value_heads', () => 2 * usual);
      },
      // That key leaves out the query's own position.
      window: (settings) =>
        settings.has('sliding_window_size')
          ? settings.integer('sliding_window_size') + 1
          : settings.integer('sliding_window'),
    },
  ),
  muse_glimmer_text: muse([52, 6656, 32, 2, 128]),
  muse_spark_text: muse([62, 8192, 128, 16, 64], theta(5e5)),
  olmo3: alternating([32, 4096, 32], [4096, 4], theta(5e5), { rope: { scales: isFull } }),
  plamo3: alternating(
    [],
    [2048, 8],
    { rope_local_theta: 1e4, ...theta(1e6) },
    {
      spellings: { sliding_window: 'window_size' },
      redirects: inLayers('sliding', { rope_theta: 'rope_local_theta' }),
    },
  ),
  spark2_5: alternating([], [undefined, 4], turning(1)),
  step3p5: heads(
    [45, 4096, 64, 8, 128],
    { sliding_window: undefined, ...turning(1) },
    {
      spellings: { num_key_value_heads: 'num_attention_groups' },
      rope: { scales: isFull },
      redirects: (layer) => ({
        ...byLayer({ rope_theta: 'rope_theta', partial_rotary_factor: 'partial_rotary_factors' })(
          layer,
        ),
        ...inLayers('sliding', {
          num_attention_heads: 'attention_other_setting.num_attention_heads',
          num_key_value_heads: 'attention_other_setting.num_attention_groups',
        })(layer),
      }),
    },
  ),
  vaultgemma: alternating([26, 2304, 8, 4, 256], [4096, 2]),

  // The last layers read the keys and values of earlier ones.
  afm7: heads(
    [],
    {},
    {
      ...NORM_AFTER_ROPE,
      spellings: {
        ...NUM_LAYERS,
        hidden_size: 'hidden_dim',
        num_attention_heads: 'num_heads',
        num_key_value_heads: 'num_kv_heads',
        num_kv_shared_layers: 'num_kv_reuse_layers',
      },
    },
  ),
  gemma3n_text: alternating(
    [35, 2048, 8, 2, 256],
    [512, 5],
    { num_kv_shared_layers: 15, ...LOCAL_BASE },
    LOCAL_ROPE,
  ),
  gemma4_text: gemma4(512),
  gemma4_unified_text: gemma4(1024, 'vision'),
} satisfies Record<string, Family>;
