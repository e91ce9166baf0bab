// Concurrent chats on the example server's scheduler, beside node-llama-cpp with its own batching.

import { existsSync } from 'node:fs';

import { openDevice, PrefixCache } from 'metal-kv';
import type * as NodeLlamaCpp from 'node-llama-cpp';

import * as peer from '../scripts/peers/node-llama-cpp.js';
import { isInstalled } from '../scripts/setup-examples.js';
import { median, type Row, skippedRow, speedRow, type Suite } from './harness.ts';

const CHATS = 8;
const SYSTEM_TOKENS = 1024;
const QUESTION_TOKENS = 32;
const OUTPUT_TOKENS = 64;
const PEER_WEIGHTS = ['f32', 'q8_0'];

/** Answers one prompt with `count` greedy tokens, and calls `onToken` for each. */
type Answerer = (prompt: number[], count: number, onToken: () => void) => Promise<void>;

/** An engine that has seen no prompt yet. */
type Fresh = () => Promise<{ answer: Answerer } & AsyncDisposable>;

interface Load {
  prompts: number[][];
  outputTokens: number;
}

/** Tokens are made up, since neither engine's speed depends on what they say. */
function loadOf(sharing: boolean, chats = CHATS): Load {
  const promptOf = (chat: number) =>
    Array.from(
      { length: SYSTEM_TOKENS + QUESTION_TOKENS },
      (_, i) => 100 + i * 31 + (sharing && i < SYSTEM_TOKENS ? 0 : chat),
    );
  return {
    prompts: Array.from({ length: chats }, (_, chat) => promptOf(chat)),
    outputTokens: OUTPUT_TOKENS,
  };
}

/** Long enough to fill the peer's largest batch. */
const ONE_CHAT = { prompts: [loadOf(false, 1).prompts[0].slice(0, 512)], outputTokens: 8 };

/** Sends all prompts at once. Times are in seconds. */
async function measure(fresh: Fresh, { prompts, outputTokens }: Load) {
  await using engine = await fresh();
  const start = performance.now();
  const chats = await Promise.all(
    prompts.map(async (prompt) => {
      const times: number[] = [];
      await engine.answer(prompt, outputTokens, () =>
        times.push((performance.now() - start) / 1000),
      );
      if (times.length !== outputTokens) throw new Error(`A chat got ${times.length} tokens`);
      return times;
    }),
  );
  const gaps = chats.flatMap((times) => times.slice(1).map((time, i) => time - times[i]));
  return {
    rate: (prompts.length * outputTokens) / Math.max(...chats.flat()),
    firstToken: median(chats.map(([first]) => first)),
    gap: median(gaps),
    longestGap: Math.max(...gaps),
  };
}

async function loadOurs(): Promise<{ fresh: Fresh; threads: number }> {
  const { DEFAULT_MODEL, findModel } = await import('../examples/server/decoder/hub.ts');
  const { DEFAULT_THREADS: threads, Model } = await import('../examples/server/decoder/model.ts');
  const { Scheduler } = await import('../examples/server/scheduler.ts');
  const model = await Model.load(await findModel(DEFAULT_MODEL), threads);
  const fresh: Fresh = async () => {
    const device = openDevice({ backend: 'cpu', threads });
    const prefixes = new PrefixCache(device, { maxBytes: 2 ** 30, namespace: 'bench' });
    // Answers to made-up prompts repeat themselves, which would flatter drafts.
    const scheduler = new Scheduler(model, prefixes, { draftTokens: 0, storage: { dtype: 'f16' } });
    const answer: Answerer = (prompt, count, onToken) =>
      scheduler.run({
        prompt,
        choices: 1,
        temperature: 0,
        onToken: () => (onToken(), --count > 0),
      });
    return { answer, [Symbol.asyncDispose]: async () => device.dispose() };
  };
  return { fresh, threads };
}

function peerWith(
  model: NodeLlamaCpp.LlamaModel,
  options: NodeLlamaCpp.LlamaContextOptions,
): Fresh {
  return async () => {
    const contextSize = SYSTEM_TOKENS + QUESTION_TOKENS + OUTPUT_TOKENS + 1;
    const context = await model.createContext({ ...options, sequences: CHATS, contextSize });
    const answer: Answerer = async (prompt, count, onToken) => {
      const sequence = context.getSequence();
      const tokens = sequence.evaluate(prompt as NodeLlamaCpp.Token[], { yieldEogToken: true });
      for (; count > 0 && !(await tokens.next()).done; count--) onToken();
      await tokens.return();
    };
    return { answer, [Symbol.asyncDispose]: () => context.dispose() };
  };
}

/** The peer with the settings that answer one chat fastest. */
async function bestPeer(model: NodeLlamaCpp.LlamaModel, threads: number) {
  const tried = [];
  for (const flashAttention of [true, false]) {
    for (const batchSize of [128, 512]) {
      const fresh = peerWith(model, { threads, flashAttention, batchSize });
      const setting = `flash attention ${flashAttention ? 'on' : 'off'}, batches of ${batchSize}`;
      tried.push({ fresh, setting, ...(await measure(fresh, ONE_CHAT)) });
    }
  }
  return tried.reduce((best, next) => (next.rate > best.rate ? next : best));
}

const SHARED = loadOf(true);
const LOADS = [
  { name: 'One system prompt', load: SHARED, target: 4 },
  { name: 'Unrelated prompts', load: loadOf(false), target: 1.5 },
];

const TIMES = [
  ['firstToken', 'first token'],
  ['gap', 'between tokens'],
  ['longestGap', 'longest wait between tokens'],
] as const;

async function* compare(): AsyncIterable<Row> {
  const { fresh, threads } = await loadOurs();
  await measure(fresh, ONE_CHAT); // Warms up.
  const ours = [];
  for (const { load } of LOADS) ours.push(await measure(fresh, load));
  // The peer would need a quarter of an hour for these.
  yield speedRow({
    work: `One system prompt, ${10 * CHATS} chats: output`,
    unit: 'token/s',
    ours: (await measure(fresh, loadOf(true, 10 * CHATS))).rate,
    reference: { name: `${CHATS} chats`, value: ours[0].rate },
    target: 1,
  });

  const { getLlama } = (await peer.importNodeLlamaCpp()) as typeof NodeLlamaCpp;
  await using llama = await getLlama({ build: 'never', maxThreads: threads });
  for (const weights of PEER_WEIGHTS) {
    await using model = await llama.loadModel({
      modelPath: peer.smolLm2Path(weights),
      gpuLayers: 0,
    });
    const best = await bestPeer(model, threads);
    const beside = (value: number) => ({ name: `node-llama-cpp, ${weights}`, value });
    for (const [index, { name, load, target }] of LOADS.entries()) {
      // Other weights than ours are for information, and one load shows what they change.
      if (weights !== 'f32' && load === SHARED) continue;
      const theirs = await measure(best.fresh, load);
      yield speedRow({
        work: `${name}: output`,
        unit: 'token/s',
        ours: ours[index].rate,
        reference: { ...beside(theirs.rate), setting: best.setting },
        target: weights === 'f32' ? target : undefined,
      });
      for (const [key, what] of TIMES) {
        const reference = beside(theirs[key]);
        yield speedRow({ work: `${name}: ${what}`, unit: 's', ours: ours[index][key], reference });
      }
    }
  }
}

export const suite: Suite = {
  title: 'Serving concurrent chats',
  setting:
    `${CHATS} chats arrive at once at the example server's scheduler, each with ${SYSTEM_TOKENS} + ${QUESTION_TOKENS} tokens of prompt and ${OUTPUT_TOKENS} of output. ` +
    `The model is SmolLM2-135M-Instruct with f32 weights and an f16 cache, on the CPU with all cores (up to 8), without drafts. Both engines begin with empty caches, and the time includes the prompts. ` +
    `node-llama-cpp has ${CHATS} sequences in one context, which it batches. Times to and between tokens are medians.`,
  async *run() {
    const hasModels = PEER_WEIGHTS.every((weights) => existsSync(peer.smolLm2Path(weights)));
    if (isInstalled() && peer.isInstalled() && hasModels) return yield* compare();
    const commands = `node scripts/setup-examples.js && node scripts/peers/node-llama-cpp.js ${PEER_WEIGHTS.join(' ')}`;
    yield skippedRow('serving', `not installed: run \`${commands}\``);
  },
};
