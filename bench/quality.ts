// What each storage type costs in quality: a real model reads one passage through each kind of
// cache, and its predictions are set beside those that it makes through an f32 cache.

import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { parseArgs } from 'node:util';

import { openDevice } from 'metal-kv';

import { DEFAULT_MODEL, findModel } from '../examples/server/decoder/hub.ts';
import { Model, type Storage } from '../examples/server/decoder/model.ts';
import { ChatTokenizer } from '../examples/server/decoder/tokenizer.ts';
import { argmax } from '../examples/server/sampling.ts';
import { type Matrix, read } from './quality/read';
import { recall, RECALL_HEADINGS } from './quality/recall';

/** Model-written for this purpose, so that it is in no training set. */
const PASSAGE = join(__dirname, '../test/fixtures/models/passage.txt');

/** The first is the reference. Groups, and the type of their scales, are `fromConfig`'s defaults. */
const STORAGE: Record<string, Storage> = {
  f32: { dtype: 'f32' },
  f16: { dtype: 'f16' },
  q8: { dtype: 'q8' },
  'q8 keys, q4 values': { dtype: 'q8', valueDtype: 'q4' },
  q4: { dtype: 'q4' },
  'q4, rotated': { dtype: 'q4', rotate: true },
  'q4, 32 exact': { dtype: 'q4', exactTokens: 32 },
  'q4, both': { dtype: 'q4', rotate: true, exactTokens: 32 },
};

const USAGE =
  'Usage: npm run bench:quality -- [--model NAME] [--text FILE] [--tokens N] [--recall] [CACHE...]';
const HEADINGS = ['Cache', 'Bytes a token', 'Perplexity', 'Change', 'Top-1 agreement', 'KL (nats)'];

/** KL(p ‖ q). Each term is r − 1 − log r, which unlike −log r rounding cannot make negative. */
function divergence(p: Float32Array, q: Float32Array): number {
  return p.reduce((sum, logP, i) => {
    const logRatio = q[i] - logP;
    return sum + Math.exp(logP) * (Math.expm1(logRatio) - logRatio);
  }, 0);
}

const mean = (values: number[]) => values.reduce((sum, value) => sum + value, 0) / values.length;
const percent = (fraction: number, digits: number) => `${(100 * fraction).toFixed(digits)}%`;

function standardError(values: number[]): number {
  const centre = mean(values);
  return Math.sqrt(mean(values.map((value) => (value - centre) ** 2)) / (values.length - 1));
}

/** The cells from "Perplexity" on. The change is paired, token by token, and has its standard error. */
function compare(predictions: Matrix, reference: Matrix, targets: number[]): string[] {
  const losses = targets.map((target, i) => -predictions[i][target]);
  const extra = targets.map((target, i) => losses[i] + reference[i][target]);
  const ratio = Math.exp(mean(extra));
  return [
    Math.exp(mean(losses)).toFixed(2),
    `${percent(ratio - 1, 2)} ± ${percent(ratio * standardError(extra), 2)}`,
    percent(mean(reference.map((p, i) => Number(argmax(p) === argmax(predictions[i])))), 1),
    mean(reference.map((p, i) => divergence(p, predictions[i]))).toPrecision(2),
  ];
}

async function main(): Promise<void> {
  const { values: options, positionals: chosen } = parseArgs({
    allowPositionals: true,
    options: {
      model: { type: 'string', default: DEFAULT_MODEL },
      text: { type: 'string', default: PASSAGE },
      tokens: { type: 'string', default: '768' },
      recall: { type: 'boolean' },
    },
  });
  if (!/^[1-9]\d*$/.test(options.tokens)) throw new Error(USAGE);
  const unknown = chosen.find((name) => !Object.hasOwn(STORAGE, name));
  if (unknown)
    throw new Error(`There is no cache '${unknown}': ${Object.keys(STORAGE).join('; ')}`);
  const text = readFileSync(options.text, 'utf8');
  const folder = await findModel(options.model);
  const tokenizer = new ChatTokenizer(folder);
  const tokens = tokenizer.encode(text).slice(0, Number(options.tokens) + 1);
  if (tokens.length < 3) throw new Error('It takes at least two predictions, so three tokens');
  const model = await Model.load(folder);
  using device = openDevice();

  const rows = [options.recall ? [...HEADINGS, ...RECALL_HEADINGS] : HEADINGS];
  let reference: Matrix | undefined;
  for (const [name, storage] of Object.entries(STORAGE)) {
    if (reference && chosen.length > 0 && !chosen.includes(name)) continue;
    console.error(`Reading with ${name}…`);
    using cache = model.newCache(device, storage);
    const predictions = await read(model, cache, tokens.slice(0, -1), 0);
    reference ??= predictions;
    cache.reset();
    rows.push([
      name,
      String(cache.bytesPerToken()),
      ...compare(predictions, reference, tokens.slice(1)),
      ...(options.recall ? await recall(model, tokenizer, cache, tokens) : []),
    ]);
  }
  console.log(`\n${options.model}, ${tokens.length - 1} predictions, on ${device.name}`);
  for (const row of rows) {
    const line = row.map((cell) => cell.padEnd(20)).join('');
    console.log(line.trimEnd());
  }
}

main().catch((error: Error) => {
  console.error(error.message);
  process.exitCode = 1;
});
