// Where mlx-lm's model of a type keeps something else than `fromConfig` does. It loads any file, and
// fails only as it runs, or not at all. scripts/peers/mlx-from-config.py tries every type.

import type { FloatType } from '../../device/dtype';
import type { RecurrentCacheOptions } from '../../models/recurrent';
import { bytesOfRange, type PlaneRange } from '../../sequence/transfer';
import { MetalKVError, show } from '../../util/errors';
import {
  assertInDecoderOrder,
  type Contents,
  describe,
  type LayerContents,
  leavesOf,
  mapTree,
  partsOf,
} from '../contents';
import { toBf16, toF16 } from '../llama/floats';

/** They keep each head's keys and values, which only the model's weights can make of a latent. */
const EXPAND_LATENTS = ['deepseek_v2', 'minicpm3', 'youtu_llm'];

/** They have an indexer in every layer. */
const INDEX_ALL_LAYERS = ['deepseek_v32', 'glm_moe_dsa'];

/** They know no windows or chunks, and give all layers the mask of the first. */
const HAVE_ONE_MASK = [
  'dots1',
  'gemma2',
  'llama4_text',
  'plamo2',
  'qwen2',
  'qwen2_5_vl',
  'qwen2_moe',
  'qwen2_vl',
  'qwen3',
  'smollm3',
];

/** They keep a convolution's inputs in the model's type. A wider one would widen all that follows. */
const NARROW_INPUTS = /^(qwen3_next|qwen3_5|prism_hadamard_qwen35)/;

/** The contents as the model that they were made for keeps them. Throws if it needs more than they hold. */
export function asItsModelWants(contents: Contents): Contents {
  assertInDecoderOrder(contents);
  const { modelType = '', modelDtype = 'f32', hasLinearLayers } = contents.models?.[0] ?? {};
  const layers = leavesOf(contents.layers);
  const refuse = (layer: number, reason: string): MetalKVError =>
    new MetalKVError(
      'ERR_UNSUPPORTED',
      `Cannot save layer ${layer}: mlx-lm's ${show(modelType)} ${reason}`,
    );

  if (hasLinearLayers) {
    throw refuse(
      0,
      'wants an empty cache for each replace_with_linear layer, which no file can hold',
    );
  }
  if (EXPAND_LATENTS.includes(modelType)) {
    throw refuse(
      0,
      'keeps whole keys and values, which cannot be made from latents without its weights',
    );
  }
  if (INDEX_ALL_LAYERS.includes(modelType)) {
    const shared = layers.findIndex(({ spec }) => spec.absent?.includes('dsa'));
    if (shared >= 0)
      throw refuse(shared, "needs index keys in every layer, and this one reuses another's");
  }
  const attending = layers.filter(({ kind }) => kind === 'kv');
  if (
    HAVE_ONE_MASK.includes(modelType) &&
    attending.some(({ spec }) => spec.signature !== 'kv:sliding')
  ) {
    const dropped = layers.findIndex(
      (layer) => attending.includes(layer) && layer.fills.some(({ oldest }) => oldest > 0),
    );
    if (dropped >= 0)
      throw refuse(dropped, 'attends to every token, and this layer has dropped some');
    return { ...contents, layers: mapTree(contents.layers, withNoWindow) };
  }
  return NARROW_INPUTS.test(modelType) && modelDtype !== 'f32'
    ? withNarrowInputs(contents, modelDtype)
    : contents;
}

function withOptions(layer: LayerContents, changes: object): LayerContents {
  return { ...layer, ...describe({ kind: layer.kind, options: { ...layer.options, ...changes } }) };
}

function withNoWindow(layer: LayerContents): LayerContents {
  return layer.kind === 'kv'
    ? withOptions(layer, { window: undefined, chunkSize: undefined })
    : layer;
}

/** Rounds the first state of each recurrent layer, which is in f32, to `dtype`. */
function withNarrowInputs(contents: Contents, dtype: Exclude<FloatType, 'f32'>): Contents {
  const wide = leavesOf(contents.layers);
  const isNarrowed = ({ layer, plane }: Pick<PlaneRange, 'layer' | 'plane'>): boolean =>
    plane === 0 && wide[layer].kind === 'recurrent' && wide[layer].spec.planes[0].dtype === 'f32';
  const layers = mapTree(contents.layers, (leaf, layer) => {
    if (!isNarrowed({ layer, plane: 0 })) return leaf;
    const dtypes = leaf.spec.planes.map((own, plane) => (plane === 0 ? dtype : own.dtype));
    return withOptions(leaf, { dtype: dtypes as RecurrentCacheOptions['dtype'] });
  });

  const round = dtype === 'f16' ? toF16 : toBf16;
  async function readOne(range: PlaneRange, target: Uint8Array): Promise<void> {
    if (!isNarrowed(range)) return contents.read([range], target);
    const source = { ...range, tokenBytes: 2 * range.tokenBytes };
    const values = new Float32Array(bytesOfRange(source) / 4);
    await contents.read([source], new Uint8Array(values.buffer));
    target.set(new Uint8Array(Uint16Array.from(values, round).buffer));
  }
  return {
    ...contents,
    layers,
    async read(ranges, target) {
      for (const [range, part] of partsOf(ranges, target)) await readOne(range, part);
    },
  };
}
