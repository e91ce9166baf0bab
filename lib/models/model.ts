import { FLOAT_TYPES, type FloatType } from '../device/dtype';
import * as check from '../util/check';
import { expected } from '../util/errors';
import type { Bidirectional } from './families/family';
import { MAX_LAYERS } from './settings';

/** What a `ModelCache` knows of its model, besides its caches. None of it is part of its geometry. */
export interface ModelCacheOptions {
  /**
   * For each layer of the decoder, the index of its cache in `layers`, or `null` if it has none. Layers
   * that share keys and values have the same index. Default: layer `i` uses cache `i`.
   */
  decoderLayers?: ArrayLike<number | null> | undefined;
  /** Which tokens of a prompt also see later ones. Default: none do. */
  bidirectional?: Bidirectional | null | undefined;
  /** @internal The `model_type` of the config that it was made from. mlx-lm's caches depend on it. */
  modelType?: string | undefined;
  /** @internal The type that this model computes in. */
  modelDtype?: FloatType | undefined;
  /** @internal Whether some layers have a linear map in place of attention. mlx-lm gives those a cache. */
  hasLinearLayers?: boolean | undefined;
}

const KEYS = [
  'decoderLayers',
  'bidirectional',
  'modelType',
  'modelDtype',
  'hasLinearLayers',
] as const;
const BIDIRECTIONAL = ['images', 'images-in-windows', 'prefix', 'blocks'] as const;

/** The options of a model of `count` caches, as plain JSON without those that have their default. */
export function checkModelOptions(options: unknown, count: number): ModelCacheOptions {
  const { decoderLayers, bidirectional, modelType, modelDtype, hasLinearLayers } = check.options(
    'options',
    options,
    KEYS,
  );
  const checked: ModelCacheOptions = {};
  if (decoderLayers !== undefined) {
    const indices = checkDecoderLayers(decoderLayers, count);
    if (indices.some((index, layer) => index !== layer)) checked.decoderLayers = indices;
  }
  if (bidirectional !== undefined && bidirectional !== null)
    checked.bidirectional = check.oneOf('bidirectional', bidirectional, BIDIRECTIONAL);
  if (modelType !== undefined) checked.modelType = check.string('modelType', modelType);
  if (modelDtype !== undefined)
    checked.modelDtype = check.oneOf('modelDtype', modelDtype, FLOAT_TYPES);
  if (check.boolean('hasLinearLayers', hasLinearLayers ?? false)) checked.hasLinearLayers = true;
  return checked;
}

function checkDecoderLayers(value: unknown, count: number): (number | null)[] {
  if (Array.isArray(value))
    check.integer('the length of decoderLayers', value.length, 0, MAX_LAYERS);
  const indices = check.list('decoderLayers', value, (name, index) =>
    index === null ? null : check.index(name, index, count),
  );
  if (new Set(indices.filter((index) => index !== null)).size === count) return indices;
  throw expected('decoderLayers', `a layer for each of the ${count} caches`, value);
}
