// Prefix reuse from memory: the cost of a restore and of a look-up, and how much is shared.

import { type Device, KVCache, PrefixCache } from 'metal-kv';

import {
  type Contender,
  costRow,
  type Row,
  sample,
  seconds,
  speedRow,
  type Suite,
} from './harness';
import { openBenchDevice } from './support/device';
import { Limits } from './support/limits';
import { markedTokens, newModel, prefill, step } from './support/model';

const OPTIONS = { namespace: 'bench', maxBytes: 8 * 2 ** 30 };

/** Token ids that depend on nothing but `seed`, and differ from the first one on. */
function text(length: number, seed: number): number[] {
  return Array.from({ length }, (_, i) => (seed + i * 7919) % 100_000);
}

async function restoreRow(): Promise<Row> {
  using device = openBenchDevice();
  using limits = new Limits();
  const prefixes = new PrefixCache(device, OPTIONS);
  const model = newModel(device, 32);
  const length = 32768;
  const prompt = text(length + 1, 0);
  const chunk = markedTokens(device, 1, 2048);
  while (model.offset < length) step(model, chunk);
  await prefixes.insert(model, prompt);
  device.synchronize();

  // In pieces, which spares the memory for two more copies of the prefix.
  const pieces = 8;
  const copyPiece = limits.memcpy(model.byteLength / pieces);
  const times = await sample({
    async restore() {
      model.clear();
      const time = await seconds(() => prefixes.restore(model, prompt));
      if (model.offset !== length) throw new Error(`Only ${model.offset} tokens were restored`);
      return time;
    },
    async memcpy() {
      let time = 0;
      for (let piece = 0; piece < pieces; piece++) time += await copyPiece();
      return time;
    },
  });
  return speedRow({
    work: '`restore` of 32,768 tokens in 32 layers (4.3 GB)',
    unit: 's',
    ours: times.restore,
    reference: { name: 'memcpy', value: times.memcpy },
    target: 100,
  });
}

/** Stores `entries` prompts, and then times a `match` of 1,000 that are spread over them. */
async function lookUpAmong(device: Device, entries: number): Promise<Contender> {
  const prefixes = new PrefixCache(device, OPTIONS);
  const cache = new KVCache(device, { kvHeads: 1, headDim: 8 });
  const prompts = Array.from({ length: entries }, (_, i) => [...text(64, 0), ...text(65, i)]);
  const keys = new Float32Array(128 * 8);
  for (const prompt of prompts) {
    cache.clear();
    cache.append(keys, keys);
    await prefixes.insert(cache, prompt);
  }
  // Copies, as a request brings its own tokens.
  const asked = prompts.filter((_, i) => i % (entries / 1000) === 0).map((prompt) => [...prompt]);
  const matchAll = async () => {
    for (const prompt of asked) {
      const { reusable } = await prefixes.match(cache, prompt);
      if (reusable !== 128) throw new Error(`Only ${reusable} tokens were matched`);
    }
  };
  return async () => (await seconds(matchAll)) / asked.length;
}

async function lookUpRow(): Promise<Row> {
  using device = openBenchDevice();
  const times = await sample(
    { few: await lookUpAmong(device, 1000), many: await lookUpAmong(device, 10_000) },
    { rounds: 31, warmUp: 5 },
  );
  return costRow({
    work: '`match` among 10,000 prompts of 128 tokens',
    unit: 's',
    ours: times.many,
    reference: { name: 'among 1,000', value: times.few },
    target: 1.25,
  });
}

async function sharingRow(): Promise<Row> {
  using device = openBenchDevice();
  const prefixes = new PrefixCache(device, OPTIONS);
  const [conversations, systemTokens, ownTokens] = [100, 2048, 64];
  const model = newModel(device, 8);
  for (let i = 0; i < conversations; i++) {
    const prompt = [...text(systemTokens, 0), ...text(ownTokens, i)];
    prefill(model, prompt.length - (await prefixes.restore(model, prompt)));
    await prefixes.insert(model, prompt);
    model.clear();
  }
  const distinctTokens = systemTokens + conversations * ownTokens;
  return costRow({
    work: '100 conversations of 64 tokens on a system prompt of 2,048, in 8 layers',
    unit: 'B',
    ours: device.memory().usedBytes,
    reference: { name: 'their distinct tokens', value: distinctTokens * model.bytesPerToken() },
    target: 1.05,
  });
}

export const suite: Suite = {
  title: 'Prefix reuse',
  setting: 'A `PrefixCache` with no store behind it. Memory is `usedBytes`.',
  async *run() {
    yield restoreRow();
    yield lookUpRow();
    yield sharingRow();
  },
};
