import type { FloatType } from '../device/dtype';
import * as check from '../util/check';
import { expected, show } from '../util/errors';
import type { Bidirectional, DecoderLayer, Family, LayerType } from './families/family';
import { familyOf, WRAPPERS } from './families/table';
import {
  find,
  type Level,
  missing,
  refuseMissingFeatures,
  unknownType,
  unsupported,
} from './features';
import { checkFields, parseConfig } from './parse';
import { MAX_LAYERS, Settings, type Spellings } from './settings';
import { refuseUnreadKeys } from './unread';

/** The keys under which a multimodal model has the config of its language model. */
const NESTS = ['text_config', 'thinker_config', 'llm_config', 'language_config'];
const MAX_NESTING = 4;

const DTYPES = new Map<string, FloatType>([
  ['float32', 'f32'],
  ['float16', 'f16'],
  ['bfloat16', 'bf16'],
]);

/** The language model that a config describes. */
export class Decoder {
  readonly family: Family;
  readonly settings: Settings;
  /** The outermost `model_type` that has a family. */
  readonly modelType: string;
  readonly bidirectional?: Bidirectional;
  /** The model's class, if it is no Llama but has been given the `model_type` of one. */
  readonly foreignClass?: string;
  /** The decoder's config, and then each config that it lies in. */
  readonly #levels: Level[];
  /** The decoder's own `model_type`. */
  readonly #type: string;
  /** For each layer that has one, the key of its entry in `per_layer_config`. */
  readonly #entries: Map<number, string>;
  readonly #typeNames: Map<string, LayerType>;

  /** `usualDtype` is for a config that names none. Default: the family's. */
  constructor(
    config: unknown,
    private readonly usualDtype?: FloatType,
  ) {
    const levels = (this.#levels = levelsOf(config));
    refuseMissingFeatures(levels);
    const [name, given] = find(levels, 'model_type') ?? ['config.model_type'];
    const type = check.string(name, given);
    const family = familyOf(type);
    if (!family) throw unknownType(levels, name, type);

    const types = levels
      .map(([, { model_type }]) => model_type)
      .filter((each) => typeof each === 'string');
    this.modelType = types.findLast(familyOf) ?? type;
    this.family = types.reduce((inner, each) => {
      const wrapper = WRAPPERS.get(each);
      const defaults = wrapper?.defaults && { ...inner.defaults, ...wrapper.defaults };
      return { ...inner, ...wrapper, defaults: defaults ?? inner.defaults };
    }, family);
    this.settings = new Settings(...levels[0], this.family.defaults, family.spellings);
    const named = this.settings.stated('architectures.0');
    if (type === 'llama' && typeof named === 'string' && !/llama/i.test(named))
      this.foreignClass = named;
    this.#type = type;
    refuseUnreadKeys(levels, type, this.settings, this.foreignClass && show(this.foreignClass));
    this.bidirectional = this.#findBidirectional();
    this.#entries = entriesOf(this.settings);
    this.#typeNames = typeNamesOf(this.family);
  }

  /** The type that the model computes in. */
  get dtype(): FloatType {
    const found = find(this.#levels, 'dtype', 'torch_dtype');
    if (!found) {
      const dtype = this.usualDtype ?? this.family.dtype ?? 'f32';
      this.settings.defaultsUsed.set('dtype', dtype);
      return dtype;
    }
    const [name, value] = found;
    const dtype = DTYPES.get(check.string(name, value).replace(/^torch\./, ''));
    if (dtype) return dtype;
    const what = 'float32, float16 or bfloat16, or else the options dtype and scaleDtype,';
    throw expected(name, what, value, 'ERR_UNSUPPORTED');
  }

  /** The same, or undefined if it is one that no cache has. */
  get knownDtype(): FloatType | undefined {
    try {
      return this.dtype;
    } catch {
      return undefined;
    }
  }

  /** Whether some layer has a linear map in place of its attention, as in Nemotron-NAS. */
  get hasLinearLayers(): boolean {
    const keyOf = (layer: number): string => `block_configs.${layer}.attention.replace_with_linear`;
    return Array.from({ length: this.depth }, (_, layer) => keyOf(layer)).some(
      (key) => this.settings.stated(key) === true,
    );
  }

  /** How many layers a token passes through. */
  get depth(): number {
    const { family, settings } = this;
    return check.integer(
      'the number of layers',
      family.depth?.(settings) ?? settings.layerCount,
      1,
      MAX_LAYERS,
    );
  }

  layerAt(index: number): DecoderLayer {
    const settings = this.settings.redirect(this.#ownKeysOf(index));
    const layer = { index, settings, type: this.#typeOf(settings, index) };
    return { ...layer, settings: settings.redirect(this.family.redirects?.(layer) ?? {}) };
  }

  #typeOf(settings: Settings, layer: number): LayerType {
    if (!settings.has('layer_types')) return this.family.pattern(settings, layer);
    const typeOf = (name: string, value: unknown): LayerType => {
      const type = this.#typeNames.get(check.string(name, value));
      if (type) return type;
      const known = [...this.#typeNames.keys()].join(', ');
      throw unsupported(`${name} is ${show(value)}, and this model_type has only ${known}`);
    };
    // Such a family's depth need not be `num_hidden_layers`, which `ofLayer` holds the list to.
    return this.family.depth
      ? settings.inTurn('layer_types', layer, typeOf)
      : settings.ofLayer('layer_types', layer, typeOf);
  }

  /** What the layer's entry in `per_layer_config` overrides. */
  #ownKeysOf(layer: number): Spellings {
    const entry = this.#entries.get(layer);
    if (entry === undefined) return {};
    const { settings } = this;
    const name = settings.nameOf(entry);
    const fields = checkFields(name, settings.get(entry));
    if (settings.has(`${entry}.skip.0`)) {
      throw missing(`${name} has skip`, 'layers that leave out some of their parts');
    }
    const keys = Object.fromEntries(Object.keys(fields).map((key) => [key, `${entry}.${key}`]));
    for (const [usual, own] of Object.entries(this.family.spellings ?? {})) {
      if (settings.has(`${entry}.${own}`)) keys[usual] ??= `${entry}.${own}`;
    }
    refuseMissingFeatures([[name, fields]]);
    refuseUnreadKeys([[name, fields]], this.#type, settings.redirect(keys), `layer ${layer}`);
    return keys;
  }

  #findBidirectional(): Bidirectional | undefined {
    const { family, settings } = this;
    const key = 'use_bidirectional_attention';
    const [name, value] = find(this.#levels, key) ?? [settings.nameOf(key), settings.get(key)];
    if (value === 'vision' && settings.isKnown(key)) return 'images-in-windows';
    // PaliGemma sets it for its prefix. Anywhere else it makes the model an encoder.
    if (value && family.bidirectional !== 'prefix') {
      throw missing(`${name} is ${show(value)}`, 'attention that is not causal');
    }
    if (settings.stated('attn_config.prefix_lm') === true) return 'prefix';
    if (settings.stated('causal_attn') === false) return 'blocks';
    return family.bidirectional;
  }
}

function levelsOf(config: unknown): Level[] {
  const levels: Level[] = [['config', parseConfig(config)]];
  for (let nest; (nest = find(levels.slice(0, 1), ...NESTS));) {
    const [path, fields] = nest;
    if (levels.length > MAX_NESTING) throw expected(path, 'no further config', fields);
    levels.unshift([path, checkFields(path, fields)]);
  }
  return levels;
}

function entriesOf(settings: Settings): Map<number, string> {
  const key = 'per_layer_config';
  if (!settings.has(key)) return new Map();
  const name = settings.nameOf(key);
  // The numbers may have zeros in front.
  const layerOf = (number: string): number =>
    check.integer(
      `each key of ${name}`,
      /^\d+$/.test(number) ? Number(number) : number,
      0,
      settings.layerCount - 1,
    );
  const numbers = Object.keys(checkFields(name, settings.get(key)));
  return new Map(numbers.map((number) => [layerOf(number), `${key}.${number}`]));
}

/** The entries that a family's `layer_types` can have. */
function typeNamesOf({ parts, defaults, recurrence }: Family): Map<string, LayerType> {
  const types = new Map<string, LayerType>();
  const add = (type: LayerType, ...names: string[]): void =>
    names.forEach((name) => types.set(name, type));
  add('full', 'full_attention', 'attention');
  if (parts.includes('heads')) add('sliding', 'sliding_attention');
  if (parts.includes('indexed latent'))
    add('full', 'indexed_attention', 'deepseek_sparse_attention');
  if (parts.includes('index')) add('full', 'indexed_attention', 'minimax_m3_sparse');
  if (parts.includes('state')) add('full', 'hybrid');
  else if (recurrence) add('recurrent', ...recurrence.names);
  if (defaults.attention_chunk_size) add('chunked', 'chunked_attention');
  if ('hybrid_override_pattern' in defaults) add('none', 'mlp', 'moe');
  return types;
}
