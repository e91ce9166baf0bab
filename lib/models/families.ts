// The model families that are understood. A config.json may omit any key that has its family's
// default value, so each family lists the defaults of its class in Hugging Face transformers.

import type { FloatType } from '../device/dtype';
import type { Fields } from './parse';
import {
  allFull,
  fullEvery,
  listedLayersAttend,
  lowerLayersAlternate,
  type Pattern,
  slidingIfSet,
  slidingThenFull,
  upperLayersSlide,
} from './patterns';

export interface Family {
  /** What its attention layers cache: heads of keys and values, a latent, or that and an index key. */
  attention: 'heads' | 'latent' | 'indexed';
  pattern: Pattern;
  defaults: Fields;
  /** Its own names for the usual keys. */
  spellings?: Record<string, string>;
  /** Of its published weights, where their configs do not say. Default: f32. */
  dtype?: FloatType;
}

type Sizes = [layers: number, hidden: number, heads: number, kvHeads?: number, headDim?: number];

function heads(sizes: Sizes, pattern = allFull, defaults: Fields = {}): Family {
  const [num_hidden_layers, hidden_size, num_attention_heads, num_key_value_heads, head_dim] =
    sizes;
  const usual = { num_hidden_layers, hidden_size, num_attention_heads, num_key_value_heads };
  return { attention: 'heads', pattern, defaults: { ...usual, head_dim, ...defaults } };
}

function latent(layers: number, attention: 'latent' | 'indexed' = 'latent'): Family {
  const sizes = { num_hidden_layers: layers, kv_lora_rank: 512, qk_rope_head_dim: 64 };
  const index = { index_head_dim: 128, index_topk_freq: 1, index_skip_topk_offset: 2 };
  return { attention, pattern: allFull, defaults: { ...sizes, ...index } };
}

function alternating(sizes: Sizes, sliding_window: number, sliding_window_pattern: number): Family {
  return heads(sizes, slidingThenFull, { sliding_window, sliding_window_pattern });
}

function qwen(sizes: Sizes, pattern: Pattern, max_window_layers = 28): Family {
  const window = { use_sliding_window: false, sliding_window: 4096, max_window_layers };
  return heads(sizes, pattern, window);
}

function gatedDelta(sizes: Sizes): Family {
  return heads(sizes, fullEvery('full_attention_interval', 'delta'), {
    full_attention_interval: 4,
    linear_conv_kernel_dim: 4,
    linear_num_key_heads: 16,
    linear_num_value_heads: 32,
    linear_key_head_dim: 128,
    linear_value_head_dim: 128,
  });
}

const GPT2_KEYS = {
  num_hidden_layers: 'n_layer',
  hidden_size: 'n_embd',
  num_attention_heads: 'n_head',
};

const families = {
  deepseek_v2: latent(32),
  deepseek_v3: latent(61),
  deepseek_v32: latent(61, 'indexed'),
  gemma: heads([28, 3072, 16, 16, 256]),
  gemma2: alternating([26, 2304, 8, 4, 256], 4096, 2),
  gemma3_text: alternating([26, 2304, 8, 4, 256], 4096, 6),
  glm: heads([40, 4096, 32, 2, 128]),
  glm4: heads([40, 4096, 32, 2, 128]),
  glm4_moe: heads([46, 4096, 96, 8]),
  glm4_moe_lite: latent(47),
  glm_moe_dsa: latent(78, 'indexed'),
  gpt2: { ...heads([12, 768, 12]), spellings: GPT2_KEYS },
  gpt_oss: { ...alternating([36, 2880, 64, 8, 64], 128, 2), dtype: 'bf16' },
  granite: heads([32, 4096, 32]),
  lfm2: heads([32, 2560, 32, 8], listedLayersAttend, { conv_L_cache: 3 }),
  llama: heads([32, 4096, 32]),
  ministral: heads([32, 4096, 32, 8], slidingIfSet, { sliding_window: 4096 }),
  ministral3: heads([34, 4096, 32, 8, 128], slidingIfSet),
  mistral: heads([32, 4096, 32, 8], slidingIfSet, { sliding_window: 4096 }),
  mixtral: heads([32, 4096, 32, 8], slidingIfSet),
  olmo2: heads([32, 4096, 32]),
  olmo3: alternating([32, 4096, 32], 4096, 4),
  phi3: heads([32, 3072, 32], slidingIfSet),
  qwen2: qwen([32, 4096, 32, 32], upperLayersSlide),
  qwen2_5_vl_text: qwen([80, 8192, 64, 8], upperLayersSlide, 80),
  qwen2_moe: qwen([24, 2048, 16, 16], lowerLayersAlternate),
  qwen2_vl_text: qwen([80, 8192, 64, 8], upperLayersSlide, 80),
  qwen3: qwen([32, 4096, 32, 32, 128], upperLayersSlide),
  qwen3_5_moe_text: gatedDelta([40, 2048, 16, 2, 256]),
  qwen3_5_text: gatedDelta([32, 4096, 16, 4, 256]),
  qwen3_moe: qwen([24, 2048, 32, 4], slidingIfSet),
  qwen3_next: gatedDelta([48, 2048, 16, 2, 256]),
  qwen3_vl_moe_text: heads([24, 2048, 16, 16]),
  qwen3_vl_text: heads([32, 4096, 32, 32, 128]),
} satisfies Record<string, Family>;

/** Each family by its `model_type`. */
export const FAMILIES: ReadonlyMap<string, Family> = new Map(Object.entries(families));

const ALIASES = new Map([
  ['kimi_k2', 'deepseek_v3'],
  ['kimi_k25', 'deepseek_v3'],
]);

/** Every `model_type` that `familyOf` knows, but for the `_text` forms of multimodal ones. */
export function modelTypes(): string[] {
  return [...FAMILIES.keys(), ...ALIASES.keys()].map((name) => name.replace(/_text$/, '')).sort();
}

/** A multimodal type such as `gemma3` stands for its decoder, `gemma3_text`. */
export function familyOf(modelType: string): Family | undefined {
  return FAMILIES.get(ALIASES.get(modelType) ?? modelType) ?? FAMILIES.get(`${modelType}_text`);
}
