import * as check from '../util/check';
import { expected, MetalKVError, show } from '../util/errors';
import { Decoder } from './decoder';
import type { DecoderLayer } from './families/family';
import { hasIndexer, isSparse } from './families/patterns';
import { M_ROPE_REASON } from './families/rows';
import { headSize } from './families/states';
import { checkFields } from './parse';
import { SCALINGS } from './rope-scalings';
import type { Settings, Spellings } from './settings';

/**
 * How a layer's rotary position embedding (RoPE) turns its keys. It treats some of each head's values as
 * pairs, and turns pair `i` of the token at `position` by the angle `position * frequencies[i]`.
 */
export interface Rope {
  /** The angle that each pair turns by from one position to the next, in radians. */
  frequencies: ArrayLike<number>;
  /**
   * Which values make a pair. With `n` frequencies, pair `i` is values `offset + i` and `offset + i + n`
   * of a head or, if this is true, values `offset + 2 * i` and `offset + 2 * i + 1`. Default false.
   */
  interleaved?: boolean | undefined;
  /** How many values at the start of each head are not turned. Default 0. */
  offset?: number | undefined;
}

/** The most values of a head that are turned. Models have a few hundred. */
const MAX_TURNED = 2 ** 16;

/** The parameters that every RoPE has, and those of its scaling. */
const UNSCALED = ['rope_theta', 'partial_rotary_factor'];
const SCALING = [
  'rope_type',
  'beta_fast',
  'beta_slow',
  'factor',
  'high_freq_factor',
  'long_factor',
  'low_freq_factor',
  'mrope_section',
  'original_max_position_embeddings',
  'truncate',
];

/**
 * How a layer of a model turns its keys, for `discard` and `attend`, or `null` if it has no RoPE.
 * `config` is a Hugging Face `config.json`: the parsed object, or the file's text or bytes. `layer`
 * counts the decoder's layers, as `model.layerOf` does, and is 0 by default. For latent attention
 * the result describes the RoPE key. Pairs lie as the model's published weights give them.
 *
 * It is `ERR_UNSUPPORTED`, with the reason, where turning a stored key cannot give the key that the
 * model would compute at another position: dynamic NTK scaling, LongRoPE, M-RoPE and the like.
 *
 * @example
 * ```ts
 * const config = { model_type: 'llama', num_hidden_layers: 2, num_key_value_heads: 2, head_dim: 64 };
 * using model = ModelCache.fromConfig(device, config);
 * for (const layer of model.layers as KVCache[]) layer.append(keys, values);
 * const rope = model.decoderLayers.map((_, layer) => ropeFromConfig(config, layer));
 * model.discard(0, 1, { rope });
 * console.log(rope[0]?.frequencies.length, model.offset); // 32 0
 * ```
 */
export function ropeFromConfig(config: object | string, layer = 0): Rope | null {
  const decoder = new Decoder(config);
  const own = decoder.layerAt(check.index('layer', layer, decoder.depth));
  const { parts, rope: rule = {} } = decoder.family;
  if (own.type === 'recurrent' || own.type === 'none' || rule.turns?.(own) === false) return null;

  const settings = parametersOf(own, rule.scales?.(own) ?? true);
  const obstacle = rule.obstacle ?? obstacleIn(decoder, settings, layer);
  const type = check.string(settings.nameOf('rope_type'), settings.get('rope_type') ?? 'default');
  const scale = SCALINGS.get(type);
  if (obstacle || !scale) {
    const reason =
      obstacle ?? `${settings.nameOf('rope_type')} is ${show(type)}, which is not a known scaling`;
    throw new MetalKVError(
      'ERR_UNSUPPORTED',
      `The keys of layer ${layer} cannot be moved to other positions: ${reason}`,
    );
  }

  const size = parts.includes('heads')
    ? turnedValues(settings, type)
    : settings.integer('qk_rope_head_dim');
  if (size % 2 !== 0 || size === 0 || size > MAX_TURNED) {
    throw expected(
      'the values of a head that RoPE turns',
      `an even number from 2 to ${MAX_TURNED}`,
      size,
    );
  }
  const base = settings.positive('rope_theta');
  const plain = Array.from({ length: size / 2 }, (_, pair) => base ** ((-2 * pair) / size));
  // The second is mlx-lm's key.
  const layoutKey = settings.isKnown('rope_interleave') ? 'rope_interleave' : 'rope_traditional';
  return {
    frequencies: Float64Array.from(scale(plain, settings), (angle) =>
      rule.reversed ? -angle : angle,
    ),
    interleaved: settings.has(layoutKey) ? settings.flag(layoutKey) : (rule.interleaved ?? false),
    offset: 0,
  };
}

/**
 * The layer's settings, with each of RoPE's parameters read from the first place that has it. Configs
 * have them in `rope_parameters` for each type of layer, in one object for all layers, or on their own.
 */
function parametersOf({ settings, type }: DecoderLayer, isScaled: boolean): Settings {
  const forAll = ['rope_scaling', 'rope_parameters'];
  for (const place of forAll)
    if (settings.has(place)) checkFields(settings.nameOf(place), settings.get(place));
  // A family's default parameters are for a config with none of its own.
  const hasOwn = forAll.some((place) => settings.stated(place));
  const isSet = (key: string): boolean =>
    (!hasOwn || settings.stated(key) !== undefined) && settings.has(key);
  const placesOf = (key: string): string[] => {
    const takesCommon = UNSCALED.includes(key) ? !settings.isRedirected(key) : isScaled;
    const names = key === 'rope_type' ? [key, 'type'] : [key];
    const places = [
      ...forAll.map((all) => `${all}.${type}_attention`),
      ...(takesCommon ? forAll : []),
    ];
    const keys = places.flatMap((place) => names.map((name) => `${place}.${name}`));
    // A scaling for all layers comes before the plain RoPE that is listed for a type.
    return keys.filter(isSet).sort((a, b) => isPlain(a) - isPlain(b));
  };
  const isPlain = (key: string): number => Number(settings.get(key) === 'default');
  const found = [...UNSCALED, ...SCALING].map((key) => [key, placesOf(key)[0]]);
  return settings.redirect(Object.fromEntries(found.filter(([, place]) => place)) as Spellings);
}

/** Why the config rules a shift out, if it does. */
function obstacleIn(decoder: Decoder, settings: Settings, layer: number): string | undefined {
  const { parts } = decoder.family;
  const fact = (key: string): string => `${settings.nameOf(key)} is ${show(settings.get(key))}`;
  const own = ['rope_scaling', 'rope_parameters'].find((key) => settings.isRedirected(key));
  if (own) return `${settings.nameOf(own)} gives it a RoPE of its own, which is not read`;
  if (settings.has('mrope_section')) return M_ROPE_REASON;
  const type = settings.get('rope_type');
  const varies = 'so its frequencies change as the sequence grows';
  if (type === 'dynamic' || type === 'longrope' || settings.has('long_factor')) {
    return `${fact('rope_type')}, ${varies}`;
  }
  if (settings.flag('use_dynamic_ntk')) return `${fact('use_dynamic_ntk')}, ${varies}`;
  if (
    parts.includes('index')
      ? isSparse(settings, layer)
      : parts.includes('indexed latent') && hasIndexer(settings, layer)
  ) {
    return 'it also has index keys, which RoPE turns in another way';
  }
  const isPartial =
    settings.has('partial_rotary_factor') && settings.get('partial_rotary_factor') !== 1;
  const unread = [
    isPartial && parts.includes('heads') && 'partial_rotary_factor',
    (settings.get('rope_position_scale') ?? 1) !== 1 && 'rope_position_scale',
  ].find((key) => key && !settings.isKnown(key));
  if (unread) return `${fact(unread)}, which this model_type does not read`;
  const { foreignClass } = decoder;
  return foreignClass && `the model is a ${show(foreignClass)}, whose RoPE need not be Llama's`;
}

/** How many values at the start of each head make pairs. */
function turnedValues(settings: Settings, type: string): number {
  const size = headSize(settings);
  if (type === 'proportional') return size;
  const isCounted = settings.isKnown('rotary_dim') && settings.has('rotary_dim');
  const share = settings.has('partial_rotary_factor')
    ? settings.positive('partial_rotary_factor')
    : 1;
  const turned = isCounted ? settings.integer('rotary_dim') : Math.floor(size * share);
  return check.integer('the values of a head that RoPE turns', turned, 0, size);
}
