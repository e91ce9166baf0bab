// Evaluates tokens with a cache on disk, and ends with no flush and nothing disposed.
// Usage: node store-and-exit.mjs DIRECTORY TOKENS

import { fileURLToPath } from 'node:url';
import { getLlama } from 'node-llama-cpp';
import { DiskStore, openDevice, PrefixCache } from '../../dist/index.js';
import { withPrefixCache } from '../../dist/node-llama-cpp.js';

const [directory, tokens] = process.argv.slice(2);
const store = new DiskStore({ directory, maxBytes: 2 ** 28 });
const prefixes = new PrefixCache(openDevice(), { maxBytes: 2 ** 26, namespace: 'test', store });

const llama = await getLlama({ gpu: false, build: 'never' });
const modelPath = fileURLToPath(new URL('../fixtures/gguf/llama.gguf', import.meta.url));
const model = await llama.loadModel({ modelPath });
const context = await model.createContext({ contextSize: 1024, threads: 2 });
const sequence = await withPrefixCache(context.getSequence(), prefixes);
await sequence.evaluateWithoutGeneratingNewTokens(JSON.parse(tokens));
