// `npm start`: what a server does with its cache, on made-up values, so that nothing is downloaded.

import { KVCache, ModelCache, openDevice, type Tensor } from 'metal-kv';

/** The attention of Llama 3.2 1B, as its config.json has it. */
const CONFIG = {
  model_type: 'llama',
  num_hidden_layers: 16,
  num_attention_heads: 32,
  num_key_value_heads: 8,
  head_dim: 64,
  torch_dtype: 'bfloat16',
};
const PROMPT_TOKENS = 2048;
const STEPS = 128;
const BRANCHES = 8;

const mebibytes = (bytes: number) => `${(bytes / 2 ** 20).toFixed(1)} MiB`;
const report = (label: string, text: string) => console.log(`${label.padEnd(9)}${text}`);

function main(): void {
  using device = openDevice();
  using cache = ModelCache.fromConfig(device, CONFIG) as ModelCache<KVCache>;
  const [{ kvHeads, headDim, dtype }] = cache.layers;
  report('Backend', `${device.backend} (${device.name})`);
  report('Cache', `${cache.layers.length} layers, ${kvHeads} KV heads of ${headDim}, ${dtype}`);

  /** Stands in for a projection: `[batch, tokens, heads, headDim]`. */
  function activations(tokens: number, heads: number): Tensor {
    const values = new Float32Array(tokens * heads * headDim).map((_, i) => Math.sin(i));
    return device.tensor(values, [1, tokens, heads, headDim]);
  }

  /** Work is queued, so the clock stops when the device has done it. */
  function milliseconds(work: () => void): number {
    device.synchronize();
    const start = performance.now();
    work();
    device.synchronize();
    return performance.now() - start;
  }

  {
    using prompt = activations(PROMPT_TOKENS, kvHeads);
    const time = milliseconds(() => cache.layers.forEach((layer) => layer.append(prompt, prompt)));
    report('Prefill', `${PROMPT_TOKENS} tokens stored in ${time.toFixed(1)} ms`);
  }

  using token = activations(1, kvHeads);
  using query = activations(1, CONFIG.num_attention_heads);
  using out = activations(1, CONFIG.num_attention_heads);
  function step(model: ModelCache<KVCache>): void {
    for (const layer of model.layers) {
      layer.append(token, token);
      layer.attend(query, { out });
    }
    // A real decoder needs this step's result to pick the next token.
    device.synchronize();
  }

  step(cache); // The first step compiles kernels and starts threads.
  const time = milliseconds(() => {
    for (let i = 0; i < STEPS; i++) step(cache);
  });
  const speed = `${Math.round((1000 * STEPS) / time)} tokens/s`;
  report('Decode', `${STEPS} steps at ${speed} (append and attend in every layer; no weights)`);

  const { usedBytes, reservedBytes } = device.memory();
  const held = `${mebibytes(usedBytes)} used, ${mebibytes(reservedBytes)} reserved`;
  report('Memory', `${cache.offset} tokens are ${mebibytes(cache.byteLength)}: ${held}`);

  const branches = Array.from({ length: BRANCHES }, () => cache.fork());
  branches.forEach(step);
  const added = mebibytes(device.memory().usedBytes - usedBytes);
  const copies = mebibytes(BRANCHES * cache.byteLength);
  report(
    'Forks',
    `${BRANCHES} branches, each a token on, add ${added}; copies would add ${copies}`,
  );
  for (const branch of branches) branch.dispose();

  console.log('\nTo run a real model: npm run generate -- "Why is the sky blue?"');
}

main();
