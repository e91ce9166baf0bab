// Moves a real prompt from llama.cpp to mlx-lm and back with `metal-kv convert`, and restores it into
// llama-server. Each target then predicts a further text, and is compared with a run of its own.
//
// Usage: npm run build:ts && npx tsx scripts/peers/llama-round-trip.ts
// engines.ts says what it needs. It downloads SmolLM2.

import assert from 'node:assert/strict';
import { join } from 'node:path';

import { runScript } from '../run';
import {
  convert,
  divergence,
  type Post,
  type Predictions,
  report,
  runLlama,
  runMlx,
  scratch,
  withServer,
} from './engines';
import { makeSmolLm2, smolLm2Path } from './node-llama-cpp';

const HUB_MODEL = 'HuggingFaceTB/SmolLM2-135M-Instruct';
const GGUF = smolLm2Path('f32');
const LIMIT = 1e-4;

const PROMPT = `\
The lighthouse on Gull Rock was built in 1871, after three ships had been lost there in one winter. \
Its first keeper, a retired pilot, kept a diary of the weather, the birds and every vessel that \
passed. He climbed the ninety steps twice each night to trim the wick and wind the clockwork.`;
const NEXT = ' His daughter later kept the lighthouse on Gull Rock';

interface Completion {
  timings: { prompt_n: number };
  completion_probabilities: { top_logprobs: { id: number; logprob: number }[] }[];
}

const file = (name: string): string => join(scratch, name);
const toMlx = (from: string, to: string): void =>
  convert(file(from), file(to), '--to', 'mlx', '--model', GGUF);
const toLlama = (from: string, to: string, ...options: string[]): void =>
  convert(file(from), file(to), '--to', 'llama', '--model', GGUF, ...options);

/** Asks for one token after another. It fails if the server has to evaluate any of `prompt` again. */
async function predict(post: Post, prompt: number[], next: number[], vocabulary: number) {
  const predictions: Predictions = [];
  for (let count = 1; count <= next.length; count++) {
    const request = {
      prompt: [...prompt, ...next.slice(0, count)],
      n_predict: 1,
      n_probs: vocabulary,
    };
    const answer = await post<Completion>('/completion', { ...request, id_slot: 0 });
    assert.equal(answer.timings.prompt_n, 1, 'llama-server did not go on from its slot');
    const probabilities = new Float32Array(vocabulary);
    for (const { id, logprob } of answer.completion_probabilities[0].top_logprobs) {
      probabilities[id] = Math.exp(logprob);
    }
    predictions.push(probabilities);
  }
  return predictions;
}

async function main(post: Post): Promise<void> {
  const tokenize = async (content: string): Promise<number[]> =>
    (await post<{ tokens: number[] }>('/tokenize', { content })).tokens;
  const [prompt, tokens] = [await tokenize(PROMPT), await tokenize(NEXT)];
  console.log(
    `A prompt of ${prompt.length} tokens is moved, and ${tokens.length} more are compared.`,
  );

  await runLlama(GGUF, 'f16', { tokens: prompt, save: file('llama.bin') });
  toMlx('llama.bin', 'moved.safetensors');
  const [, own, moved] = runMlx([
    { model: HUB_MODEL, tokens: prompt, save: file('mlx.safetensors') },
    { model: HUB_MODEL, tokens, load: file('mlx.safetensors') },
    { model: HUB_MODEL, tokens, load: file('moved.safetensors') },
  ]);
  report('llama.cpp to mlx-lm', divergence(own, moved), LIMIT);

  const goOnFrom = (name: string) => runLlama(GGUF, 'f16', { tokens, load: file(name) });
  const llamaOwn = await goOnFrom('llama.bin');
  toLlama('moved.safetensors', 'back.bin');
  report('and back to llama.cpp', divergence(llamaOwn, await goOnFrom('back.bin')), LIMIT);
  toLlama('mlx.safetensors', 'moved.bin');
  report("mlx-lm's own to llama.cpp", divergence(llamaOwn, await goOnFrom('moved.bin')), LIMIT);

  await post('/completion', { prompt, n_predict: 1, id_slot: 0 });
  await post('/slots/0?action=save', { filename: 'slot.bin' });
  const serverOwn = await predict(post, prompt, tokens, own[0].length);
  toLlama('mlx.safetensors', 'restored.bin', '--like', file('slot.bin'));
  await post('/slots/0?action=erase', {});
  await post('/slots/0?action=restore', { filename: 'restored.bin' });
  const restored = await predict(post, prompt, tokens, own[0].length);
  report("mlx-lm's own to llama-server", divergence(serverOwn, restored), LIMIT);
}

void runScript(() => {
  makeSmolLm2('f32');
  return withServer(GGUF, ['--parallel', '2', '--cache-ram', '0'], main);
});
