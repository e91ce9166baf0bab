// Time to first token in node-llama-cpp, with and without `metal-kv/node-llama-cpp`.

import { execFileSync } from 'node:child_process';
import { copyFileSync, existsSync, mkdtempSync, readdirSync, rmSync, statSync } from 'node:fs';
import { availableParallelism, tmpdir } from 'node:os';
import { join } from 'node:path';

import { type Device, DiskStore, type KVCache, openDevice, PrefixCache } from 'metal-kv';
import { exportLlamaState, importLlamaState } from 'metal-kv/llama';
import { type SequenceOptions, withPrefixCache } from 'metal-kv/node-llama-cpp';

import { importNodeLlamaCpp, isInstalled, smolLm2Path } from '../scripts/peers/node-llama-cpp';
import {
  costRow,
  median,
  type Row,
  sample,
  seconds,
  skippedRow,
  speedRow,
  type Suite,
} from './harness';

const MODEL = smolLm2Path('q8_0');
const SYSTEM_TOKENS = 1024;
const QUESTION_TOKENS = 32;
const MAX_BYTES = 2 ** 30;
const CHATS = 100;
const MISS_ROUNDS = 3;
/** What a store keeps together, and the f16 keys and values of a token in SmolLM2's 30 layers. */
const CHUNK_TOKENS = 64;
const TOKEN_BYTES = 30 * 2 * 3 * 64 * 2;

interface Sequence extends AsyncDisposable {
  readonly nextTokenIndex: number;
  readonly tokenMeter: { readonly usedInputTokens: number };
  adaptStateToTokens(tokens: number[]): Promise<void>;
  evaluateWithoutGeneratingNewTokens(tokens: number[]): Promise<void>;
  saveStateToFile(path: string): Promise<unknown>;
  loadStateFromFile(path: string, risk: { acceptRisk: true }): Promise<void>;
}

interface Context {
  getSequence(): Sequence;
}

interface Peer {
  getLlama(options: object): Promise<{
    loadModel(options: object): Promise<{ createContext(options: object): Promise<Context> }>;
  }>;
  LlamaCompletion: new (options: { contextSequence: Sequence }) => {
    generateCompletion(prompt: number[], options: object): Promise<string>;
  };
}

const tokensFrom = (first: number, length: number): number[] =>
  Array.from({ length }, (_, i) => 100 + ((first + i * 31) % 40_000));

/** How the engine is set up, how long the system prompt is, and how often a hit is timed. */
interface Setting {
  threads: number;
  known: number;
  rounds: number;
  restarts: number;
}

const USUAL = { known: SYSTEM_TOKENS, rounds: 11, restarts: 5 };
const TENFOLD = { known: 10 * SYSTEM_TOKENS, rounds: 3, restarts: 3 };

/** The engine's own file of the system prompt. */
const stateIn = (folder: string): string => join(folder, 'system.state');

/** The model, and a supply of questions that no cache has seen. */
class Asker {
  readonly system: number[];

  private constructor(
    private readonly peer: Peer,
    private readonly context: Context,
    readonly setting: Setting,
    private question: number,
  ) {
    this.system = tokensFrom(0, setting.known);
  }

  static async load(setting: Setting, firstQuestion = 0): Promise<Asker> {
    const { threads, known } = setting;
    const peer = (await importNodeLlamaCpp()) as Peer;
    const gpu = process.platform === 'darwin' ? 'auto' : false;
    const llama = await peer.getLlama({ gpu, build: 'never', logLevel: 'error' });
    const model = await llama.loadModel({ modelPath: MODEL });
    const context = await model.createContext({ contextSize: 2 * known, threads });
    return new Asker(peer, context, setting, firstQuestion);
  }

  plain(): Sequence {
    return this.context.getSequence();
  }

  cached(prefixes: PrefixCache, options?: SequenceOptions): Promise<Sequence> {
    return withPrefixCache(this.plain(), prefixes, options);
  }

  /** The seconds until the first token of an answer. Throws unless `reused` tokens were skipped. */
  async ask(contextSequence: Sequence, reused: number): Promise<number> {
    const prompt = [...this.system, ...tokensFrom(++this.question, QUESTION_TOKENS)];
    const { length } = prompt;
    const completion = new this.peer.LlamaCompletion({ contextSequence });
    const before = contextSequence.tokenMeter.usedInputTokens;
    const time = await seconds(() => completion.generateCompletion(prompt, { maxTokens: 1 }));
    // The meter counts the last token as output.
    const skipped = length - 1 - (contextSequence.tokenMeter.usedInputTokens - before);
    if (skipped !== reused) throw new Error(`Reused ${skipped} tokens, not ${reused}`);
    return time;
  }

  /** In a new sequence. What it stores is written before the next measurement begins. */
  async askCached(prefixes: PrefixCache): Promise<number> {
    await using sequence = await this.cached(prefixes);
    const time = await this.ask(sequence, this.system.length);
    await prefixes.flush();
    return time;
  }

  async askCold(): Promise<number> {
    await using sequence = this.plain();
    return await this.ask(sequence, 0);
  }

  /** In a sequence that loads the engine's own file of the system prompt. */
  async askLoaded(folder: string): Promise<{ load: number; answer: number }> {
    await using sequence = this.plain();
    const path = stateIn(folder);
    const load = await seconds(() => sequence.loadStateFromFile(path, { acceptRisk: true }));
    return { load, answer: await this.ask(sequence, this.system.length) };
  }

  /** Computes the system prompt once, and leaves its state in `folder`. */
  async prefill(folder: string): Promise<void> {
    await using sequence = this.plain();
    await sequence.evaluateWithoutGeneratingNewTokens(this.system);
    await sequence.saveStateToFile(stateIn(folder));
  }

  /** Gives `prefixes` the system prompt. Loading the state in `folder` stands in for its prefill. */
  async prepare(prefixes: PrefixCache, folder: string): Promise<void> {
    // The first sequence of a context with a cache has to compute, since that one is probed.
    await (await this.cached(prefixes))[Symbol.asyncDispose]();
    await using sequence = this.plain();
    const load = sequence.loadStateFromFile.bind(sequence);
    sequence.evaluateWithoutGeneratingNewTokens = () => load(stateIn(folder), { acceptRisk: true });
    await withPrefixCache(sequence, prefixes);
    await sequence.evaluateWithoutGeneratingNewTokens(this.system);
    await prefixes.flush();
  }
}

/** Repeats a state until it has `tokens`. Their prefill would take minutes, and gain no other times. */
async function stretchState(from: string, to: string, tokens: number[]): Promise<void> {
  using device = openDevice();
  const { cache } = await importLlamaState(device, from, { model: MODEL });
  for (const layer of cache.layers as KVCache[]) {
    using part = layer.fetch();
    while (layer.offset < tokens.length) layer.append(part.keys, part.values);
  }
  await exportLlamaState(cache, to, { model: MODEL, tokens, like: from });
}

function prefixesOn(device: Device, folder: string): PrefixCache {
  const store = new DiskStore({ directory: join(folder, 'store'), maxBytes: 4 * MAX_BYTES });
  return new PrefixCache(device, { maxBytes: MAX_BYTES, namespace: 'bench', store });
}

function bytesIn(folder: string): number {
  const names = readdirSync(folder, { recursive: true, encoding: 'utf8' });
  return names.reduce((sum, name) => sum + statSync(join(folder, name)).blocks * 512, 0);
}

interface Restart {
  setUp: number;
  hit: number;
  held: number;
}

/** In a new process, prints the times of its first request, and of one that holds the prefix. */
async function restart(folder: string, setting: string, question: string): Promise<void> {
  const asker = await Asker.load(JSON.parse(setting) as Setting, Number(question));
  using device = openDevice();
  using prefixes = prefixesOn(device, folder);
  const setUp = await seconds(async () => (await asker.cached(prefixes))[Symbol.asyncDispose]());
  const hit = await asker.askCached(prefixes);
  const { answer: held } = await asker.askLoaded(folder);
  console.log(JSON.stringify({ setUp, hit, held } satisfies Restart));
}

function restarts(folder: string, setting: Setting): Restart {
  const runs = Array.from({ length: setting.restarts }, (_, i) => {
    const question = String(1000 + 10 * i);
    const args = [...process.execArgv, __filename, folder, JSON.stringify(setting), question];
    return JSON.parse(execFileSync(process.execPath, args, { encoding: 'utf8' })) as Restart;
  });
  const of = (name: keyof Restart): number => median(runs.map((run) => run[name]));
  return { setUp: of('setUp'), hit: of('hit'), held: of('held') };
}

const beside = (name: string, value: number) =>
  ({ unit: 's', reference: { name, value } }) as const;
const HELD = 'a sequence that holds the prefix';

/** More threads make the engine faster, and leave our work as it is. */
async function* measureHits(asker: Asker, folder: string) {
  const { threads, known, rounds } = asker.setting;
  using device = openDevice();
  using prefixes = prefixesOn(device, folder);
  await asker.prepare(prefixes, folder);
  const hits = await sample(
    {
      memory: () => asker.askCached(prefixes),
      held: async () => (await asker.askLoaded(folder)).answer,
      loaded: () => asker.askLoaded(folder).then(({ load, answer }) => load + answer),
    },
    { rounds },
  );
  const restarted = restarts(folder, asker.setting);

  const after = known === SYSTEM_TOKENS ? '' : ` after ${known.toLocaleString('en-US')}`;
  const work = `First token${after}, ${threads === 1 ? '1 thread' : `${threads} threads`}`;
  const memory = { work: `${work}, from memory`, ours: hits.memory };
  const disk = { work: `${work}, from disk in a new process`, ours: restarted.hit };
  const loaded = beside('loadStateFromFile', hits.loaded);
  yield costRow({ ...memory, ...beside(HELD, hits.held), target: 1.15 });
  yield costRow({ ...disk, ...beside(HELD, restarted.held), target: 1.35 });
  yield costRow({ ...memory, ...loaded });
  yield costRow({ ...disk, ...loaded });
  return { memory, disk, setUp: restarted.setUp };
}

/**
 * A prefill varies by more than a miss adds to it. So each miss is split into the engine's part,
 * which is what a cold sequence takes, and ours: all before it, and all after it until the disk has
 * the state.
 */
async function sampleMisses(asker: Asker, folder: string) {
  using device = openDevice();
  using prefixes = prefixesOn(device, folder);
  const prefills: number[] = [];
  const additions: number[] = [];
  for (let round = 0; round < MISS_ROUNDS; round++) {
    let lookedUp = 0;
    const onRestore = () => (lookedUp = performance.now());
    const start = performance.now();
    await using sequence = await asker.cached(prefixes, { salt: `tenant ${round}`, onRestore });
    await asker.ask(sequence, 0);
    prefills.push((performance.now() - lookedUp) / 1000);
    additions.push((lookedUp - start) / 1000 + (await seconds(() => prefixes.flush())));
  }
  return { cold: await asker.askCold(), prefill: median(prefills), added: median(additions) };
}

async function measureDisk(asker: Asker, folder: string): Promise<Row> {
  using device = openDevice();
  using prefixes = prefixesOn(device, folder);
  await asker.prepare(prefixes, folder);
  for (let chat = 0; chat < CHATS; chat++) await asker.askCached(prefixes);
  const distinct = SYSTEM_TOKENS + CHATS * Math.ceil(QUESTION_TOKENS / CHUNK_TOKENS) * CHUNK_TOKENS;
  return costRow({
    work: `Disk for ${CHATS} chats`,
    unit: 'B',
    ours: bytesIn(join(folder, 'store')),
    reference: { name: 'their distinct tokens, in whole chunks', value: distinct * TOKEN_BYTES },
    target: 1.1,
  });
}

async function* measure(root: string): AsyncIterable<Row> {
  const threads = availableParallelism();
  const parallel = await Asker.load({ ...USUAL, threads });
  await parallel.prefill(root);
  /** With an empty store, and the state of the system prompt. */
  const newFolder = (): string => {
    const folder = mkdtempSync(join(root, 'run-'));
    copyFileSync(stateIn(root), stateIn(folder));
    return folder;
  };

  const single = await Asker.load({ ...USUAL, threads: 1 });
  const { memory, disk, setUp } = yield* measureHits(single, newFolder());
  const { cold, prefill, added } = await sampleMisses(single, newFolder());
  const besideCold = beside('a cold sequence', cold);
  yield speedRow({ ...memory, ...besideCold });
  yield speedRow({ ...disk, ...besideCold });
  yield costRow({
    work: 'A miss, 1 thread, until it is on disk',
    ours: prefill + added,
    ...beside('its prefill alone', prefill),
    target: 1.03,
  });
  yield costRow({ work: 'The first withPrefixCache of a process', ours: setUp, ...besideCold });

  yield* measureHits(parallel, newFolder());
  yield await measureDisk(parallel, newFolder());

  const long = await Asker.load({ ...TENFOLD, threads });
  const folder = newFolder();
  await stretchState(stateIn(root), stateIn(folder), long.system);
  yield* measureHits(long, folder);
}

export const suite: Suite = {
  title: 'node-llama-cpp',
  setting:
    `SmolLM2-135M in q8_0 under \`LlamaCompletion\`. A prompt is ` +
    `${SYSTEM_TOKENS} known tokens and ${QUESTION_TOKENS} new ones, in a new sequence. Files are in the page cache. ` +
    'The state of ten times as many is that of those tokens, repeated.',
  async *run() {
    if (!isInstalled() || !existsSync(MODEL)) {
      const reason = 'not installed: run `node scripts/peers/node-llama-cpp.js q8_0`';
      return yield skippedRow('First token', reason);
    }
    const folder = mkdtempSync(join(tmpdir(), 'metal-kv-bench-'));
    try {
      yield* measure(folder);
    } finally {
      rmSync(folder, { recursive: true, force: true });
    }
  },
};

if (require.main === module) void restart(process.argv[2], process.argv[3], process.argv[4]);
