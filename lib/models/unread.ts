// Finds what a config says about its cache in keys that its family does not read. That happens when it
// has been given the `model_type` of another family, and the cache would then be wrong with no error.

import * as check from '../util/check';
import { MetalKVError, show } from '../util/errors';
import { headSize } from './families/states';
import { factOf, FEATURES, type Level, RECURRENT, unsupported, WINDOW_PATTERNS } from './features';
import type { Fields } from './parse';
import type { Settings } from './settings';

/** A key that matters if it is set, and what it then does. */
type Suspect = [key: string, effect: string];

/** Other families' names for the sizes. A default must not stand in for what one of them states. */
const SIZES = {
  num_hidden_layers: ['n_layer', 'n_layers', 'num_layers', 'num_transformer_layers'],
  hidden_size: ['d_model', 'dim', 'hidden_dim', 'model_dim', 'n_embd', 'n_embed'],
  num_attention_heads: ['n_head', 'n_heads', 'num_heads', 'num_query_heads'],
  num_key_value_heads: [
    'n_head_kv',
    'n_kv_heads',
    'num_attention_groups',
    'num_kv_heads',
    'num_query_groups',
  ],
  head_dim: ['attention_head_dim', 'hidden_size_per_head', 'kv_channels'],
};

/** The objects in a config that describe no decoder, though they have layers. */
const ENCODER = /vis|vit|image|audio|speech|encoder|perceiver/;

/** `owner` names what the keys describe, if a window among them cannot be a mere leftover. */
export function refuseUnreadKeys(
  levels: readonly Level[],
  type: string,
  settings: Settings,
  owner?: string,
): void {
  const [[path, fields]] = levels;
  const refuse = (suspects: Suspect[], where: readonly Level[]): void => {
    for (const [key, effect] of suspects) {
      const fact = !settings.isKnown(key) && factOf(where, key);
      if (!fact) continue;
      throw unsupported(
        `${fact}: that ${effect}, and the model_type ${show(type)} does not read it`,
      );
    }
  };
  const features = [...FEATURES, ...(fields.layer_types ? [] : RECURRENT)];
  refuse(
    features.map(([key, feature]) => [key, `asks for ${feature}`]),
    levels,
  );
  refuse([...windowKeys(fields, settings, owner), ...sizeKeys(fields, settings)], [levels[0]]);

  if (fields.use_mla === false && settings.isKnown('kv_lora_rank')) {
    const advice = "its layers keep whole keys and values. Give it the model_type 'deepseek'";
    throw new MetalKVError('ERR_UNSUPPORTED', `${path}.use_mla is false: ${advice}`);
  }

  if (settings.stated('num_hidden_layers') !== undefined) return;
  const inner = Object.keys(fields).find((key) => !ENCODER.test(key) && hasLayers(fields[key]));
  if (!inner) return;
  const fact = `${path} has no num_hidden_layers, but its ${show(inner)} has layers`;
  throw new MetalKVError(
    'ERR_UNSUPPORTED',
    `${fact}. If that is the decoder, pass it as the config`,
  );
}

function windowKeys(fields: Fields, settings: Settings, owner?: string): Suspect[] {
  const [window, context] = [
    fields.sliding_window ?? fields.window_size,
    fields.max_position_embeddings,
  ];
  const coversContext =
    typeof window === 'number' && typeof context === 'number' && window >= context;
  if (!window || coversContext || fields.layer_types) return [];
  const suspects: Suspect[] = WINDOW_PATTERNS.some((key) => settings.isKnown(key))
    ? []
    : WINDOW_PATTERNS.map((key) => [key, 'says which layers slide']);
  if (!settings.isKnown('sliding_window'))
    suspects.push(['use_sliding_window', 'turns a window on']);
  // Some true Llamas have a window left over from another model, which their attention ignores.
  if (owner && fields.use_sliding_window !== false) {
    suspects.push(['sliding_window', `gives ${owner} a window`]);
  }
  return suspects;
}

/** The keys that state another size than the one that would be taken. */
function sizeKeys(fields: Fields, settings: Settings): Suspect[] {
  const contradicts = (key: string, usual: string): boolean =>
    fields[key] !== undefined && fields[key] !== (sizeTakenFor(settings, usual) ?? fields[key]);
  const suspects = Object.entries(SIZES)
    .filter(([usual]) => settings.stated(usual) === undefined)
    .flatMap(([usual, others]) =>
      others
        .filter((key) => contradicts(key, usual))
        .map((key): Suspect => [key, `stands for ${usual}`]),
    );
  if (!settings.isKnown('kv_lora_rank') && contradicts('v_head_dim', 'head_dim')) {
    suspects.push(['v_head_dim', 'gives values another size than keys']);
  }
  return suspects;
}

/** Undefined if the family has no use for that size. */
function sizeTakenFor(settings: Settings, key: string): unknown {
  const heads = settings.get('num_attention_heads');
  if (heads === undefined || settings.has(key)) return settings.get(key);
  if (key === 'num_key_value_heads') return heads;
  return key === 'head_dim' && settings.has('hidden_size') ? headSize(settings) : undefined;
}

function hasLayers(value: unknown): boolean {
  const keys = ['num_hidden_layers', 'text_config', ...SIZES.num_hidden_layers];
  return check.isPlainObject(value) && keys.some((key) => key in value);
}
