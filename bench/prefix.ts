// Prefix reuse: the cost of a restore, a look-up and an insert, and how much is shared.

import { type Device, KVCache, ModelCache, PrefixCache, type PrefixStore } from 'metal-kv';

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

/** Tokens of 8 bytes a layer, so that bookkeeping is all that counts. */
function narrowModel(device: Device, layers: number): ModelCache<KVCache> {
  const layer = () => new KVCache(device, { kvHeads: 1, headDim: 2 });
  return new ModelCache(Array.from({ length: layers }, layer));
}

function grow(model: ModelCache<KVCache>, tokens: number): void {
  const values = new Float32Array(tokens * 2);
  for (const layer of model.layers) layer.append(values, values);
}

const count = (value: number) => value.toLocaleString('en-US');

/** A conversation of `turns` inserts that come to `length` tokens, and then one of 10 more. */
async function insertRow(length: number, turns: number): Promise<Row> {
  using device = openBenchDevice();
  const prefixes = new PrefixCache(device, OPTIONS);
  const model = narrowModel(device, 32);
  const prompt = Uint32Array.from(text(length + 1000, 0));
  for (let turn = 0; turn < turns; turn++) {
    grow(model, length / turns);
    await prefixes.insert(model, prompt);
  }
  const times = await sample(
    {
      insert() {
        grow(model, 10);
        return seconds(() => prefixes.insert(model, prompt));
      },
      match: () => seconds(() => prefixes.match(model, prompt)),
    },
    { rounds: 31, warmUp: 10 },
  );
  const { matched } = await prefixes.match(model, prompt);
  if (matched !== model.offset) throw new Error(`Only ${matched} tokens were kept`);
  return costRow({
    work: `\`insert\` of 10 tokens after ${count(length)} in turns of ${count(length / turns)}, in 32 layers`,
    unit: 's',
    ours: times.insert,
    reference: { name: '`match`, which only compares tokens', value: times.match },
    target: 10,
  });
}

async function shortTurnsRow(turns: number): Promise<Row> {
  using device = openBenchDevice();
  const prefixes = new PrefixCache(device, OPTIONS);
  const cache = new KVCache(device, { kvHeads: 1, headDim: 16 });
  const conversation = Uint32Array.from(text(20 * turns, 0));
  for (let turn = 1; turn <= turns; turn++) {
    const prompt = conversation.subarray(0, 20 * turn);
    const values = new Float32Array((prompt.length - (await prefixes.restore(cache, prompt))) * 16);
    cache.append(values, values);
    await prefixes.insert(cache, prompt);
  }
  return costRow({
    work: `A conversation of ${count(turns)} turns of 20 tokens`,
    unit: 'B',
    ours: device.memory().usedBytes,
    reference: { name: 'its tokens', value: cache.byteLength },
    target: 1.05,
  });
}

async function concurrentRestoresRow(length: number): Promise<Row> {
  const entries = new Map<string, Uint8Array>();
  const store: PrefixStore = {
    get: async (key) => entries.get(key),
    set: async (key, value) => void entries.set(key, value),
    has: async (keys) => keys.map((key) => entries.has(key)),
    delete: async (key) => void entries.delete(key),
  };
  using device = openBenchDevice();
  const prefixes = new PrefixCache(device, { ...OPTIONS, store });
  const model = prefill(newModel(device, 1), length);
  await prefixes.insert(model, text(length, 0));
  await prefixes.flush();
  prefixes.clear();

  const before = prefixes.stats().store?.bytesRead ?? NaN;
  const restore = (_: unknown, user: number) =>
    prefixes.restore(newModel(device, 1), [...text(length, 0), ...text(20, user)]);
  const least = Math.min(...(await Promise.all(Array.from({ length: 8 }, restore))));
  if (least !== length) throw new Error(`Only ${least} tokens were restored`);
  return costRow({
    work: `What 8 restores at once read of a stored prompt of ${count(length)} tokens`,
    unit: 'B',
    ours: (prefixes.stats().store?.bytesRead ?? NaN) - before,
    reference: { name: 'its tokens', value: model.byteLength },
    target: 1.1,
  });
}

export const suite: Suite = {
  title: 'Prefix reuse',
  setting:
    'A `PrefixCache` with no store behind it, unless a row names one. Memory is `usedBytes`.',
  async *run() {
    yield restoreRow();
    yield lookUpRow();
    yield sharingRow();
    for (const scale of [1, 10]) yield insertRow(128_000 * scale, 1);
    for (const scale of [1, 10]) yield insertRow(4000 * scale, 200 * scale);
    for (const scale of [1, 10]) yield shortTurnsRow(500 * scale);
    for (const scale of [1, 10]) yield concurrentRestoresRow(3072 * scale);
  },
};
