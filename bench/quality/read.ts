// Has a model read tokens through a cache.

import type { Cache, Model } from '../../examples/server/decoder/model.ts';
import { argmax } from '../../examples/server/sampling.ts';

/** A row for each token. */
export type Matrix = Float32Array[];

const CHUNK_TOKENS = 64;

/**
 * The log-probabilities of what follows each token from index `from` on. A chunk is stored before it
 * is attended, so each query sees only stored keys and values, its own included, as in decoding.
 */
export async function read(
  model: Model,
  cache: Cache,
  tokens: number[],
  from: number,
): Promise<Matrix> {
  const predictions: Matrix = [];
  for (let start = 0; start < tokens.length; start += CHUNK_TOKENS) {
    const chunk = tokens.slice(start, start + CHUNK_TOKENS);
    using workspace = model.newWorkspace(cache.device, chunk.length);
    using step = cache.beginStep({ lengths: [chunk.length] });
    const sampled = [...chunk.keys()].filter((index) => start + index >= from);
    const logits = await model.forward(cache, { step, workspace, tokens: chunk, sampled });
    predictions.push(...logits.map(logSoftmax));
    step.commit();
  }
  return predictions;
}

function logSoftmax(logits: Float32Array): Float32Array {
  const largest = logits[argmax(logits)];
  const total = logits.reduce((sum, logit) => sum + Math.exp(logit - largest), 0);
  const shift = largest + Math.log(total);
  return logits.map((logit) => logit - shift);
}
