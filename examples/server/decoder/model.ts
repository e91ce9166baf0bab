// A Llama-style decoder. ONNX Runtime multiplies by its weights, and metal-kv attends.

import { availableParallelism } from 'node:os';

import {
  type Device,
  type FromConfigOptions,
  type KVCache,
  ModelCache,
  type Rope,
  ropeFromConfig,
  type Step,
  type Tensor,
} from 'metal-kv';
import { Tensor as HostTensor, type InferenceSession } from 'onnxruntime-node';

import { type Config, readConfig, readStopTokens } from './config.ts';
import { readWeights } from './safetensors.ts';
import { Stage } from './stages.ts';

export type Cache = ModelCache<KVCache>;
export type Storage = FromConfigOptions;

/** They never work at the same time as a device's own. Node 20 does not count a container's CPU quota. */
export const DEFAULT_THREADS = Math.min(availableParallelism(), 8);

/** The device memory that a forward pass needs, apart from the pages of the cache. */
export interface Workspace extends Disposable {
  queries: Tensor;
  attended: Tensor;
}

export interface Pass {
  /** Open on the cache. The caller commits it. */
  step: Step;
  workspace: Workspace;
  /** Those of the step, row after row. */
  tokens: number[];
  /** Which of them need logits, by index. */
  sampled: number[];
}

export class Model {
  private constructor(
    private readonly config: Config,
    private readonly headDim: number,
    /** The same in every layer of these model types. */
    readonly rope: Rope,
    private readonly stages: InferenceSession[],
    readonly stopTokens: Set<number>,
  ) {}

  static async load(folder: string, threads = DEFAULT_THREADS): Promise<Model> {
    const config = readConfig(folder);
    const weights = readWeights(folder);
    const headDim = config.head_dim ?? config.hidden_size / config.num_attention_heads;
    const stages = [];
    for (let layer = 0; layer <= config.num_hidden_layers; layer++) {
      stages.push(await new Stage(config, weights, headDim).compile(layer, threads));
    }
    return new Model(
      config,
      headDim,
      ropeFromConfig(config) as Rope,
      stages,
      readStopTokens(folder),
    );
  }

  get contextLength(): number {
    return this.config.max_position_embeddings;
  }

  /** Every layer of these model types is a `KVCache`. */
  newCache(device: Device, storage?: Storage): Cache {
    return ModelCache.fromConfig(device, this.config, storage) as Cache;
  }

  /** Builds the GPU's kernels on another thread, so that the first request does not wait for them. */
  async warmUp(device: Device, storage?: Storage): Promise<void> {
    using cache = this.newCache(device, storage);
    await cache.warmUp({ queryHeads: this.config.num_attention_heads });
  }

  /** For a step of that many tokens. */
  newWorkspace(device: Device, tokens: number): Workspace {
    const heads = this.config.num_attention_heads;
    const zeros = new Float32Array(tokens * heads * this.headDim);
    const newTensor = () => device.tensor(zeros, [1, tokens, heads, this.headDim]);
    const queries = newTensor();
    try {
      const attended = newTensor();
      const dispose = () => [queries, attended].forEach((tensor) => tensor.dispose());
      return { queries, attended, [Symbol.dispose]: dispose };
    } catch (error) {
      queries.dispose();
      throw error;
    }
  }

  /** For each sampled token, a score for every token that could follow it. */
  async forward(cache: Cache, { step, workspace, tokens, sampled }: Pass): Promise<Float32Array[]> {
    const { queries, attended } = workspace;
    const angles = this.#angles(step.positions);
    const onHost = new Float32Array(attended.size);
    const attention = new HostTensor(onHost, [step.tokens, attended.size / step.tokens]);

    let inputs: InferenceSession.FeedsType = { tokens: integers(tokens) };
    for (const [index, layer] of cache.layers.entries()) {
      const outputs = await this.stages[index].run({ ...inputs, ...angles });
      layer.append(floats(outputs.keys), floats(outputs.values));
      queries.write(floats(outputs.queries));
      await layer.attend(queries, { out: attended, rope: this.rope }).read(onHost);
      inputs = { hidden: outputs.residual, attended: attention };
    }

    if (sampled.length === 0) return [];
    const last = this.stages[cache.layers.length];
    const { logits } = await last.run({ ...inputs, sampled: integers(sampled) });
    const [, width] = logits.dims;
    return sampled.map((_, i) => floats(logits).subarray(i * width, (i + 1) * width));
  }

  /** RoPE's cosines and sines, for each position and each pair of a head's values. */
  #angles(positions: Int32Array) {
    const frequencies = Array.from(this.rope.frequencies);
    const angles = [...positions].flatMap((position) => frequencies.map((f) => position * f));
    const shape = [positions.length, 1, frequencies.length];
    return {
      cos: new HostTensor(Float32Array.from(angles, Math.cos), shape),
      sin: new HostTensor(Float32Array.from(angles, Math.sin), shape),
    };
  }
}

const integers = (values: number[]) => new HostTensor(Int32Array.from(values));
const floats = (tensor: HostTensor) => tensor.data as Float32Array;
