// What a cache or a file holds, in terms that need no device. Every format can be read as `Contents`
// and written from them, so saving, loading and converting are all one thing.

import { type Cache, stackOf } from '../caches/cache';
import { HiddenCache } from '../caches/hidden-cache';
import { KVCache } from '../caches/kv-cache';
import { DESCRIPTION, type LayerCache, layerOf } from '../caches/layer-cache';
import { MLACache } from '../caches/mla-cache';
import { MODEL_OPTIONS, ModelCache } from '../caches/model-cache';
import { RecurrentCache } from '../caches/recurrent-cache';
import type { Device } from '../device/device';
import { assertLive } from '../device/handle';
import type { Range } from '../memory/page';
import { checkWidths, type Description } from '../models/description';
import { describeHidden } from '../models/hidden';
import { describeKV } from '../models/kv';
import { describeMLA } from '../models/mla';
import type { ModelCacheOptions } from '../models/model';
import { describeRecurrent } from '../models/recurrent';
import type { Fill } from '../sequence/row';
import type { LayerSpec } from '../sequence/spec';
import {
  bytesOfRange,
  download,
  type Parcel,
  parcelsOf,
  type PlaneRange,
  planeRangesOf,
  releaseAll,
  upload,
} from '../sequence/transfer';
import { expected, MetalKVError } from '../util/errors';
import type { InputFile } from '../util/io/file';
import { rotatingBuffers } from '../util/io/pacing';

/** The names that files give to the kinds of layer. */
export const KINDS = { kv: KVCache, mla: MLACache, hidden: HiddenCache, recurrent: RecurrentCache };

export type Kind = keyof typeof KINDS;

const DESCRIBERS: Record<Kind, (options: unknown) => Description> = {
  kv: describeKV,
  mla: describeMLA,
  hidden: describeHidden,
  recurrent: describeRecurrent,
};

/** Small enough to stay in the processor's cache while it is put in order. */
const PARCEL_BYTES = 2 ** 20;

/** How deep models may lie within models, in a file. */
export const MAX_DEPTH = 16;
const MAX_LAYERS = 4096;
/** The most rows that a file may have, counted once for each plane of each layer. */
export const MAX_PLANE_ROWS = 2 ** 18;

/** A cache's nesting, with something in the place of each layer. A list is a model. */
export type Tree<Leaf> = Leaf | Tree<Leaf>[];

/** Enough to construct a layer. The constructor checks the options. */
export interface Blueprint {
  readonly kind: Kind;
  readonly options: object;
}

/** A layer, and how far each of its rows is filled. */
export interface LayerContents extends Blueprint, Description {
  /** The most tokens that a row may have, if there is a bound. */
  readonly bound?: number;
  readonly fills: readonly Fill[];
  /** Those of its exact copies, if it has any. */
  readonly exactFills?: readonly Fill[];
}

/** One layer of a `Stack`: that of the leaf `number`, or its exact copies. */
export interface StoredLayer extends Pick<LayerContents, 'spec' | 'bound' | 'fills'> {
  readonly number: number;
}

export interface Contents {
  readonly layers: Tree<LayerContents>;
  /** The options of each model in `layers`, an outer one before those in it. Default: none. */
  readonly models?: readonly ModelCacheOptions[];
  /** Fills `target` with the ranges' tokens, as pages store them. Calls may overlap as in `overlapped`. */
  read(ranges: readonly PlaneRange[], target: Uint8Array): Promise<void>;
}

/** Checks a layer's options as its constructor does. */
export function describe({ kind, options }: Blueprint): Blueprint & Description {
  const description = DESCRIBERS[kind](options);
  checkWidths(description.spec);
  return { kind, ...description };
}

export function heldBy(spec: LayerSpec, { length, oldest }: Fill): Range[] {
  return spec.retention.sinksAnd(oldest, length);
}

/** Other engines have no map from layers to caches, and take the caches in the order of first use. */
export function assertInDecoderOrder({ models }: Contents): void {
  const indices = new Set(Array.from(models?.[0]?.decoderLayers ?? []));
  indices.delete(null);
  if ([...indices].every((index, place) => index === place)) return;
  const message = "Another engine needs a model's caches in the order of its decoderLayers";
  throw new MetalKVError('ERR_UNSUPPORTED', message);
}

function kindOf(layer: LayerCache): Kind {
  return (Object.keys(KINDS) as Kind[]).find((kind) => layer instanceof KINDS[kind]) as Kind;
}

function treeOf(cache: Cache, depth = 0): Tree<LayerCache> {
  if (!(cache instanceof ModelCache)) return cache as LayerCache;
  checkDepth(depth);
  return (cache as ModelCache).layers.map((layer) => treeOf(layer, depth + 1));
}

function modelOptionsIn(cache: Cache): ModelCacheOptions[] {
  if (!(cache instanceof ModelCache)) return [];
  return [cache[MODEL_OPTIONS], ...(cache as ModelCache).layers.flatMap(modelOptionsIn)];
}

/** Each model in a tree, an outer one before those in it. */
export function modelsOf<Leaf>(tree: Tree<Leaf>): Tree<Leaf>[][] {
  return Array.isArray(tree) ? [tree, ...tree.flatMap((node) => modelsOf(node))] : [];
}

/** `change` also gets the leaf's number, counted depth first as a `Stack` has its layers. */
export function mapTree<From, To>(
  tree: Tree<From>,
  change: (leaf: From, index: number) => To,
): Tree<To> {
  let index = 0;
  const visit = (node: Tree<From>): Tree<To> =>
    Array.isArray(node) ? node.map(visit) : change(node, index++);
  return visit(tree);
}

export function leavesOf<Leaf>(tree: Tree<Leaf>): Leaf[] {
  return Array.isArray(tree) ? tree.flatMap((node) => leavesOf(node)) : [tree];
}

/** In the order of a `Stack`, by which ranges name their layers. */
export function storedLayersOf(tree: Tree<LayerContents>): StoredLayer[] {
  const own = leavesOf(tree).map((leaf, number) => ({ ...leaf, number }));
  const copies = own.flatMap(({ exact, exactFills = [], bound, number }) =>
    exact ? [{ spec: exact, fills: exactFills, bound, number }] : [],
  );
  return [...own, ...copies];
}

export function checkDepth(depth: number): void {
  if (depth < MAX_DEPTH) return;
  throw expected('nested models', `at most ${MAX_DEPTH} levels`, depth + 1, 'ERR_OUT_OF_RANGE');
}

export function checkRowCount(planes: number, batchSize: number): void {
  if (planes * batchSize <= MAX_PLANE_ROWS) return;
  const name = 'the batch size times the planes of all layers';
  throw expected(name, `at most ${MAX_PLANE_ROWS}`, planes * batchSize, 'ERR_OUT_OF_RANGE');
}

export function checkLayerCount(count: number): void {
  if (count <= MAX_LAYERS) return;
  throw expected('the number of layers', `at most ${MAX_LAYERS}`, count, 'ERR_OUT_OF_RANGE');
}

/** Every range that there is to read, layer by layer. */
function heldRanges(layers: readonly StoredLayer[]): PlaneRange[] {
  return layers.flatMap(({ spec, fills }, layer) => {
    const held = fills.map((fill) => heldBy(spec, fill));
    return planeRangesOf(spec, layer, held);
  });
}

function heldBytes(layers: readonly StoredLayer[]): number {
  return heldRanges(layers).reduce((sum, range) => sum + bytesOfRange(range), 0);
}

/** Each range, with the part of `bytes` that is its own. */
export function* partsOf(
  ranges: readonly PlaneRange[],
  bytes: Uint8Array,
): Generator<[PlaneRange, Uint8Array]> {
  let offset = 0;
  for (const range of ranges)
    yield [range, bytes.subarray(offset, (offset += bytesOfRange(range)))];
}

export interface Watch {
  /** Stops the reads. */
  readonly signal?: AbortSignal;
  /** Told what part of the contents has been read. */
  readonly onProgress?: (fraction: number) => void;
  /** Where the contents lie. Engines save over a file in place, and a read then fails. */
  readonly file?: InputFile;
}

export function watched(contents: Contents, { signal, onProgress, file }: Watch): Contents {
  let total: number | undefined;
  let done = 0;
  return {
    layers: contents.layers,
    models: contents.models,
    async read(ranges, target) {
      signal?.throwIfAborted();
      await contents.read(ranges, target);
      await file?.requireUnchanged();
      if (!onProgress) return;
      total ??= heldBytes(storedLayersOf(contents.layers));
      // mlx-lm's files have some tokens twice.
      onProgress(Math.min(1, (done += target.length) / total));
    },
  };
}

/** Keeps what the cache holds at the moment of the call, for as long as `use` runs. */
export async function withContentsOf(
  cache: Cache,
  use: (contents: Contents) => Promise<void>,
): Promise<void> {
  const stack = stackOf(cache);
  const { context } = stack;
  stack.assertAligned('save');
  const tree = treeOf(cache);
  checkLayerCount(leavesOf(tree).length);
  checkRowCount(stack.layers.flatMap(({ spec }) => spec.planes).length, cache.batchSize);
  const shifts = stack.layers[0].rows.map((_, row) => stack.shiftedFrom(row));
  const layers = mapTree(tree, (leaf): LayerContents => {
    const { bound } = layerOf(leaf);
    const [fills, exactFills] = stackOf(leaf).layers.map(({ rows }) =>
      rows.map(({ length, oldest }, row) => ({ length, oldest, shiftedFrom: shifts[row] })),
    );
    return {
      kind: kindOf(leaf),
      ...leaf[DESCRIPTION],
      bound: bound === Infinity ? undefined : bound,
      fills,
      exactFills,
    };
  });
  const images = stack.captureHeld();
  try {
    const read: Contents['read'] = (ranges, target) => download(context, images, ranges, target);
    await use({ layers, models: modelOptionsIn(cache), read });
  } finally {
    releaseAll(context, images);
  }
}

/** A new cache that holds the contents. It gives all or nothing. */
export async function cacheOf(device: Device, contents: Contents): Promise<Cache> {
  const cache = construct(device, contents.layers, contents.models);
  const { context, layers } = stackOf(cache);
  const allocate = rotatingBuffers();
  const read = async ({ ranges, bytes }: Parcel): Promise<Uint8Array> => {
    const target = allocate(bytes);
    await contents.read(ranges, target);
    return target;
  };
  const leaves = storedLayersOf(contents.layers);
  await populate(cache, leaves, async () => {
    await upload(context, layers, parcelsOf(heldRanges(leaves), PARCEL_BYTES), read, () => {});
  });
  return cache;
}

/** An empty cache, which holds no memory. */
export function construct(
  device: Device,
  tree: Tree<Blueprint>,
  models: Contents['models'] = [],
): Cache {
  let next = 0;
  const visit = (node: Tree<Blueprint>): Cache => {
    if (!Array.isArray(node)) return new KINDS[node.kind](device, node.options as never);
    const options = models[next++];
    return new ModelCache(node.map(visit), options);
  };
  return visit(tree);
}

/**
 * Gives each layer of a new cache its rows, has `write` upload their tokens, and sets their fills.
 * If that fails the cache is disposed.
 */
export async function populate(
  cache: Cache,
  layers: readonly StoredLayer[],
  write: () => Promise<void>,
): Promise<void> {
  const fills = layers.map((layer) => layer.fills);
  try {
    await stackOf(cache).populate(fills, async () => {
      await write();
      assertLive(cache);
    });
  } catch (error) {
    cache.dispose();
    throw error;
  }
}
