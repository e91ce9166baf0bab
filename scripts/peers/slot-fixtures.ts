// Records test/fixtures/llama/slot-*: slot files with checkpoints and a draft's state after them.
// It also has the server go on from a slot that went through a delta.
//
// Usage: npm run build:ts && npx tsx scripts/peers/slot-fixtures.ts
// It needs the llama-server of llama.cpp v0.9.0 or later. engines.ts says how to name it.

import assert from 'node:assert/strict';
import { copyFileSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';

import { decodeDelta, encodeDelta } from 'metal-kv/llama';

import { ROOT, runScript } from '../run';
import { type Post, scratch, withServer } from './engines';

const FIXTURES = join(ROOT, 'test/fixtures');
const PROMPT = Array.from({ length: 70 }, (_, i) => 40 + ((i * 37) % 90));
const LENGTHS = { parent: 50, child: PROMPT.length };

const ggufOf = (name: string): string => join(FIXTURES, 'gguf', `${name}.gguf`);

/** How many of the tokens the server had to evaluate. */
async function complete(post: Post, prompt: number[]): Promise<number> {
  const body = { prompt, n_predict: 1, temperature: 0 };
  return (await post<{ timings: { prompt_n: number } }>('/completion', body)).timings.prompt_n;
}

async function record(name: string, options: string[]): Promise<void> {
  const usual = ['--parallel', '1', '--flash-attn', 'on', '-ctk', 'q4_0', '-ctv', 'q4_0'];
  await withServer(ggufOf(name), [...usual, ...options], async (post) => {
    for (const [filename, length] of Object.entries(LENGTHS)) {
      await complete(post, PROMPT.slice(0, length));
      await post('/slots/0?action=save', { filename });
      copyFileSync(join(scratch, filename), join(FIXTURES, `llama/slot-${name}-${filename}.bin`));
    }
    const [state, child] = Object.keys(LENGTHS).map((file) => readFileSync(join(scratch, file)));
    const parent = { id: 0, state };
    const encoded = encodeDelta(child, parent, { minSavedBytes: 0 });
    assert.ok(encoded, 'The slots share nothing');
    writeFileSync(join(scratch, 'decoded'), decodeDelta(encoded.delta, parent));
    await post('/slots/0?action=erase', {});
    await post('/slots/0?action=restore', { filename: 'decoded' });
    const evaluated = await complete(post, [...PROMPT.slice(0, -2), 35, 36]);
    assert.ok(
      evaluated < 20,
      `The server evaluated ${evaluated} tokens, and so used no checkpoint`,
    );
  });
}

void runScript(async () => {
  await record('lfm2', ['--model-draft', ggufOf('qwen2'), '--spec-type', 'draft-simple']);
  await record('gemma3', []);
});
