// The middle of mlx-from-config.py: copies each of mlx-lm's caches in a folder into the cache that
// fromConfig makes for its model, and saves that beside it, or else why it cannot.

import { readdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';

import { type AnyCache, MetalKVError, ModelCache, openDevice, type Tensor } from '../../lib';
import { loadMlxPromptCache, saveMlxPromptCache } from '../../lib/mlx';

type Leaf = Exclude<AnyCache, { kind: 'model' }>;

const leavesOf = (cache: AnyCache): Leaf[] =>
  cache.kind === 'model' ? cache.layers.flatMap(leavesOf) : [cache];

/** All that a layer holds. mlx-lm drops nothing of a prompt that it reads at once. */
function tensorsOf(layer: Leaf): Tensor[] {
  if (layer.kind === 'recurrent') return [...layer.fetch().states];
  if (layer.kind !== 'kv') return layer.kind === 'hidden' ? [layer.fetch().hidden] : [];
  const { keys, values } = layer.fetch({ queries: layer.offset });
  return [keys, values];
}

/** Takes the tensors of as many of `theirs` as `ours` needs. */
function fill(ours: Leaf, theirs: Leaf[], tokens: number): void {
  const next = (): Float32Array[] =>
    tensorsOf(theirs.shift() as Leaf).map((tensor) => tensor.toFloat32Array());
  const values = next();
  if (ours.kind === 'recurrent') return ours.update(values, tokens);
  if (ours.kind === 'hidden') return ours.append(values[0]);
  if (ours.kind === 'kv') return ours.append(values[0], values[1]);
  // Whole keys and values are no latent, and a layer without an indexer has no use for index keys.
  const [latent, rope] = [ours.kvLoraRank, ours.ropeHeadDim].map((size, i) =>
    values[i].length === tokens * size ? values[i] : new Float32Array(tokens * size),
  );
  ours.append(latent, rope, ours.dsa ? next()[0] : null);
}

async function main(folder: string): Promise<void> {
  using device = openDevice({ backend: 'cpu' });
  for (const name of readdirSync(folder)) {
    const path = (suffix: string): string => join(folder, name.replace('safetensors', suffix));
    const { cache, metadata } = await loadMlxPromptCache(device, join(folder, name));
    const ours: ModelCache<AnyCache> = ModelCache.fromConfig(device, metadata.config, {
      rewindSlack: 0,
    });
    const theirs = leavesOf(cache);
    for (const layer of leavesOf(ours)) fill(layer, theirs, cache.offset);
    try {
      await saveMlxPromptCache(ours, path('ours.safetensors'));
    } catch (error) {
      if (!(error instanceof MetalKVError)) throw error;
      writeFileSync(path('refused'), error.message);
    }
  }
}

void main(process.argv[2]);
