// The header of a GGUF as the config.json that it was converted from, as far as a cache depends on it.
// The names of its keys are those of llama.cpp's llama-arch.cpp.

import * as check from '../util/check';
import { MetalKVError, show } from '../util/errors';
import type { Metadata } from './gguf';
import type { Fields } from './parse';
import { MAX_LAYERS } from './settings';

/** Architectures that have the name of their `model_type`. */
const SAME_NAME =
  `afmoe apertus arcee bitnet bloom cohere2 dbrx deepseek dots1 ernie4_5 exaone exaone4 gemma
  gemma2 gemma3 gemma3n gemma4 glm4 gpt2 gptj granite granitemoe internlm2 jamba lfm2 llama llama4 mamba
  mamba2 minicpm minicpm3 mistral4 mpt nemotron nemotron_h olmo olmo2 olmoe openelm phi3 phimoe qwen qwen2 qwen3
  seed_oss smollm3 stablelm starcoder2 xverse`.split(/\s+/);

const MODEL_TYPES = new Map([
  ...SAME_NAME.map((name): [string, string] => [name, name]),
  ...Object.entries({
    'command-r': 'cohere',
    deepseek2: 'deepseek_v3',
    deepseek32: 'deepseek_v32',
    'ernie4_5-moe': 'ernie4_5_moe',
    // Its header has the KV heads, which Falcon's own config gives in another way.
    falcon: 'llama',
    'falcon-h1': 'falcon_h1',
    'glm-dsa': 'glm_moe_dsa',
    glm4moe: 'glm4_moe',
    'gpt-oss': 'gpt_oss',
    gptneox: 'gpt_neox',
    granitehybrid: 'granitemoehybrid',
    'hunyuan-dense': 'hunyuan_v1_dense',
    'hunyuan-moe': 'hunyuan_v1_moe',
    lfm2moe: 'lfm2_moe',
    'minimax-m2': 'minimax_m2',
    mistral3: 'ministral3',
    nemotron_h_moe: 'nemotron_h',
    phi2: 'phi',
    qwen2moe: 'qwen2_moe',
    qwen2vl: 'qwen2_vl',
    qwen35: 'qwen3_5',
    qwen35moe: 'qwen3_5_moe',
    qwen3moe: 'qwen3_moe',
    qwen3next: 'qwen3_next',
    qwen3vl: 'qwen3_vl',
    qwen3vlmoe: 'qwen3_vl_moe',
    starcoder: 'gpt_bigcode',
  }),
]);

/** For each key of a config, the key of a header that has the same value. */
const KEYS = {
  max_position_embeddings: 'context_length',
  hidden_size: 'embedding_length',
  is_causal: 'attention.causal',
  kv_lora_rank: 'attention.kv_lora_rank',
  qk_rope_head_dim: 'rope.dimension_count',
  index_head_dim: 'attention.indexer.key_length',
  num_kv_shared_layers: 'attention.shared_kv_layers',
  full_attention_interval: 'full_attention_interval',
  conv_L_cache: 'shortconv.l_cache',
};

/** The value of a key of the architecture. Of a list with an item for each layer, that layer's. */
type Read = (key: string, layer?: number) => unknown;

/** An architecture that is not listed above is `ERR_UNSUPPORTED`. */
export function configOfGguf(metadata: Metadata): Fields {
  const name = check.string('general.architecture', metadata['general.architecture']);
  const read: Read = (key, layer) => {
    const value = metadata[`${name}.${key}`];
    return Array.isArray(value) && layer !== undefined ? (value[layer] as unknown) : value;
  };
  // Without this key, llama.cpp gives these no window, where a config.json has a default one.
  const mayOmitWindow = name === 'gemma3' || (name === 'exaone4' && read('block_count') !== 64);
  const window = read('attention.sliding_window') ?? (mayOmitWindow ? 0 : undefined);
  const type = name === 'olmo2' && window ? 'olmo3' : MODEL_TYPES.get(name);
  if (!type) {
    const message = `The GGUF's architecture is ${show(name)}, whose header is not understood. Use the model's config.json`;
    throw new MetalKVError('ERR_UNSUPPORTED', message);
  }
  const count = (key: string, least: number, most = MAX_LAYERS): number =>
    check.integer(`${name}.${key}`, read(key) ?? 0, least, most);
  const blocks = count('block_count', 1);
  const numbers = Array.from(
    { length: blocks - count('nextn_predict_layers', 0, blocks - 1) },
    (_, layer) => layer,
  );
  const period = read('attention.sliding_window_pattern');
  const indexers = read('attention.indexer.types');
  const layerTypes = numbers.map(
    (layer) =>
      layerTypeOf(read, type, layer) ??
      (mayOmitWindow && window === 0 ? 'full_attention' : undefined),
  );
  return {
    ...Object.fromEntries(Object.entries(KEYS).map(([usual, key]) => [usual, read(key)])),
    ...stateSizesOf(read, type),
    model_type: type,
    num_hidden_layers: numbers.length,
    sliding_window: window === 0 ? null : window,
    attention_chunk_size: type === 'llama4' && window === 0 ? null : undefined,
    sliding_window_pattern: typeof period === 'number' ? period : undefined,
    layer_types: layerTypes.some(Boolean)
      ? layerTypes.map((each) => each ?? 'full_attention')
      : undefined,
    indexer_types: Array.isArray(indexers)
      ? numbers.map((layer) => (indexers[layer] ? 'full' : 'shared'))
      : undefined,
    per_layer_config: Object.fromEntries(
      numbers.map((layer) => [layer, sizesOf(read, layer, layerTypes[layer])]),
    ),
  };
}

/** Undefined where the header leaves it to the family's pattern. */
function layerTypeOf(read: Read, type: string, layer: number): string | undefined {
  if (
    Array.isArray(read('attention.head_count_kv')) &&
    read('attention.head_count_kv', layer) === 0
  ) {
    if (type === 'nemotron_h' && read('feed_forward_length', layer)) return 'mlp';
    return type.startsWith('lfm2') ? 'conv' : 'linear_attention';
  }
  const recurs = read('attention.recurrent_layers', layer);
  if (typeof recurs === 'boolean') return recurs ? 'linear_attention' : 'full_attention';
  const slides = read('attention.sliding_window_pattern', layer);
  if (typeof slides === 'boolean') return slides ? 'sliding_attention' : 'full_attention';
  // Granite's pattern would make every layer recurrent.
  return type === 'granitemoehybrid' ? 'full_attention' : undefined;
}

/** A header that omits a size means one KV head for each query head, which share the model's width. */
function sizesOf(read: Read, layer: number, type?: string): Fields {
  const slidingSize = type === 'sliding_attention' ? read('attention.key_length_swa') : undefined;
  return {
    num_attention_heads: read('attention.head_count', layer),
    num_key_value_heads: read('attention.head_count_kv', layer) ?? null,
    head_dim: slidingSize ?? read('attention.key_length') ?? null,
  };
}

/** llama.cpp describes the delta rule with Mamba's keys. */
function stateSizesOf(read: Read, type: string): Fields {
  const [kernel, width, size, heads, groups] = [
    'conv_kernel',
    'inner_size',
    'state_size',
    'time_step_rank',
    'group_count',
  ].map((key) => read(`ssm.${key}`));
  if (kernel === undefined) return {};
  const headSize = Number(width) / Number(heads);
  return type.startsWith('qwen')
    ? {
        linear_conv_kernel_dim: kernel,
        linear_key_head_dim: size,
        linear_num_key_heads: groups,
        linear_value_head_dim: headSize,
        linear_num_value_heads: heads,
      }
    : {
        mamba_d_conv: kernel,
        mamba_d_ssm: width,
        mamba_d_state: size,
        mamba_n_groups: groups,
        mamba_d_head: headSize,
        mamba_n_heads: heads,
      };
}
