// The model families that are understood. A config.json may omit any key that has its family's
// default value, so each family lists the defaults of its class in Hugging Face transformers. A family
// that transformers lacks has few, and its configs have to state their sizes.

import type { Family } from './family';
import { FULL } from './full';
import { HYBRID } from './hybrid';
import * as states from './states';
import { WINDOWED } from './windowed';

const families = { ...FULL, ...WINDOWED, ...HYBRID };

/** Each family by its `model_type`. */
export const FAMILIES: ReadonlyMap<string, Family> = new Map(Object.entries(families));

/** Other types that cache as a family does, and have its defaults. */
export const ALIASES: ReadonlyMap<string, keyof typeof families> = new Map([
  ['bailing_moe_v3', 'bailing_hybrid'],
  ['codegen', 'gptj'],
  ['falcon_mamba', 'mamba'],
  ['granitemoe', 'granite'],
  ['granitemoeshared', 'granite'],
  ['hunyuan', 'hunyuan_v1_dense'],
  ['hunyuan_v1_moe', 'hunyuan_v1_dense'],
  ['joyai_llm_flash', 'deepseek_v3'],
  ['kimi_k2', 'deepseek_v3'],
  ['kimi_k25', 'deepseek_v3'],
  ['kimi_k3', 'kimi_linear'],
  ['kimi_vl', 'deepseek_v3'],
  ['llava', 'llama'],
  ['minimax_m3', 'minimax_m3_vl_text'],
  ['phi-msft', 'phixtral'],
  ['phi4mm', 'phi4_multimodal'],
  ['prism_hadamard_qwen35', 'qwen3_5_text'],
  ['step3p7', 'step3p5'],
  ['xverse', 'llama'],
  ['youtu_llm', 'youtu'],
]);

/** What the model around a decoder changes in its family, by that model's type. */
export const WRAPPERS: ReadonlyMap<string, Partial<Family>> = new Map<string, Partial<Family>>([
  ['deepseek_vl_v2', { defaults: { num_hidden_layers: 30 } }],
  ['gemma3', { bidirectional: 'images' }],
  [
    'kimi_k3',
    { recurrence: states.withHeads(states.delta, 'linear_num_heads', 'linear_head_dim') },
  ],
  ['paligemma', { bidirectional: 'prefix' }],
  ['shieldgemma2', { bidirectional: 'images' }],
]);

/** A multimodal type such as `gemma3` stands for its decoder, `gemma3_text`. */
export function familyOf(modelType: string): Family | undefined {
  return FAMILIES.get(ALIASES.get(modelType) ?? modelType) ?? FAMILIES.get(`${modelType}_text`);
}
