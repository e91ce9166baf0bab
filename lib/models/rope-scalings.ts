// The ways of stretching RoPE over a longer context that do not depend on how long the sequence is.

import type { Settings } from './settings';

/** From the frequencies of plain RoPE, fastest first, to the model's. */
type Scaling = (plain: number[], settings: Settings) => number[];

/** 0 up to `from`, 1 from `to` on, and linear between them. */
function ramp(value: number, from: number, to: number): number {
  return value <= from ? 0 : value >= to ? 1 : (value - from) / (to - from);
}

/** A frequency of which the part `share` is slowed by `factor`. */
function slowed(frequency: number, factor: number, share: number): number {
  return frequency * (1 - share + share / factor);
}

function positiveOr(settings: Settings, key: string, fallback: number): number {
  return settings.has(key) ? settings.positive(key) : fallback;
}

/** The context that the model was first trained for. */
function originalContext(settings: Settings): number {
  const key = 'original_max_position_embeddings';
  return settings.positive(settings.has(key) ? key : 'max_position_embeddings');
}

const linear: Scaling = (plain, settings) => {
  const factor = settings.positive('factor');
  return plain.map((frequency) => frequency / factor);
};

/** Slows the pairs that make few turns over the original context, and leaves those that make many. */
const llama3: Scaling = (plain, settings) => {
  const [factor, few, many] = ['factor', 'low_freq_factor', 'high_freq_factor'].map((key) =>
    settings.positive(key),
  );
  const turnsPerRadian = originalContext(settings) / (2 * Math.PI);
  return plain.map((frequency) =>
    slowed(frequency, factor, 1 - ramp(frequency * turnsPerRadian, few, many)),
  );
};

/** Like `llama3`, but its ramp is over the pairs' numbers. It also scales keys, which turning keeps. */
const yarn: Scaling = (plain, settings) => {
  const context = originalContext(settings);
  const factor = settings.has('factor')
    ? settings.positive('factor')
    : settings.positive('max_position_embeddings') / context;
  const pairThatMakes = (turns: number): number =>
    (plain.length * Math.log(context / (2 * Math.PI * turns))) /
    Math.log(settings.positive('rope_theta'));
  let first = pairThatMakes(positiveOr(settings, 'beta_fast', 32));
  let last = pairThatMakes(positiveOr(settings, 'beta_slow', 1));
  if (settings.get('truncate') !== false) [first, last] = [Math.floor(first), Math.ceil(last)];
  [first, last] = [Math.max(first, 0), Math.min(last, 2 * plain.length - 1)];
  return plain.map((frequency, pair) => slowed(frequency, factor, ramp(pair, first, last)));
};

/** Gemma 4's: the pairs span the whole head, and only the fastest of them turn. */
const proportional: Scaling = (plain, settings) => {
  const turning = Math.floor(plain.length * positiveOr(settings, 'partial_rotary_factor', 1));
  const factor = positiveOr(settings, 'factor', 1);
  return plain.map((frequency, pair) => (pair < turning ? frequency / factor : 0));
};

/** Each scaling by its `rope_type`. */
export const SCALINGS: ReadonlyMap<string, Scaling> = new Map<string, Scaling>([
  ['default', (plain) => plain],
  ['linear', linear],
  ['llama3', llama3],
  ['proportional', proportional],
  ['yarn', yarn],
  ['deepseek_yarn', yarn],
  ['telechat3-yarn', yarn],
]);
