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
import type { Decoder } from './decoder';
import { checkMaxTokens, specsOf } from './description';
import type { DecoderLayer, LayerType, Part } from './families/family';
import { hasIndexer, isSparse, windowIsOn } from './families/patterns';
import { headSize } from './families/states';
import { describeHidden, type HiddenCacheOptions } from './hidden';
import { describeKV, type KVCacheOptions } from './kv';
import { describeMLA, type MLACacheOptions } from './mla';
import { describeRecurrent, type RecurrentCacheOptions } from './recurrent';
import type { Settings } from './settings';

/** How `ModelCache.fromConfig` stores a model's attention layers. Recurrent state is not affected. */
export interface FromConfigOptions {
  /** How keys, or latents, are stored. Default: the model's own type, or f32 if it names none. */
  dtype?: StorageType | undefined;
  /** How values are stored. Default: `dtype`. */
  valueDtype?: StorageType | undefined;
  /** For q8 and q4. Default 64, or 32 where 64 does not divide the head size. */
  groupSize?: number | undefined;
  /** How the scales and biases of q8 and q4 are stored. Default: the model's own type. */
  scaleDtype?: FloatType | undefined;
  /** For q8 and q4: multiplies each head by a Hadamard matrix first, as in `KVCache`. Default false. */
  rotate?: boolean | undefined;
  /** For q8 and q4: how many of its last positions each query sees unquantized. Default 0. */
  exactTokens?: number | undefined;
  /** How far sliding and chunked layers can always rewind after a write. Default 16. */
  rewindSlack?: number | undefined;
  /** The most tokens that a row may have. Default: no bound. */
  maxTokens?: number | undefined;
  /** Gives each row of each layer one buffer that never moves. Default false. */
  contiguous?: boolean | undefined;
}

/** One cache's kind, and the options of its constructor. */
export type LayerPlan =
  | { kind: 'kv'; options: KVCacheOptions }
  | { kind: 'mla'; options: MLACacheOptions }
  | { kind: 'hidden'; options: HiddenCacheOptions }
  | { kind: 'recurrent'; options: RecurrentCacheOptions };

/** The arguments of a `ModelCache`, with plans in the place of caches. */
export interface ModelPlan {
  /** A list stands for a nested model: the caches of a decoder layer that has several. */
  readonly layers: (LayerPlan | LayerPlan[])[];
  readonly decoderLayers: (number | null)[];
}

const DESCRIBERS = {
  kv: describeKV,
  mla: describeMLA,
  hidden: describeHidden,
  recurrent: describeRecurrent,
};

/** What the planned caches store. */
export function specsOfPlan({ layers }: ModelPlan): LayerSpec[] {
  return layers.flat().flatMap(({ kind, options }) => specsOf(DESCRIBERS[kind](options)));
}

/** A plan for each cache of the model. */
export function planModel(decoder: Decoder, options?: FromConfigOptions): ModelPlan {
  const given = checkOptions(options);
  const { depth, settings } = decoder;
  const sharedKey = 'num_kv_shared_layers';
  const firstShared =
    depth - (settings.has(sharedKey) ? settings.integer(sharedKey, 0, depth - 1) : 0);
  const plan: ModelPlan = { layers: [], decoderLayers: [] };
  /** A layer that shares reads the last cache of its type. */
  const latest = new Map<LayerType, number>();
  for (let index = 0; index < depth; index++) {
    const layer = decoder.layerAt(index);
    if (layer.type !== 'none' && index < firstShared) {
      latest.set(layer.type, plan.layers.push(planLayer(decoder, layer, given)) - 1);
    } else if (layer.type !== 'none' && !latest.has(layer.type)) {
      const what = `a number that leaves a ${layer.type} layer for layer ${index} to read`;
      throw expected(settings.nameOf(sharedKey), what, settings.get(sharedKey));
    }
    plan.decoderLayers.push(latest.get(layer.type) ?? null);
  }
  if (plan.layers.length === 0)
    throw expected('config', 'a model with a layer that has a cache', 'none');
  return plan;
}

function planLayer(
  decoder: Decoder,
  layer: DecoderLayer,
  given: FromConfigOptions,
): LayerPlan | LayerPlan[] {
  const { settings, index } = layer;
  const planPart = (part: Part): LayerPlan => {
    if (part === 'heads') return { kind: 'kv', options: kvOptions(decoder, layer, given) };
    if (part === 'state') return { kind: 'recurrent', options: stateOptions(decoder, settings) };
    if (part === 'index')
      return { kind: 'hidden', options: indexOptions(decoder, settings, given) };
    const indexed = part === 'indexed latent' && hasIndexer(settings, index);
    return { kind: 'mla', options: mlaOptions(decoder, settings, given, indexed) };
  };
  const { parts } = decoder.family;
  if (layer.type === 'recurrent') return planPart('state');
  if (parts.length === 1) return planPart(parts[0]);
  return parts.filter((part) => part !== 'index' || isSparse(settings, index)).map(planPart);
}

function checkOptions(options: unknown): FromConfigOptions {
  const checks = {
    dtype: (value: unknown) => check.oneOf('dtype', value, STORAGE_TYPES),
    valueDtype: (value: unknown) => check.oneOf('valueDtype', value, STORAGE_TYPES),
    groupSize: (value: unknown) => check.oneOf('groupSize', value, GROUP_SIZES),
    scaleDtype: (value: unknown) => check.oneOf('scaleDtype', value, FLOAT_TYPES),
    rotate: (value: unknown) => check.boolean('rotate', value),
    exactTokens: (value: unknown) => check.integer('exactTokens', value, 0, MAX_POSITION),
    rewindSlack: (value: unknown) => check.integer('rewindSlack', value, 0, MAX_POSITION),
    maxTokens: checkMaxTokens,
    contiguous: (value: unknown) => check.boolean('contiguous', value),
  };
  const keys = Object.keys(checks) as (keyof typeof checks)[];
  const given = check.options('options', options, keys);
  const set = keys.filter((key) => given[key] !== undefined);
  return Object.fromEntries(set.map((key) => [key, checks[key](given[key])]));
}

function kvOptions(
  decoder: Decoder,
  layer: DecoderLayer,
  given: FromConfigOptions,
): KVCacheOptions {
  const { family } = decoder;
  const { settings, type } = layer;
  const kvHeads = family.kvHeads?.(layer) ?? kvHeadsOf(settings);
  const options: KVCacheOptions = { kvHeads, headDim: headSize(settings), ...given };
  if (settings.isKnown('v_head_dim')) options.valueDim = settings.integer('v_head_dim');
  options.dtype ??= decoder.dtype;
  if (isQuantized(options.dtype) || isQuantized(options.valueDtype ?? options.dtype)) {
    const sizes = [options.headDim, options.valueDim ?? options.headDim];
    options.groupSize ??= sizes.every((size) => size % 64 === 0) ? 64 : 32;
    // f16 scales would clamp the large values of a model that was trained in bf16.
    options.scaleDtype ??= decoder.dtype;
  }
  if (type === 'sliding') options.window = family.window?.(settings) ?? windowOf(settings);
  if (type === 'chunked')
    options.chunkSize = settings.integer('attention_chunk_size', 1, MAX_POSITION);
  describeKV(options);
  return options;
}

function kvHeadsOf(settings: Settings): number {
  const [queryKey, kvKey] = ['num_attention_heads', 'num_key_value_heads'];
  const queryHeads = settings.integer(queryKey);
  if (!settings.has(kvKey)) {
    settings.defaultsUsed.set(kvKey, queryHeads);
    return queryHeads;
  }
  const kvHeads = settings.integer(kvKey);
  if (queryHeads % kvHeads === 0) return kvHeads;
  const what = `a divisor of ${settings.nameOf(queryKey)}, ${queryHeads},`;
  throw expected(settings.nameOf(kvKey), what, kvHeads);
}

function windowOf(settings: Settings): number {
  if (!windowIsOn(settings)) {
    const what = 'true, since layer_types has sliding layers,';
    throw expected(settings.nameOf('use_sliding_window'), what, false);
  }
  return settings.integer('sliding_window', 1, MAX_POSITION);
}

function mlaOptions(
  decoder: Decoder,
  settings: Settings,
  given: FromConfigOptions,
  indexed: boolean,
): MLACacheOptions {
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

/** Index keys are stored as the other keys are, but never quantized. */
function indexOptions(
  decoder: Decoder,
  settings: Settings,
  { dtype, maxTokens }: FromConfigOptions,
): HiddenCacheOptions {
  return {
    width: settings.integer('index_head_dim'),
    dtype: dtype && !isQuantized(dtype) ? dtype : decoder.dtype,
    ...(maxTokens && { maxTokens }),
  };
}

function stateOptions(decoder: Decoder, settings: Settings): RecurrentCacheOptions {
  // A convolution over one token keeps no inputs.
  const states = (decoder.family.recurrence?.states(settings) ?? []).filter(
    ({ shape }) => shape[0] > 0,
  );
  const dtypes = states.map(({ dtype }) => dtype ?? decoder.dtype);
  const options = {
    shapes: states.map(({ shape }) => shape),
    dtype: new Set(dtypes).size === 1 ? dtypes[0] : dtypes,
  };
  describeRecurrent(options);
  return options;
}
