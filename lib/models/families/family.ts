// What a row of the table of families can say. Keys are spelled as in a Hugging Face config.json.

import type { FloatType } from '../../device/dtype';
import type { Fields } from '../parse';
import type { Settings, Spellings } from '../settings';

/** What a layer keeps: all its tokens, a window or a chunk of them, a state of one size, or nothing. */
export type LayerType = 'full' | 'sliding' | 'chunked' | 'recurrent' | 'none';

/** One layer of a decoder. */
export interface DecoderLayer {
  readonly index: number;
  readonly type: LayerType;
  /** With the sizes of this layer, where they differ from those of others. */
  readonly settings: Settings;
}

/** The type of a layer, in a config that has no `layer_types`. */
export type Pattern = (settings: Settings, layer: number) => LayerType;

/** The recurrent state of one layer. */
export interface Recurrence {
  /** What `layer_types` calls such a layer. */
  readonly names: readonly string[];
  /** A state with no `dtype` has the model's. */
  states(settings: Settings): { shape: number[]; dtype?: FloatType }[];
}

/**
 * One cache of a layer that attends: heads of keys and values, a latent, a latent with an index key,
 * index keys alone, or the family's recurrent state.
 */
export type Part = 'heads' | 'latent' | 'indexed latent' | 'index' | 'state';

/**
 * Which tokens of a prompt also see later ones. Give each such run to `beginStep` as a `bidirectional`
 * span, or the model's output is wrong with no error.
 *
 * - `'images'`: the tokens of each image, as in Gemma 3.
 * - `'images-in-windows'`: the same, but only in layers with a window, as in the larger Gemma 4 models.
 * - `'prefix'`: all that comes before the reply, as in PaliGemma.
 * - `'blocks'`: each block of tokens that the model predicts at once.
 */
export type Bidirectional = 'images' | 'images-in-windows' | 'prefix' | 'blocks';

/** Where a family's RoPE differs from Llama's. */
export interface RopeRule {
  /** Whether neighbouring values make a pair. */
  readonly interleaved?: boolean;
  /** Whether pairs turn the other way. */
  readonly reversed?: boolean;
  /** Whether a layer that attends has RoPE. Default: all do. */
  readonly turns?: (layer: DecoderLayer) => boolean;
  /** Whether a scaling that is given for the whole model holds for a layer. Default: for all. */
  readonly scales?: (layer: DecoderLayer) => boolean;
  /** Why no rotation can move its keys to another position. */
  readonly obstacle?: string;
}

export interface Family {
  /** A key that it reads, but has no default for, may be listed as undefined. */
  readonly defaults: Fields;
  /** Its own names for the usual keys. */
  readonly spellings?: Spellings;
  /** Of its published weights, where their configs do not say. Default: f32. */
  readonly dtype?: FloatType;
  /** The caches of a layer that attends. */
  readonly parts: readonly Part[];
  readonly pattern: Pattern;
  readonly recurrence?: Recurrence;
  readonly rope?: RopeRule;
  readonly bidirectional?: Bidirectional;
  /** How many layers a token passes through. Default: `num_hidden_layers`. */
  readonly depth?: (settings: Settings) => number;
  /** The keys that a layer reads in place of the usual ones. */
  readonly redirects?: (layer: DecoderLayer) => Spellings;
  /** For a family that does not state it in `num_key_value_heads`. */
  readonly kvHeads?: (layer: DecoderLayer) => number;
  /** For a family that does not state it in `sliding_window`. */
  readonly window?: (settings: Settings) => number;
}
