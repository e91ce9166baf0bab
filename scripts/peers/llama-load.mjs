// Checks against real llama.cpp that a state which went through `share` and `unshare` loads, and
// continues with the same tokens. node-llama-cpp is large, so it lives in a folder of its own:
//
//   npm install --prefix FOLDER --ignore-scripts node-llama-cpp@3.21.1
//   npm run build:ts && node scripts/peers/llama-load.mjs FOLDER

import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { mkdtempSync, readFileSync, rmSync } from 'node:fs';
import { createRequire } from 'node:module';
import { tmpdir } from 'node:os';
import { join, resolve } from 'node:path';
import { fileURLToPath, pathToFileURL } from 'node:url';

const COMMAND = fileURLToPath(new URL('../../dist/cli/main.js', import.meta.url));
const MODEL = fileURLToPath(new URL('../../test/fixtures/llama/tiny-llama.gguf', import.meta.url));

const TOKENS = Array.from({ length: 301 }, (_, i) => 3 + ((i * 37) % 250));
const PARENT_TOKENS = 200;
const CHILD_TOKENS = 300;
const GENERATED_TOKENS = 16;

const LAYOUTS = {
  'plain f16': { flashAttention: true },
  'transposed f16': { flashAttention: false },
  q8_0: {
    flashAttention: true,
    experimentalKvCacheKeyType: 'Q8_0',
    experimentalKvCacheValueType: 'Q8_0',
  },
};

const [folder] = process.argv.slice(2);
if (!folder) {
  console.error('Usage: llama-load.mjs FOLDER   (where node-llama-cpp is installed)');
  process.exit(2);
}
const peerPath = createRequire(resolve(folder, 'package.json')).resolve('node-llama-cpp');
const { getLlama } = await import(pathToFileURL(peerPath).href);
const llama = await getLlama({ gpu: false, build: 'never', logLevel: 'error', maxThreads: 1 });
const model = await llama.loadModel({ modelPath: MODEL });

/** @param {string[]} args */
function metalKv(...args) {
  const output = execFileSync(process.execPath, [COMMAND, ...args, '--json'], { encoding: 'utf8' });
  return JSON.parse(output);
}

/**
 * The next tokens, each with its probability, which shows even a small change in the state.
 *
 * @param {{ evaluateWithMetadata: Function }} sequence
 */
async function generate(sequence) {
  const generated = [];
  const prompt = TOKENS.slice(CHILD_TOKENS);
  const options = { temperature: 0, yieldEogToken: true };
  for await (const next of sequence.evaluateWithMetadata(prompt, { confidence: true }, options)) {
    if (generated.push(next) === GENERATED_TOKENS) break;
  }
  return generated;
}

/**
 * @param {string} directory
 * @param {object} layout
 */
async function check(directory, layout) {
  const [parent, child, delta, restored] = ['parent', 'child', 'delta', 'restored'].map((name) =>
    join(directory, name),
  );
  const newContext = () => model.createContext({ contextSize: 512, threads: 1, ...layout });

  const original = (await newContext()).getSequence();
  await original.evaluateWithoutGeneratingNewTokens(TOKENS.slice(0, PARENT_TOKENS));
  await original.saveStateToFile(parent);
  await original.evaluateWithoutGeneratingNewTokens(TOKENS.slice(PARENT_TOKENS, CHILD_TOKENS));
  await original.saveStateToFile(child);

  const { sharedBytes } = metalKv('share', parent, child, '-o', delta);
  assert.equal(sharedBytes, metalKv('inspect', parent).kvBytes);
  metalKv('unshare', parent, delta, '-o', restored);
  assert.ok(readFileSync(restored).equals(readFileSync(child)));

  const loaded = (await newContext()).getSequence();
  await loaded.loadStateFromFile(restored, { acceptRisk: true });
  assert.deepEqual(loaded.contextTokens, TOKENS.slice(0, CHILD_TOKENS));
  const continued = await generate(loaded);
  assert.equal(continued.length, GENERATED_TOKENS);
  assert.deepEqual(continued, await generate(original));
  return sharedBytes;
}

const directory = mkdtempSync(join(tmpdir(), 'metal-kv-llama-'));
try {
  for (const [name, layout] of Object.entries(LAYOUTS)) {
    const sharedBytes = await check(directory, layout);
    console.log(`${name}: shared ${sharedBytes} bytes, loaded, and continued identically`);
  }
} finally {
  rmSync(directory, { recursive: true });
  await llama.dispose();
}
