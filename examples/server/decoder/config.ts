import { existsSync, readFileSync } from 'node:fs';
import { join } from 'node:path';

const MODEL_TYPES = ['llama', 'mistral', 'qwen2', 'qwen3'];

interface Rope {
  rope_type?: string;
  type?: string;
  rope_theta?: number;
  factor: number;
  low_freq_factor: number;
  high_freq_factor: number;
  original_max_position_embeddings: number;
}

/** What the decoder reads of a config.json. The cache reads its own part, in `fromConfig`. */
export interface Config {
  model_type: string;
  hidden_size: number;
  head_dim?: number;
  num_hidden_layers: number;
  num_attention_heads: number;
  max_position_embeddings: number;
  hidden_act?: string;
  rms_norm_eps?: number;
  rope_theta?: number;
  rope_parameters?: Rope;
  rope_scaling?: Rope | null;
  quantization?: unknown;
  quantization_config?: unknown;
  eos_token_id?: number | number[];
}

export function readJson<T>(folder: string, file: string): T {
  const path = join(folder, file);
  try {
    return JSON.parse(readFileSync(path, 'utf8').replace(/^\uFEFF/, ''));
  } catch (error) {
    throw new Error(`Cannot read ${path}: ${(error as Error).message}`, { cause: error });
  }
}

/** Throws for a model that this decoder would get wrong. */
export function readConfig(folder: string): Config {
  const config = readJson<Config>(folder, 'config.json');
  const allow = (what: string, value: string, known: string[]) => {
    if (known.includes(value)) return;
    throw new Error(`The model's ${what} is ${value}; this example runs ${known.join(', ')}`);
  };
  allow('model_type', config.model_type, MODEL_TYPES);
  allow('hidden_act', config.hidden_act ?? 'silu', ['silu']);
  allow('RoPE', ropeOf(config).type, ['default', 'llama3']);
  if (config.quantization || config.quantization_config) {
    throw new Error("The model's weights are quantized; this example runs F32, F16 and BF16");
  }
  return config;
}

/** The tokens that end a reply. */
export function readStopTokens(folder: string): Set<number> {
  const files = ['config.json', 'generation_config.json'];
  const present = files.filter((file) => existsSync(join(folder, file)));
  return new Set(present.flatMap((file) => readJson<Config>(folder, file).eos_token_id ?? []));
}

/** For each pair of a head's values, the angle by which one position turns it. */
export function ropeFrequencies(config: Config, headDim: number): number[] {
  const { rope, type } = ropeOf(config);
  const theta = rope?.rope_theta ?? config.rope_theta ?? 10_000;
  return Array.from({ length: headDim / 2 }, (_, pair) => {
    const frequency = theta ** ((-2 * pair) / headDim);
    if (!rope || type !== 'llama3') return frequency;
    // Llama 3 slows the pairs that turn rarely within the context that it was trained on.
    const turns = (rope.original_max_position_embeddings * frequency) / (2 * Math.PI);
    const ramp = (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor);
    const kept = Math.min(Math.max(ramp, 0), 1);
    return frequency * (kept + (1 - kept) / rope.factor);
  });
}

function ropeOf(config: Config) {
  const rope = config.rope_parameters ?? config.rope_scaling;
  return { rope, type: rope?.rope_type ?? rope?.type ?? 'default' };
}
