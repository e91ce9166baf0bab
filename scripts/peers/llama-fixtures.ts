// Records test/fixtures/conversions: what llama.cpp and mlx-lm each keep of one prompt, for a tiny
// model of every architecture that converts. It also has each engine go on from the other's cache.
//
// Usage: npm run build:ts && npx tsx scripts/peers/llama-fixtures.ts LLAMA_CPP_SOURCE
// engines.ts says what it needs. Its Python also needs torch.

import { copyFileSync, mkdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';

import { gguf } from '@huggingface/gguf';

import { ROOT, runScript } from '../run';
import {
  convert,
  divergence,
  python,
  report,
  runLlama,
  runMlx,
  scratch,
  withServer,
} from './engines';

const FIXTURES = join(ROOT, 'test/fixtures/conversions');
const PROMPT = [1, 75, 104, 111, 35, 200, 17, 90, 258, 3];
const NEXT = [40, 41, 150, 7];

/** The layouts to record with node-llama-cpp. */
const LAYOUTS: Record<string, string[]> = {
  llama: ['f16', 'transposed', 'f32', 'bf16', 'q8_0', 'q5_1', 'q5_0', 'q4_1', 'q4_0', 'iq4_nl'],
  qwen2: ['f16', 'q8_0'],
  qwen3: ['f16', 'q8_0'],
  qwen3moe: ['f16'],
  gemma3: ['f16', 'transposed', 'q8_0'],
  granite: ['f16'],
  smollm3: ['f16'],
};

/** The architectures to record with llama-server, whose older states do not say what is rotated. */
const SERVED = ['llama', 'qwen2', 'qwen3', 'gemma3'];

/** Most of what is lost is the rounding to the type of the state. */
const limitOf = (layout: string): number => (/q[45]/.test(layout) ? 0.03 : 0.001);

const ggufOf = (name: string): string => join(scratch, `${name}.gguf`);
const mlxCacheOf = (name: string): string => join(FIXTURES, `${name}.safetensors`);
const stateOf = (name: string, layout: string): string => join(FIXTURES, `${name}-${layout}.bin`);

async function recordHeader(name: string): Promise<void> {
  const { tensorDataOffset } = await gguf(ggufOf(name), { allowLocalFile: true });
  const header = readFileSync(ggufOf(name)).subarray(0, Number(tensorDataOffset));
  writeFileSync(join(FIXTURES, `${name}.gguf`), header);
}

async function recordSlot(name: string): Promise<void> {
  const options = ['--flash-attn', 'on', '-ctk', 'q8_0', '-ctv', 'q8_0', '--parallel', '2'];
  await withServer(ggufOf(name), options, async (post) => {
    await post('/completion', {
      prompt: PROMPT,
      n_predict: 1,
      id_slot: 1,
      logit_bias: [[68, 100]],
    });
    await post('/slots/1?action=save', { filename: 'slot.bin' });
  });
  copyFileSync(join(scratch, 'slot.bin'), stateOf(name, 'server-q8_0'));
}

async function checkLlama(name: string, layout: string): Promise<void> {
  const [model, like, load] = [ggufOf(name), stateOf(name, layout), join(scratch, 'moved.bin')];
  convert(mlxCacheOf(name), load, '--to', 'llama', '--model', model, '--like', like);
  const own = await runLlama(model, layout, { load: like, tokens: NEXT });
  const moved = await runLlama(model, layout, { load, tokens: NEXT });
  report(`${name}, mlx-lm to llama.cpp ${layout}`, divergence(own, moved), limitOf(layout));
}

function checkMlx(cases: { name: string; layout: string }[]): void {
  const runs = cases.flatMap(({ name, layout }) => {
    const moved = join(scratch, `${name}-${layout}.safetensors`);
    convert(stateOf(name, layout), moved, '--to', 'mlx', '--model', ggufOf(name));
    const model = join(scratch, name);
    return [mlxCacheOf(name), moved].map((load) => ({ model, load, tokens: NEXT }));
  });
  const results = runMlx(runs);
  cases.forEach(({ name, layout }, i) => {
    const value = divergence(results[2 * i], results[2 * i + 1]);
    report(`${name}, llama.cpp ${layout} to mlx-lm`, value, limitOf(layout));
  });
}

void runScript(async () => {
  const [source] = process.argv.slice(2);
  if (!source) throw new Error('Usage: llama-fixtures.ts LLAMA_CPP_SOURCE');
  const names = Object.keys(LAYOUTS);
  const cases = names.flatMap((name) => LAYOUTS[name].map((layout) => ({ name, layout })));
  mkdirSync(FIXTURES, { recursive: true });
  python('llama-tiny-models.py', source, scratch);
  runMlx(
    names.map((name) => ({
      model: join(scratch, name),
      tokens: PROMPT,
      save: mlxCacheOf(name),
      trim: true,
    })),
  );
  for (const name of names) await recordHeader(name);
  for (const name of SERVED) await recordSlot(name);
  for (const { name, layout } of cases) {
    await runLlama(ggufOf(name), layout, { tokens: PROMPT, save: stateOf(name, layout) });
    await checkLlama(name, layout);
  }
  checkMlx([...cases, ...SERVED.map((name) => ({ name, layout: 'server-q8_0' }))]);
});
