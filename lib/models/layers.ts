// From a Hugging Face config.json to the options of each layer's cache. It needs no device.

import {
  FLOAT_TYPES,
  type FloatType,
  GROUP_SIZES,
  isQuantized,
  MAX_POSITION,
  STORAGE_TYPES,
  type StorageType,
} from '../device/dtype';
import type { LayerSpec } from '../sequence/spec';
import * as check from '../util/check';
import { expected } from '../util/errors';
import { Decoder } from './decoder';
import { checkMaxTokens } from './description';
import { describeKV, type KVCacheOptions } from './kv';
import { describeMLA, type MLACacheOptions } from './mla';
import { indexedLayers, windowIsOn } from './patterns';
import { describeRecurrent, type RecurrentCacheOptions } from './recurrent';
import type { Settings } from './settings';

/** How `ModelCache.fromConfig` stores a model's attention layers. Recurrent state is not affected. */
export interface FromConfigOptions {
  /** How keys, or latents, are stored. Default: the model's own type, or f32 if it names none. */
  dtype?: StorageType;
  /** How values are stored. Default: `dtype`. */
  valueDtype?: StorageType;
  /** For q8 and q4. Default 64, or 32 where 64 does not divide the head size. */
  groupSize?: number;
  /** How the scales and biases of q8 and q4 are stored. Default: the model's own type. */
  scaleDtype?: FloatType;
  /** How far sliding layers can always rewind after a write. Default 16. */
  rewindSlack?: number;
  /** The most tokens that a row may have. Default: no bound. */
  maxTokens?: number;
  /** Gives each row of each layer one buffer that never moves. Default false. */
  contiguous?: boolean;
}

/** One layer's kind of cache, and the options of its constructor. */
export type LayerPlan =
  | { kind: 'kv'; options: KVCacheOptions }
  | { kind: 'mla'; options: MLACacheOptions }
  | { kind: 'recurrent'; options: RecurrentCacheOptions };

const DESCRIBERS = { kv: describeKV, mla: describeMLA, recurrent: describeRecurrent };

export function specOf({ kind, options }: LayerPlan): LayerSpec {
  return DESCRIBERS[kind](options).spec;
}

/** A plan for each layer of the model. `config` is a config.json: parsed, as text or as bytes. */
export function layersFromConfig(config: unknown, options?: FromConfigOptions): LayerPlan[] {
  const given = checkOptions(options);
  const decoder = new Decoder(config);
  const { family, settings } = decoder;
  const indexed = family.attention === 'indexed' ? indexedLayers(settings) : [];
  return decoder.layerTypes.map((type, layer): LayerPlan => {
    if (type === 'delta') return { kind: 'recurrent', options: deltaState(settings) };
    if (type === 'conv') return { kind: 'recurrent', options: convolutionState(decoder) };
    if (family.attention === 'heads') {
      return { kind: 'kv', options: kvOptions(decoder, given, type === 'sliding') };
    }
    return { kind: 'mla', options: mlaOptions(decoder, given, indexed[layer]) };
  });
}

function checkOptions(options: unknown): FromConfigOptions {
  const checks = {
    dtype: (value: unknown) => check.oneOf('dtype', value, STORAGE_TYPES),
    valueDtype: (value: unknown) => check.oneOf('valueDtype', value, STORAGE_TYPES),
    groupSize: (value: unknown) => check.oneOf('groupSize', value, GROUP_SIZES),
    scaleDtype: (value: unknown) => check.oneOf('scaleDtype', value, FLOAT_TYPES),
    rewindSlack: (value: unknown) => check.integer('rewindSlack', value, 0, MAX_POSITION),
    maxTokens: checkMaxTokens,
    contiguous: (value: unknown) => check.boolean('contiguous', value),
  };
  const keys = Object.keys(checks) as (keyof typeof checks)[];
  const given = check.options('options', options, keys);
  const set = keys.filter((key) => given[key] !== undefined);
  return Object.fromEntries(set.map((key) => [key, checks[key](given[key])]));
}

function kvOptions(decoder: Decoder, given: FromConfigOptions, sliding: boolean): KVCacheOptions {
  const { settings } = decoder;
  const { kvHeads, headDim } = headsOf(settings);
  const options: KVCacheOptions = { kvHeads, headDim, ...given };
  options.dtype ??= decoder.dtype;
  if (isQuantized(options.dtype) || isQuantized(options.valueDtype ?? options.dtype)) {
    options.groupSize ??= headDim % 64 === 0 ? 64 : 32;
    // f16 scales would clamp the large values of a model that was trained in bf16.
    options.scaleDtype ??= decoder.dtype;
  }
  if (sliding) options.window = windowOf(settings);
  describeKV(options);
  return options;
}

function headsOf(settings: Settings): { kvHeads: number; headDim: number } {
  const [queryKey, kvKey] = ['num_attention_heads', 'num_key_value_heads'];
  const queryHeads = settings.integer(queryKey);
  const kvHeads = settings.has(kvKey) ? settings.integer(kvKey) : queryHeads;
  if (queryHeads % kvHeads !== 0) {
    const what = `a divisor of ${settings.nameOf(queryKey)}, ${queryHeads},`;
    throw expected(settings.nameOf(kvKey), what, kvHeads);
  }
  if (settings.has('head_dim')) return { kvHeads, headDim: settings.integer('head_dim') };
  const hidden = settings.integer('hidden_size', queryHeads);
  return { kvHeads, headDim: Math.floor(hidden / queryHeads) };
}

function windowOf(settings: Settings): number {
  if (!windowIsOn(settings)) {
    const what = 'true, since layer_types has sliding layers,';
    throw expected(settings.nameOf('use_sliding_window'), what, false);
  }
  const key = 'sliding_window';
  return check.integer(settings.nameOf(key), settings.get(key), 1, MAX_POSITION);
}

function mlaOptions(decoder: Decoder, given: FromConfigOptions, indexed: boolean): MLACacheOptions {
  const { settings } = decoder;
  const { dtype = decoder.dtype, valueDtype = dtype, contiguous, maxTokens } = given;
  const refuse = (option: string, what: string, value: unknown): Error =>
    expected(option, `${what}, since the model has latent attention,`, value, 'ERR_UNSUPPORTED');
  if (isQuantized(dtype)) throw refuse('dtype', "'f32', 'f16' or 'bf16'", dtype);
  if (valueDtype !== dtype) throw refuse('valueDtype', `'${dtype}' or nothing`, valueDtype);
  if (contiguous) throw refuse('contiguous', 'false', contiguous);
  return {
    kvLoraRank: settings.integer('kv_lora_rank'),
    ropeHeadDim: settings.integer('qk_rope_head_dim'),
    dtype,
    ...(indexed && { dsa: { headDim: settings.integer('index_head_dim') } }),
    ...(maxTokens && { maxTokens }),
  };
}

/** The gated delta rule: its convolution's last inputs, and a matrix for each value head. */
function deltaState(settings: Settings): RecurrentCacheOptions {
  const keyHeads = settings.integer('linear_num_key_heads');
  const valueHeads = settings.integer('linear_num_value_heads');
  const keyDim = settings.integer('linear_key_head_dim');
  const valueDim = settings.integer('linear_value_head_dim');
  const channels = 2 * keyHeads * keyDim + valueHeads * valueDim;
  const convolution = [settings.integer('linear_conv_kernel_dim', 2) - 1, channels];
  // The matrix is a running sum, which these models keep in f32 whatever their weights.
  return { shapes: [convolution, [valueHeads, valueDim, keyDim]], dtype: 'f32' };
}

function convolutionState({ settings, dtype }: Decoder): RecurrentCacheOptions {
  const inputs = settings.integer('conv_L_cache', 2) - 1;
  return { shapes: [[inputs, settings.integer('hidden_size')]], dtype };
}
