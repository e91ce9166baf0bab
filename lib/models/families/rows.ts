// What the rows of the tables of families are made of.

import type { Fields } from '../parse';
import type { Settings, Spellings } from '../settings';
import type { DecoderLayer, Family } from './family';
import * as layers from './patterns';

export type Sizes = [
  layers?: number,
  hidden?: number,
  heads?: number,
  kvHeads?: number,
  headDim?: number,
];

/** What else a row says, besides its sizes and its other defaults. */
export type Traits = Partial<Omit<Family, 'defaults'>>;

/** Layers of keys and values, which are all full unless `traits` has a pattern. */
export function heads(sizes: Sizes = [], defaults: Fields = {}, traits: Traits = {}): Family {
  const [num_hidden_layers, hidden_size, num_attention_heads, num_key_value_heads, head_dim] =
    sizes;
  const usual = { num_hidden_layers, hidden_size, num_attention_heads, num_key_value_heads };
  const all = { ...usual, head_dim, rope_theta: 1e4, ...defaults };
  return { parts: ['heads'], pattern: layers.allFull, defaults: all, ...traits };
}

/** Every layer slides if the config has a window. */
export function windowed(sizes: Sizes, defaults: Fields = {}, traits: Traits = {}): Family {
  const window = { sliding_window: undefined, ...defaults };
  return heads(sizes, window, { pattern: layers.slidingIfSet, ...traits });
}

/** Sliding layers, but for the last of each period. */
export function alternating(
  sizes: Sizes,
  [sliding_window, sliding_window_pattern]: [window: number | undefined, period: number],
  defaults: Fields = {},
  traits: Traits = {},
): Family {
  const window = { sliding_window, sliding_window_pattern, ...defaults };
  return heads(sizes, window, { pattern: layers.slidingThenFull, ...traits });
}

/** A window that `use_sliding_window` turns on. */
export function qwen(sizes: Sizes, defaults: Fields = {}, traits: Traits = {}): Family {
  const window = { use_sliding_window: false, sliding_window: 4096, max_window_layers: 28 };
  return heads(sizes, { ...window, ...defaults }, { pattern: layers.upperLayersSlide, ...traits });
}

export function latent(layerCount?: number, defaults: Fields = {}, traits: Traits = {}): Family {
  const sizes = {
    kv_lora_rank: 512,
    qk_rope_head_dim: 64,
    index_head_dim: undefined,
    rope_interleave: true,
    ...defaults,
  };
  return heads([layerCount], sizes, { parts: ['latent'], ...traits });
}

/** Layers of one type read these keys, where they are set. */
export function inLayers(
  type: DecoderLayer['type'],
  keys: Spellings,
): Required<Family>['redirects'] {
  return (layer) =>
    Object.fromEntries(
      Object.entries(keys).filter(([, key]) => layer.type === type && layer.settings.has(key)),
    );
}

/** Each key's own list has an item for each layer, where it is a list. */
export function byLayer(keys: Spellings): Required<Family>['redirects'] {
  return ({ settings, index }) =>
    Object.fromEntries(
      Object.entries(keys)
        .filter(([, list]) => Array.isArray(settings.get(list)))
        .map(([key, list]) => [key, `${list}.${index}`]),
    );
}

export const isFull = ({ type }: DecoderLayer): boolean => type === 'full';
export const isSliding = ({ type }: DecoderLayer): boolean => type === 'sliding';
export const isListed = (layer: DecoderLayer): boolean =>
  layers.isListedWithRope(layer.settings, layer.index);
export const queryHeads = (settings: Settings): number => settings.integer('num_attention_heads');

export const NO_ROPE = { rope: { turns: () => false } } satisfies Traits;
export const INTERLEAVED = { rope: { interleaved: true } } satisfies Traits;
export const M_ROPE_REASON = 'it has M-RoPE, which gives each token of an image several positions';
export const M_ROPE = { rope: { obstacle: M_ROPE_REASON } } satisfies Traits;
export const NORM_AFTER_ROPE = {
  rope: { obstacle: 'it weights the values of each key after RoPE has turned them' },
} satisfies Traits;
export const UNSTATED_ROPE = {
  rope: { obstacle: 'it does not say which language model it is built on' },
} satisfies Traits;

export const NUM_LAYERS = { num_hidden_layers: 'num_layers' };
export const theta = (rope_theta: number): Fields => ({ rope_theta });
export const turning = (partial_rotary_factor: number): Fields => ({ partial_rotary_factor });

/** RoPE's defaults for full layers, and for sliding ones. */
export const byType = (full_attention: Fields, sliding_attention: Fields): Fields => ({
  rope_parameters: { full_attention, sliding_attention },
});

/** Defaults for a config that names no scaling. */
export const scaled = (
  rope_type: string,
  factor: number,
  original: number,
  more?: Fields,
): Fields => ({
  rope_parameters: { rope_type, factor, original_max_position_embeddings: original, ...more },
});
export const LLAMA3_BAND = { low_freq_factor: 1, high_freq_factor: 4 };

/** Gemma 3's sliding layers have a base of their own, and no scaling. */
export const LOCAL_BASE = { rope_theta: 1e6, rope_local_base_freq: 1e4 };
export const LOCAL_ROPE = {
  rope: { scales: isFull },
  redirects: inLayers('sliding', { rope_theta: 'rope_local_base_freq' }),
} satisfies Traits;
