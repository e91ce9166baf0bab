// Reads a model's state from the inputs of its ONNX graph, which are right where a config may not be.

import { expected, MetalKVError, show } from '../../util/errors';
import type { GraphInput, ModelConfig, PeerModel } from './peer';

/** The keys or the values of one layer: a graph input of `[batch, heads, tokens, dim]`. */
export interface StateInput {
  readonly name: string;
  readonly dtype: 'f32' | 'f16';
  readonly heads: number;
  readonly dim: number;
}

export interface Graph {
  /** Tells apart models that were given one namespace, such as two quantizations of the weights. */
  readonly identity: string;
  readonly layers: readonly { keys: StateInput; values: StateInput }[];
  /** The longest sequence in which a token's K/V do not depend on what follows it. */
  readonly maxTokens: number;
}

const STATELESS_INPUTS = ['input_ids', 'attention_mask', 'position_ids', 'num_logits_to_keep'];
const STATE_INPUT = /^past_key_values\.(\d+)\.(?:key|value)$/;

export function checkModel(model: unknown): PeerModel {
  const { generate, sessions, config } = (model ?? {}) as Partial<PeerModel>;
  if (typeof generate === 'function' && sessions && config) return model as PeerModel;
  throw expected('model', "a transformers.js model, such as a pipeline's `model`,", model);
}

/** Throws `ERR_UNSUPPORTED`, with the model's name, for state other than K/V for each token. */
export function graphOf(model: PeerModel): Graph {
  const inputs = inputsOf(model);
  if (inputs.some(({ name }) => name === 'use_cache_branch')) {
    // Given several tokens after a past, it computes other logits, and reports no error.
    const why =
      "it is a merged graph ('use_cache_branch'), which takes only one token after a past";
    throw unsupported(model, `${why}. Export it again with a current Optimum`);
  }
  const unknown = inputs.find(
    ({ name }) => !STATELESS_INPUTS.includes(name) && !STATE_INPUT.test(name),
  );
  if (unknown) throw unsupported(model, `its input '${unknown.name}' is not keys or values`);
  const numbers = new Set(inputs.flatMap(({ name }) => STATE_INPUT.exec(name)?.[1] ?? []));
  if (numbers.size === 0) throw unsupported(model, 'its graph takes no past_key_values');

  const layers = [...numbers].map((number) => {
    const keys = stateInput(model, inputs, `past_key_values.${number}.key`);
    const values = stateInput(model, inputs, `past_key_values.${number}.value`);
    if (keys.heads === values.heads && keys.dtype === values.dtype) return { keys, values };
    throw unsupported(model, `'${keys.name}' and '${values.name}' differ in their heads or type`);
  });
  const identity = `${model.config.model_type}/${model.sessions.model.config?.dtype}`;
  return { identity, layers, maxTokens: fixedRopeLength(model.config) };
}

export function unsupported({ config }: PeerModel, why: string): MetalKVError {
  const message = `Cannot reuse the prefixes of this ${show(config.model_type)} model: ${why}`;
  return new MetalKVError('ERR_UNSUPPORTED', message);
}

function inputsOf(model: PeerModel): readonly GraphInput[] {
  const parts = Object.keys(model.sessions);
  if (model.config.is_encoder_decoder || parts.join() !== 'model') {
    throw unsupported(model, `it is not one decoder of text, but has ${parts.join(', ')}`);
  }
  const { inputMetadata, config } = model.sessions.model;
  if (!inputMetadata) throw unsupported(model, 'it needs @huggingface/transformers 4 or later');
  if (config?.device === 'webgpu') {
    throw unsupported(model, "on 'webgpu' its K/V stay in buffers that Node cannot read");
  }
  return inputMetadata;
}

function stateInput(model: PeerModel, inputs: readonly GraphInput[], name: string): StateInput {
  const input = inputs.find((each) => each.name === name);
  if (!input) throw unsupported(model, `it has no input '${name}'`);
  const { type, shape = [] } = input;
  if (type !== 'float32' && type !== 'float16') {
    throw unsupported(model, `'${name}' is ${type}, not float32 or float16`);
  }
  const [, heads, tokens, dim] = shape;
  const growing = shape.length === 4 && typeof tokens === 'string';
  if (!growing || typeof heads !== 'number' || typeof dim !== 'number') {
    throw unsupported(model, `'${name}' is ${show(shape)}, not [batch, heads, tokens, dim]`);
  }
  return { name, dtype: type === 'float32' ? 'f32' : 'f16', heads, dim };
}

/** Past some length, these kinds of RoPE rotate every key by other angles, the first ones too. */
function fixedRopeLength(config: ModelConfig): number {
  const rope = config.rope_scaling ?? config.rope_parameters;
  if (!['dynamic', 'longrope', 'su'].includes(rope?.rope_type ?? rope?.type ?? '')) return Infinity;
  return (
    config.original_max_position_embeddings ??
    rope?.original_max_position_embeddings ??
    config.max_position_embeddings ??
    0
  );
}
