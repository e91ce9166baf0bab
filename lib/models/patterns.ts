// How each family arranges its layers when its config has no `layer_types`.

import * as check from '../util/check';
import type { Settings } from './settings';

/** What a layer keeps: all its tokens, a window of them, or a state of a fixed size. */
export type LayerType = 'full' | 'sliding' | 'delta' | 'conv';

export type Pattern = (settings: Settings, layer: number) => LayerType;

export const allFull: Pattern = () => 'full';

export const slidingIfSet: Pattern = (settings) =>
  settings.has('sliding_window') && windowIsOn(settings) ? 'sliding' : 'full';

/** Every nth layer is full and the others are `rest`, where the config gives n under `key`. */
export function fullEvery(key: string, rest: LayerType): Pattern {
  return (settings, layer) => ((layer + 1) % settings.integer(key) === 0 ? 'full' : rest);
}

export const slidingThenFull = fullEvery('sliding_window_pattern', 'sliding');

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

/** LFM2: short convolutions, but for the layers that are listed. */
export const listedLayersAttend: Pattern = (settings, layer) => {
  const key = 'full_attn_idxs';
  if (!settings.has(key)) return 'full';
  const listed = check.list(settings.nameOf(key), settings.get(key), (name, index) =>
    check.integer(name, index, 0, settings.layerCount - 1),
  );
  return listed.includes(layer) ? 'full' : 'conv';
};

/** Qwen's configs give a window that they do not use. Other families have no such switch. */
export function windowIsOn(settings: Settings): boolean {
  return !settings.isKnown('use_sliding_window') || settings.flag('use_sliding_window');
}

/** For each layer, whether it has a DSA indexer. The others reuse an earlier layer's selection. */
export function indexedLayers(settings: Settings): boolean[] {
  const key = ['indexer_types', 'index_topk_pattern'].find((name) => settings.has(name));
  if (key) {
    const value = settings.get(key);
    const [own, shared] = typeof value === 'string' ? ['F', 'S'] : ['full', 'shared'];
    const isOwn = (name: string, type: unknown): boolean =>
      check.oneOf(name, type, [own, shared]) === own;
    return settings.perLayer(key, isOwn, typeof value === 'string' ? [...value] : value);
  }
  const period = Math.max(settings.integer('index_topk_freq', 0), 1);
  const first = settings.integer('index_skip_topk_offset', 0) - 1;
  return Array.from(
    { length: settings.layerCount },
    (_, layer) => layer < first || (layer - first) % period === 0,
  );
}
