import type { FloatType } from '../device/dtype';
import * as check from '../util/check';
import { expected, MetalKVError, show } from '../util/errors';
import { type Family, familyOf, modelTypes } from './families';
import { checkFields, type Fields, parseConfig } from './parse';
import type { LayerType } from './patterns';
import { Settings } from './settings';

/** The language model that a config describes. */
export class Decoder {
  readonly family: Family;
  readonly settings: Settings;
  /** The config and, before it, its `text_config`, each with its path. */
  readonly #levels: [path: string, fields: Fields][];

  constructor(config: unknown) {
    const outer = parseConfig(config);
    this.#levels = [['config', outer]];
    if (outer.text_config !== undefined && outer.text_config !== null) {
      const path = 'config.text_config';
      this.#levels.unshift([path, checkFields(path, outer.text_config)]);
    }
    const [name, given] = this.#find(['model_type']) ?? ['config.model_type'];
    const family = familyOf(check.string(name, given));
    if (!family) {
      throw unsupported(`${name} is ${show(given)}`, `Known: ${modelTypes().join(', ')}`);
    }
    this.family = family;
    this.settings = new Settings(...this.#levels[0], family.defaults, family.spellings);
    this.#refuseUnknownFeatures();
  }

  /** The type that the model computes in. */
  get dtype(): FloatType {
    const found = this.#find(['dtype', 'torch_dtype']);
    if (!found) return this.family.dtype ?? 'f32';
    const [name, value] = found;
    const dtype = DTYPES.get(check.string(name, value).replace(/^torch\./, ''));
    if (dtype) return dtype;
    const what = 'float32, float16 or bfloat16, or else the options dtype and scaleDtype,';
    throw expected(name, what, value, 'ERR_UNSUPPORTED');
  }

  get layerTypes(): LayerType[] {
    const { settings, family } = this;
    if (!settings.has('layer_types')) {
      return Array.from({ length: settings.layerCount }, (_, i) => family.pattern(settings, i));
    }
    const known = layerTypesOf(family);
    return settings.perLayer('layer_types', (name, value) => {
      const type = known.get(check.string(name, value));
      if (type) return type;
      const remedy = `Known for this model_type: ${[...known.keys()].join(', ')}`;
      throw unsupported(`${name} is ${show(value)}`, remedy);
    });
  }

  /** The name and value of the first of `keys` that is set, innermost level first. */
  #find(keys: string[]): [name: string, value: unknown] | undefined {
    for (const [path, fields] of this.#levels) {
      const key = keys.find((name) => fields[name] !== undefined && fields[name] !== null);
      if (key) return [`${path}.${key}`, fields[key]];
    }
    return undefined;
  }

  #refuseUnknownFeatures(): void {
    for (const [key, feature] of Object.entries(FEATURES)) {
      const [name, value] = this.#find([key]) ?? [];
      const isEmpty = !value || (typeof value === 'object' && Object.keys(value).length === 0);
      if (isEmpty || this.settings.isKnown(key)) continue;
      throw unsupported(`${name} is ${show(value)}`, `It asks for ${feature}`);
    }
  }
}

const DTYPES = new Map<string, FloatType>([
  ['float32', 'f32'],
  ['float16', 'f16'],
  ['bfloat16', 'bf16'],
]);

/** Keys that change what a layer caches. One that the family does not read must not be ignored. */
const FEATURES = {
  add_cross_attention: 'cross-attention',
  attention_chunk_size: 'chunked attention',
  cross_attention_layers: 'cross-attention',
  is_encoder_decoder: 'cross-attention',
  kv_lora_rank: 'latent attention, which this model_type does not have',
  kv_sharing_modes: 'layers that share a cache',
  linear_conv_kernel_dim: 'linear attention, which this model_type does not have',
  multi_query: 'one KV head, which this model_type states in num_key_value_heads',
  num_kv_shared_layers: 'layers that share a cache',
  per_layer_config: 'sizes that differ by layer',
  use_bidirectional_attention: 'attention that is not causal',
};

/** The entries that a family's `layer_types` can have. */
function layerTypesOf({ attention, defaults }: Family): Map<string, LayerType> {
  const types = new Map<string, LayerType>([
    ['full_attention', 'full'],
    ['attention', 'full'],
  ]);
  if (attention === 'heads') types.set('sliding_attention', 'sliding');
  if (attention === 'indexed') {
    types.set('indexed_attention', 'full').set('deepseek_sparse_attention', 'full');
  }
  if ('linear_conv_kernel_dim' in defaults) types.set('linear_attention', 'delta');
  if ('conv_L_cache' in defaults) types.set('conv', 'conv');
  return types;
}

function unsupported(fact: string, detail: string): MetalKVError {
  return new MetalKVError(
    'ERR_UNSUPPORTED',
    `${fact}, which is not understood. ${detail}. Build its layers with new ModelCache([…])`,
  );
}
