// What every file format does with a cache: captures its rows to save them, and builds it anew.

import { type Cache, stackOf } from '../caches/cache';
import { HiddenCache } from '../caches/hidden-cache';
import { KVCache } from '../caches/kv-cache';
import type { LayerCache } from '../caches/layer-cache';
import { MLACache } from '../caches/mla-cache';
import { ModelCache } from '../caches/model-cache';
import { RecurrentCache } from '../caches/recurrent-cache';
import type { Device } from '../device/device';
import { assertLive } from '../device/handle';
import type { Range } from '../memory/page';
import type { Fill } from '../sequence/row';
import type { LayerSpec } from '../sequence/spec';
import { expected } from '../util/errors';

/** The names that files give to the kinds of layer. */
export const KINDS = { kv: KVCache, mla: MLACache, hidden: HiddenCache, recurrent: RecurrentCache };

export type Kind = keyof typeof KINDS;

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

export function heldBy(spec: LayerSpec, { length, oldest }: Fill): Range[] {
  return spec.retention.sinksAnd(oldest, length);
}

export function kindOf(layer: LayerCache): Kind {
  return (Object.keys(KINDS) as Kind[]).find((kind) => layer instanceof KINDS[kind]) as Kind;
}

export function treeOf(cache: Cache, depth = 0): Tree<LayerCache> {
  if (!(cache instanceof ModelCache)) return cache as LayerCache;
  checkDepth(depth);
  return (cache as ModelCache).layers.map((layer) => treeOf(layer, depth + 1));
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

export function planeCount(cache: Cache): number {
  return stackOf(cache).layers.reduce((sum, { spec }) => sum + spec.planes.length, 0);
}

/** Throws unless a file can hold the cache as it is now. */
export function assertSavable(cache: Cache): void {
  stackOf(cache).assertAligned('save');
  checkLayerCount(stackOf(cache).layers.length);
  checkRowCount(planeCount(cache), cache.batchSize);
}

/** An empty cache, which holds no memory. */
export function construct(device: Device, tree: Tree<Blueprint>): Cache {
  if (Array.isArray(tree)) return new ModelCache(tree.map((node) => construct(device, node)));
  return new KINDS[tree.kind](device, tree.options as never);
}

/**
 * Gives each layer of a new cache its rows, has `write` upload their tokens, and sets their fills.
 * If that fails the cache is disposed.
 */
export async function populate(
  cache: Cache,
  fills: readonly (readonly Fill[])[],
  write: () => Promise<void>,
): Promise<void> {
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
