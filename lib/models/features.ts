// Keys of a config that change what a layer caches. To ignore one would give a cache that is wrong with
// no error, so a config is refused unless its family reads them.

import { MetalKVError, show } from '../util/errors';
import type { Fields } from './parse';

/** An object in a config, with its path in the file. */
export type Level = [path: string, fields: Fields];

/** What no cache here can hold, and the keys that ask for it. */
const MISSING = byKey({
  'cross-attention': 'add_cross_attention cross_attention_layers is_encoder_decoder',
  'attention over compressed groups of tokens': 'compress_ratios compress_rates',
  'a cache of token ids, for n-gram embeddings': 'emb_neighbor_num ngram_vocab_size_ratio',
  'loops that share their keys and values': 'loop_share_kv enable_double_loop_split',
  'attention across layers': 'enable_depth_attention',
});

/** What some families have, and the keys that ask for it. */
export const FEATURES = byKey({
  'chunked attention': 'attention_chunk_size',
  'latent attention': 'kv_lora_rank',
  'sparse attention with index keys': 'index_head_dim sparse_attention_config',
  'layers that share a cache': 'kv_sharing_modes kv_source_layers num_kv_shared_layers',
  'layers that run several times': 'loop_num num_loops total_ut_steps',
  'one KV head': 'multi_query multi_query_attention',
  'sizes that differ by layer': 'block_configs global_head_dim',
});

/** The sizes of recurrent layers. A config whose `layer_types` has none may still carry them. */
export const RECURRENT = byKey({
  'linear attention': 'layer_group_size linear_attn_config linear_conv_kernel_dim',
  'Mamba layers': 'hybrid_override_pattern mamba_d_state ssm_state_size state_size',
  'convolution layers': 'conv_L_cache conv1d_width',
});

/** Keys that say which layers slide. */
export const WINDOW_PATTERNS = [
  'attention_layers',
  'global_attn_every_n_layers',
  'hybrid_layer_pattern',
  'layer_switch',
  'sliding_window_layers',
  'sliding_window_pattern',
];

function byKey(features: Record<string, string>): [key: string, feature: string][] {
  return Object.entries(features).flatMap(([feature, keys]) =>
    keys.split(' ').map((key): [string, string] => [key, feature]),
  );
}

/** The name and value of the first of `keys` that is set, in the first level that has one. */
export function find(levels: readonly Level[], ...keys: string[]): [string, unknown] | undefined {
  for (const [path, fields] of levels) {
    const key = keys.find((name) => fields[name] !== undefined && fields[name] !== null);
    if (key) return [`${path}.${key}`, fields[key]];
  }
  return undefined;
}

/** "name is value", unless the key is unset, false, 0 or empty. */
export function factOf(levels: readonly Level[], key: string): string | undefined {
  const [name, value] = find(levels, key) ?? [];
  const isEmpty = !value || (typeof value === 'object' && Object.keys(value).length === 0);
  return isEmpty ? undefined : `${name} is ${show(value)}`;
}

export function unsupported(reason: string): MetalKVError {
  return new MetalKVError(
    'ERR_UNSUPPORTED',
    `${reason}. Build its layers with new ModelCache([…])`,
  );
}

export function missing(fact: string, feature: string): MetalKVError {
  return unsupported(`${fact}: the model has ${feature}, which fromConfig does not support`);
}

export function refuseMissingFeatures(levels: readonly Level[]): void {
  for (const [key, feature] of MISSING) {
    const fact = factOf(levels, key);
    if (fact) throw missing(fact, feature);
  }
  const [name, isCausal] = find(levels, 'is_causal') ?? [];
  if (isCausal === false) throw missing(`${name} is false`, 'attention that is not causal');
}

/** The error for a `model_type` that has no family. It says what else the config asks for. */
export function unknownType(levels: readonly Level[], name: string, type: string): MetalKVError {
  const windows = ['sliding_window', ...WINDOW_PATTERNS].map((key) => [key, 'sliding windows']);
  const asked = [...FEATURES, ...RECURRENT, ...windows].filter(([key]) => factOf(levels, key));
  const features = [...new Set(asked.map(([, feature]) => feature))].join(', ');
  const advice = features
    ? `It has ${features}: if it caches as a known family with those does, give that model_type`
    : "If it is a causal decoder whose layers all attend to every token, give the model_type 'llama'";
  return new MetalKVError(
    'ERR_UNSUPPORTED',
    `${name} is ${show(type)}, whose layers are not known. ${advice}. Otherwise build its layers with new ModelCache([…])`,
  );
}
