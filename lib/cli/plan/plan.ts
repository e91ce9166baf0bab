// What `metal-kv plan` works out.

import { STORAGE_TYPES, type StorageType } from '../../device/dtype';
import { Decoder } from '../../models/decoder';
import { type LayerPlan, layersFromConfig, specOf } from '../../models/layers';
import * as sizes from '../../models/sizes';
import { MetalKVError } from '../../util/errors';

type LayerKind = 'full' | 'sliding' | 'latent' | 'recurrent';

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
  layers: Partial<Record<LayerKind, number>>;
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
  if (kind === 'kv') return options.window ? 'sliding' : 'full';
  return kind === 'mla' ? 'latent' : kind;
}

function trainedContext({ settings }: Decoder): number | undefined {
  const key = ['max_position_embeddings', 'n_positions'].find((name) => settings.has(name));
  return key === undefined ? undefined : settings.integer(key);
}

export function planFor(config: Uint8Array, { memoryBytes, batch, ...budget }: Budget): Plan {
  const decoder = new Decoder(config);
  const contextTokens = budget.contextTokens ?? trainedContext(decoder) ?? null;
  const defaultDtype = attempt(() => decoder.dtype);

  // Every model has f32, so an error here is the config's and not the type's.
  const layers: Plan['layers'] = {};
  for (const kind of layersFromConfig(config, { dtype: 'f32' }).map(kindOf)) {
    layers[kind] = (layers[kind] ?? 0) + 1;
  }

  const figuresFor = (dtype: StorageType): Plan['dtypes'][StorageType] => {
    const specs = attempt(() => layersFromConfig(config, { dtype }).map(specOf));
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
    defaultDtype: defaultDtype instanceof MetalKVError ? null : defaultDtype,
    memoryBytes,
    batch,
    contextTokens,
    dtypes: Object.fromEntries(
      STORAGE_TYPES.map((dtype) => [dtype, figuresFor(dtype)]),
    ) as Plan['dtypes'],
  };
}
