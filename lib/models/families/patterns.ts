// How families arrange their layers when a config has no `layer_types`.

import * as check from '../../util/check';
import { missing } from '../features';
import type { Settings } from '../settings';
import type { LayerType, Pattern } from './family';

export const allFull: Pattern = () => 'full';

export const allRecurrent: Pattern = () => 'recurrent';

export const slidingIfSet: Pattern = (settings) =>
  settings.has('sliding_window') && windowIsOn(settings) ? 'sliding' : 'full';

/** Every nth layer is full and the others are `rest`, where the config gives n under `key`. */
export function fullEvery(key: string, rest: LayerType): Pattern {
  return (settings, layer) => ((layer + 1) % settings.integer(key) === 0 ? 'full' : rest);
}

export const slidingThenFull = fullEvery('sliding_window_pattern', 'sliding');

/** The layers whose numbers are listed under `key` are `listed`, and the others `rest`. */
export function listedIn(key: string, listed: LayerType, rest: LayerType, first = 0): Pattern {
  return (settings, layer) => {
    if (!settings.has(key) || settings.lengthOf(key) === 0) return rest;
    const numbers = settings.get(key) as unknown[];
    // Once is enough, and the list may be as long as the model is deep.
    if (layer === 0) {
      const last = first + settings.layerCount - 1;
      check.list(settings.nameOf(key), numbers, (name, value) =>
        check.integer(name, value, first, last),
      );
    }
    return numbers.includes(first + layer) ? listed : rest;
  };
}

/** The list or string under `key` has a code for each layer. */
export function codedIn(key: string, codes: [code: string | number, type: LayerType][]): Pattern {
  const types = new Map(codes);
  return (settings, layer) =>
    settings.ofLayer(
      key,
      layer,
      (name, code) => types.get(check.oneOf(name, code, [...types.keys()])) as LayerType,
    );
}

/** The list or string under `key` has a code for the first few layers, and then repeats. */
export function repeating(key: string, codes: Record<string, LayerType>): Pattern {
  return (settings, layer) =>
    settings.inTurn(key, layer, (name, code) => codes[check.oneOf(name, code, Object.keys(codes))]);
}

/** `pattern` if the config has `key`, and else `otherwise`. */
export function given(key: string, pattern: Pattern, otherwise: Pattern): Pattern {
  return (settings, layer) => (settings.has(key) ? pattern : otherwise)(settings, layer);
}

/** Qwen 2 and 3: `max_window_layers` counts the full layers at the bottom. */
export const upperLayersSlide: Pattern = (settings, layer) =>
  windowIsOn(settings) && layer >= settings.integer('max_window_layers', 0)
    ? slidingIfSet(settings, layer)
    : 'full';

/** Qwen 2 MoE: the same key counts the bottom layers, of which every other one slides. */
export const lowerLayersAlternate: Pattern = (settings, layer) =>
  windowIsOn(settings) && layer % 2 === 0 && layer < settings.integer('max_window_layers', 0)
    ? 'sliding'
    : 'full';

/** Every fourth layer is full, counted from the top. */
export const fullFromTop: Pattern = (settings, layer) =>
  (settings.layerCount - 1 - layer) % 4 === 0 ? 'full' : 'sliding';

/** Ling: each group of layers ends in a full one, and those that fill no group are full too. */
export const groupsEndFull: Pattern = (settings, layer) => {
  const size = settings.integer('layer_group_size');
  const grouped = settings.layerCount - (settings.layerCount % size);
  return (layer + 1) % size === 0 || layer >= grouped ? 'full' : 'recurrent';
};

/** EXAONE 4: the pattern is a period, or letters for local and global such as `LLLG`. */
export const periodOrLetters: Pattern = (settings, layer) => {
  const key = 'sliding_window_pattern';
  if (!settings.has('sliding_window')) return 'full';
  if (typeof settings.get(key) !== 'string') return slidingThenFull(settings, layer);
  return repeating(key, { L: 'sliding', G: 'full' })(settings, layer);
};

/** Jamba: one layer in each period attends. */
export const attentionAtOffset: Pattern = (settings, layer) =>
  layer % settings.integer('attn_layer_period') === settings.integer('attn_layer_offset', 0)
    ? 'full'
    : 'recurrent';

/** PLaMo 2: the layer in the middle of each period attends, or else the last. */
export const attentionInMiddle: Pattern = (settings, layer) => {
  const period = settings.integer('mamba_step');
  const attends = layer % period === Math.min(period >> 1, settings.layerCount - 1);
  if (settings.flag('mamba_enabled') && !attends) return 'recurrent';
  return listedIn('full_attention_idx', 'full', 'sliding')(settings, layer);
};

/** Nemotron-NAS: the search that made the model has removed the attention of some layers. */
export const unlessRemoved: Pattern = (settings, layer) => {
  const keyOf = (name: string): string => `block_configs.${layer}.attention.${name}`;
  if (settings.flag(keyOf('no_op')) || settings.flag(keyOf('replace_with_linear'))) return 'none';
  if (!settings.has(keyOf('window_length'))) return 'full';
  throw missing(
    `${settings.nameOf(keyOf('window_length'))} is set`,
    'a window with sinks of its own kind',
  );
};

/** Qwen's configs give a window that they do not use. Other families have no such switch. */
export function windowIsOn(settings: Settings): boolean {
  return !settings.isKnown('use_sliding_window') || settings.flag('use_sliding_window');
}

/** Llama 4 and SmolLM3. Despite its name, `no_rope_layers` has 1 for a layer with RoPE. */
export function isListedWithRope(settings: Settings, layer: number): boolean {
  const listed = settings.get('no_rope_layers');
  if (listed === undefined || (Array.isArray(listed) && listed.length === 0)) {
    return (layer + 1) % settings.integer('no_rope_layer_interval') !== 0;
  }
  return settings.ofLayer('no_rope_layers', layer, isOne);
}

/** Whether a layer has a DSA indexer. The others reuse an earlier layer's selection. */
export function hasIndexer(settings: Settings, layer: number): boolean {
  const key = ['indexer_types', 'index_topk_pattern'].find((name) => settings.has(name));
  if (key) {
    const [own, shared] = typeof settings.get(key) === 'string' ? ['F', 'S'] : ['full', 'shared'];
    return (
      settings.ofLayer(key, layer, (name, type) => check.oneOf(name, type, [own, shared])) === own
    );
  }
  const period = Math.max(settings.integer('index_topk_freq', 0), 1);
  const first = settings.integer('index_skip_topk_offset', 0) - 1;
  return layer < first || (layer - first) % period === 0;
}

/** MiniMax M3: whether a layer picks blocks of keys by their index keys. */
export function isSparse(settings: Settings, layer: number): boolean {
  if (settings.has('layer_types')) {
    return settings.ofLayer('layer_types', layer, check.string) !== 'full_attention';
  }
  return (
    settings.has('sparse_attention_freq') && settings.ofLayer('sparse_attention_freq', layer, isOne)
  );
}

function isOne(name: string, value: unknown): boolean {
  return Boolean(check.oneOf(name, value, [0, 1, false, true]));
}
