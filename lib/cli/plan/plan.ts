// What `metal-kv plan` works out.

import { type FloatType, STORAGE_TYPES, type StorageType } from '../../device/dtype';
import { Decoder } from '../../models/decoder';
import type { Bidirectional } from '../../models/families/family';
import {
  type FromConfigOptions,
  type LayerPlan,
  type ModelPlan,
  planModel,
  specsOfPlan,
} from '../../models/layers';
import * as sizes from '../../models/sizes';
import { MetalKVError } from '../../util/errors';

/** A `shared` layer reads the cache of another, and `none` has no cache. */
type LayerKind =
  'full' | 'sliding' | 'chunked' | 'latent' | 'index' | 'recurrent' | 'shared' | 'none';

export interface Storage extends Pick<FromConfigOptions, 'exactTokens' | 'rotate'> {
  /** The model's type, if its config names none. Default: its family's. */
  dtype?: FloatType;
}

export interface Budget {
  memoryBytes: number;
  /** Sequences of equal length, which share nothing. */
  batch: number;
  /** Default: the most that the model was trained for. */
  contextTokens?: number;
}

export interface Figures {
  bytesPerToken: number;
  bytesPerTokenPastWindows: number;
  /** For the whole batch at `contextTokens`. */
  contextBytes: number | null;
  /** For each sequence, or `null` for any number. */
  tokensThatFit: number | null;
}

export interface Plan {
  /** A layer with two caches counts under both kinds. */
  layers: Partial<Record<LayerKind, number>>;
  bidirectional: Bidirectional | null;
  /** The keys that the figures depend on and the config omits, with the values that were taken. */
  defaults: Record<string, unknown>;
  /** What `ModelCache.fromConfig` takes by default, unless the config names a type that it lacks. */
  defaultDtype: StorageType | null;
  memoryBytes: number;
  batch: number;
  contextTokens: number | null;
  dtypes: Record<StorageType, Figures | { unavailable: string }>;
}

/** The result of `work`, or the reason why the config rules it out. */
function attempt<T>(work: () => T): T | MetalKVError {
  try {
    return work();
  } catch (error) {
    if (error instanceof MetalKVError) return error;
    throw error;
  }
}

function kindOf({ kind, options }: LayerPlan): LayerKind {
  if (kind === 'kv') return options.window ? 'sliding' : options.chunkSize ? 'chunked' : 'full';
  return ({ mla: 'latent', hidden: 'index', recurrent: 'recurrent' } as const)[kind];
}

function countLayers({ layers, decoderLayers }: ModelPlan): Plan['layers'] {
  const counts: Plan['layers'] = {};
  const seen = new Set<number>();
  for (const index of decoderLayers) {
    const kinds: LayerKind[] =
      index === null ? ['none'] : seen.has(index) ? ['shared'] : [layers[index]].flat().map(kindOf);
    for (const kind of kinds) counts[kind] = (counts[kind] ?? 0) + 1;
    if (index !== null) seen.add(index);
  }
  return counts;
}

function trainedContext({ settings }: Decoder): number | undefined {
  const keys = ['max_position_embeddings', 'n_positions', 'max_seq_len', 'model_max_length'];
  // Tokenizers write 1e30 for no limit.
  const key = keys.find((name) => settings.has(name) && !(Number(settings.get(name)) >= 2 ** 53));
  return key === undefined ? undefined : settings.integer(key);
}

export function planFor(
  config: object,
  { memoryBytes, batch, ...budget }: Budget,
  { dtype: usualDtype, ...storage }: Storage = {},
): Plan {
  const decoder = new Decoder(config, usualDtype);
  const contextTokens = budget.contextTokens ?? trainedContext(decoder) ?? null;
  const defaultDtype = decoder.knownDtype ?? null;
  // Every model has f32, so an error here is the config's and not the type's.
  const layers = countLayers(planModel(decoder, { dtype: 'f32' }));

  // RoPE's bases are looked up on the way, and take no memory.
  const defaults = [...decoder.settings.defaultsUsed].filter(([key]) => !/theta|base/.test(key));

  const figuresFor = (dtype: StorageType): Plan['dtypes'][StorageType] => {
    const specs = attempt(() => specsOfPlan(planModel(decoder, { ...storage, dtype })));
    if (specs instanceof MetalKVError) return { unavailable: specs.message };
    const tokens = sizes.tokensThatFit(specs, memoryBytes / batch);
    return {
      bytesPerToken: sizes.bytesPerToken(specs),
      bytesPerTokenPastWindows: sizes.bytesPerTokenPastWindows(specs),
      contextBytes: contextTokens && batch * sizes.projectedBytes(specs, contextTokens),
      tokensThatFit: tokens === Infinity ? null : tokens,
    };
  };
  return {
    layers,
    bidirectional: decoder.bidirectional ?? null,
    defaults: Object.fromEntries(defaults),
    defaultDtype,
    memoryBytes,
    batch,
    contextTokens,
    dtypes: Object.fromEntries(
      STORAGE_TYPES.map((dtype) => [dtype, figuresFor(dtype)]),
    ) as Plan['dtypes'],
  };
}
