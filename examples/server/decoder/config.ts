import { existsSync, readFileSync } from 'node:fs';
import { join } from 'node:path';

const MODEL_TYPES = ['llama', 'mistral', 'qwen2', 'qwen3'];

interface RopeSettings {
  rope_type?: string;
  type?: string;
}

/** What the decoder reads of a config.json. `fromConfig` and `ropeFromConfig` read the rest. */
export interface Config {
  model_type: string;
  hidden_size: number;
  head_dim?: number;
  num_hidden_layers: number;
  num_attention_heads: number;
  max_position_embeddings: number;
  hidden_act?: string;
  rms_norm_eps?: number;
  rope_parameters?: RopeSettings;
  rope_scaling?: RopeSettings | null;
  rope_traditional?: boolean;
  tie_word_embeddings?: boolean;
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
  const rope = config.rope_parameters ?? config.rope_scaling;
  allow('RoPE', rope?.rope_type ?? rope?.type ?? 'default', ['default', 'llama3']);
  allow('rope_traditional', String(config.rope_traditional ?? false), ['false']);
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
