// All of a Llama-style decoder but its attention, as ONNX graphs.
//
// A stage is what lies between two attentions, so a model of n layers has n + 1 of them. Every tensor
// has the tokens of a step as its first axis. Only attention needs to know whose tokens they are.

import type { InferenceSession } from 'onnxruntime-node';

import type { Config } from './config.ts';
import { Graph, type Value } from './onnx.ts';
import type { Weight } from './safetensors.ts';

export class Stage {
  readonly #graph = new Graph();

  constructor(
    private readonly config: Config,
    private readonly weights: Map<string, Weight>,
    private readonly headDim: number,
  ) {}

  /** The stage before the attention of `layer`. The one after the last layer gives logits. */
  compile(layer: number, threads: number): Promise<InferenceSession> {
    const isLast = layer === this.config.num_hidden_layers;
    const hidden = layer === 0 ? this.#embed() : this.#finishLayer(layer - 1, isLast);
    const outputs = isLast ? this.#predict(hidden) : this.#beginLayer(layer, hidden);
    return this.#graph.compile(outputs, threads);
  }

  #embed(): Value {
    const graph = this.#graph;
    const table = graph.weight(this.#find('model.embed_tokens.weight'));
    return graph.toFloat(graph.op('Gather', [table, graph.input('tokens', 'int32')]));
  }

  #beginLayer(layer: number, hidden: Value): Record<string, Value> {
    const graph = this.#graph;
    const name = `model.layers.${layer}`;
    const x = this.#normalize(`${name}.input_layernorm`, hidden);
    const angles = [graph.input('cos'), graph.input('sin')];
    const positioned = (kind: 'q' | 'k') => {
      // To RotaryEmbedding, each token is a sequence of its own: [tokens, heads, 1, headDim].
      const flat = this.#linear(`${name}.self_attn.${kind}_proj`, x);
      const heads = graph.reshape(flat, [0, -1, 1, this.headDim]);
      const norm = `${name}.self_attn.${kind}_norm`;
      const scaled = this.config.model_type === 'qwen3' ? this.#normalize(norm, heads) : heads;
      return graph.op('RotaryEmbedding', [scaled, ...angles]);
    };
    const values = this.#linear(`${name}.self_attn.v_proj`, x);
    return { residual: hidden, queries: positioned('q'), keys: positioned('k'), values };
  }

  #finishLayer(layer: number, isLast: boolean): Value {
    const graph = this.#graph;
    const name = `model.layers.${layer}`;
    let inputs = [graph.input('hidden'), graph.input('attended')];
    if (isLast) {
      // No attention follows, so tokens that are not sampled have done their part.
      const sampled = graph.input('sampled', 'int32');
      inputs = inputs.map((input) => graph.op('Gather', [input, sampled]));
    }
    const [before, attended] = inputs;
    const hidden = graph.op('Add', [before, this.#linear(`${name}.self_attn.o_proj`, attended)]);

    const x = this.#normalize(`${name}.post_attention_layernorm`, hidden);
    const gate = this.#linear(`${name}.mlp.gate_proj`, x);
    const silu = graph.op('Mul', [gate, graph.op('Sigmoid', [gate])]);
    const gated = graph.op('Mul', [silu, this.#linear(`${name}.mlp.up_proj`, x)]);
    return graph.op('Add', [hidden, this.#linear(`${name}.mlp.down_proj`, gated)]);
  }

  #predict(hidden: Value): Record<string, Value> {
    const head = this.config.tie_word_embeddings ? 'model.embed_tokens' : 'lm_head';
    return { logits: this.#linear(head, this.#normalize('model.norm', hidden)) };
  }

  #linear(name: string, x: Value): Value {
    const bias = this.weights.has(`${name}.bias`) ? [this.#floats(`${name}.bias`)] : [];
    return this.#graph.op('Gemm', [x, this.#floats(`${name}.weight`), ...bias], { transB: 1 });
  }

  #normalize(name: string, x: Value): Value {
    const epsilon = this.config.rms_norm_eps ?? 1e-6;
    return this.#graph.op('RMSNormalization', [x, this.#floats(`${name}.weight`)], { epsilon });
  }

  #floats(name: string): Value {
    return this.#graph.toFloat(this.#graph.weight(this.#find(name)));
  }

  #find(name: string): Weight {
    const weight = this.weights.get(name);
    if (!weight) throw new Error(`The model has no weight named ${name}`);
    return weight;
  }
}
