// The states of recurrent layers, in the shapes and the order in which mlx-lm keeps them.

import type { Settings } from '../settings';
import type { Recurrence } from './family';

type State = ReturnType<Recurrence['states']>[number];

const LINEAR = ['linear_attention'];
const MAMBA = ['linear_attention', 'mamba'];

/** The last inputs of a causal convolution, whose kernel's size is under `key`. */
function inputs(settings: Settings, key: string, channels: number): State {
  return { shape: [settings.integer(key) - 1, channels] };
}

/** A running sum, which models keep in f32 whatever their weights. */
function sum(...shape: number[]): State {
  return { shape, dtype: 'f32' };
}

/** The gated delta rule's matrix for each value head, and the widths of its queries, keys and values. */
function deltaSizes(settings: Settings): { matrix: State; widths: number[] } {
  const queryHeads = (): number => settings.integer('num_attention_heads');
  const keyHeads = settings.integerOr('linear_num_key_heads', queryHeads);
  const valueHeads = settings.integerOr('linear_num_value_heads', queryHeads);
  const keyDim = settings.integerOr('linear_key_head_dim', () =>
    Math.floor((0.75 * settings.integer('hidden_size')) / keyHeads),
  );
  const valueDim = settings.integerOr('linear_value_head_dim', () => 2 * keyDim);
  return {
    matrix: sum(valueHeads, valueDim, keyDim),
    widths: [keyHeads * keyDim, keyHeads * keyDim, valueHeads * valueDim],
  };
}

/** The gated delta rule, with one convolution over its queries, keys and values. */
export const delta: Recurrence = {
  names: LINEAR,
  states(settings) {
    const { matrix, widths } = deltaSizes(settings);
    return [inputs(settings, 'linear_conv_kernel_dim', widths[0] + widths[1] + widths[2]), matrix];
  },
};

/** Qwen's. Its convolution's inputs are in f32 too, and stored prefixes depend on that. */
export const deltaInF32: Recurrence = {
  names: LINEAR,
  states: (settings) => delta.states(settings).map(({ shape }) => sum(...shape)),
};

/** The same with a convolution for each of the three. */
export const splitDelta: Recurrence = {
  names: LINEAR,
  states(settings) {
    const { matrix, widths } = deltaSizes(settings);
    return [...widths.map((width) => inputs(settings, 'linear_conv_kernel_dim', width)), matrix];
  },
};

/** Kimi's delta attention is a delta rule whose keys and values have the same heads. */
export function withHeads(rule: Recurrence, heads: string, size: string): Recurrence {
  const keys = {
    linear_num_key_heads: heads,
    linear_num_value_heads: heads,
    linear_key_head_dim: size,
    linear_value_head_dim: size,
  };
  return { ...rule, states: (settings) => rule.states(settings.redirect(keys)) };
}

/** Lightning attention: a square matrix for each query head. */
export function lightning(dtype?: 'f32'): Recurrence {
  return {
    names: LINEAR,
    states(settings) {
      const size = headSize(settings);
      return [{ shape: [settings.integer('num_attention_heads'), size, size], dtype }];
    },
  };
}

const kimiDelta = withHeads(splitDelta, 'num_attention_heads', 'head_dim');

/** Ling 2.5 has lightning attention and Ling 3 has Kimi's, under one `model_type`. */
export const ling: Recurrence = {
  names: LINEAR,
  states(settings) {
    const isThird =
      settings.stated('linear_conv_kernel_dim') !== undefined ||
      settings.stated('architectures.0') === 'BailingMoeV3ForCausalLM';
    return (isThird ? kimiDelta : lightning('f32')).states(settings);
  },
};

function expandedWidth(settings: Settings): number {
  return Math.floor(settings.positive('mamba_expand') * settings.integer('hidden_size'));
}

export const mamba: Recurrence = {
  names: MAMBA,
  states(settings) {
    const width = settings.integerOr('mamba_d_ssm', () => expandedWidth(settings));
    const state = { shape: [width, settings.integer('mamba_d_state')] };
    return [inputs(settings, 'mamba_d_conv', width), state];
  },
};

/** Mamba 2. Its convolution also covers B and C, of which each group of heads has its own. */
export const mamba2: Recurrence = {
  names: MAMBA,
  states(settings) {
    const heads = settings.integer('mamba_n_heads');
    const size =
      settings.get('mamba_d_head') === 'auto'
        ? Math.floor(settings.integerOr('mamba_d_ssm', () => expandedWidth(settings)) / heads)
        : settings.integer('mamba_d_head');
    const depth = settings.integer('mamba_d_state');
    const channels = heads * size + 2 * settings.integer('mamba_n_groups', 0) * depth;
    return [inputs(settings, 'mamba_d_conv', channels), sum(heads, size, depth)];
  },
};

/** LFM2's short convolution. */
export const convolution: Recurrence = {
  names: ['conv'],
  states: (settings) => [inputs(settings, 'conv_L_cache', settings.integer('hidden_size'))],
};

/** A convolution over keys and another over values, in place of attention. */
export const keyValueMixer: Recurrence = {
  names: ['conv_mixer'],
  states(settings) {
    const width = settings.integer('num_key_value_heads') * headSize(settings);
    return [0, 1].map(() => inputs(settings, 'conv_L_cache', width));
  },
};

/** Baichuan M1 mixes each key and value with the one before it. */
export const lastKeyAndValue: Recurrence = {
  names: [],
  states: (settings) =>
    [0, 1].map(() => ({ shape: [settings.integer('num_key_value_heads'), 1, headSize(settings)] })),
};

/** RecurrentGemma's gated linear recurrence. */
export const griffin: Recurrence = {
  names: [...LINEAR, 'recurrent'],
  states(settings) {
    const width = settings.integerOr('lru_width', () => settings.integer('hidden_size'));
    return [inputs(settings, 'conv1d_width', width), { shape: [width] }];
  },
};

/** RWKV 7: a matrix for each head, between the last inputs of the layer's two halves. */
export const rwkv: Recurrence = {
  names: LINEAR,
  states(settings) {
    const [width, size] = [settings.integer('hidden_size'), settings.integer('head_dim')];
    const input = { shape: [1, width] };
    return [input, { shape: [Math.floor(width / size), size, size] }, input];
  },
};

/** The values in one head's key. */
export function headSize(settings: Settings): number {
  return settings.integerOr('head_dim', () => {
    const heads = settings.integer('num_attention_heads');
    return Math.floor(settings.integer('hidden_size', heads) / heads);
  });
}
