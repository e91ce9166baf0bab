// Any GGUF on node-llama-cpp, which attends and batches by itself. metal-kv keeps its prompts.

import { randomInt } from 'node:crypto';

import type { PrefixCache } from 'metal-kv';
import { withPrefixCache } from 'metal-kv/node-llama-cpp';
import type * as NodeLlamaCpp from 'node-llama-cpp';
import type { ChatHistoryItem, Token } from 'node-llama-cpp';
import pLimit from 'p-limit';

import { importNodeLlamaCpp, install } from '../../../scripts/peers/node-llama-cpp.js';
import type { Message } from '../decoder/tokenizer.ts';
import type { Settings } from '../settings.ts';
import type { Engine, Job } from './engine.ts';

export async function openEngine(settings: Settings, prefixes: PrefixCache): Promise<Engine> {
  // It is large, so a checkout installs it on first use. Your own project would just import it.
  install();
  const { getLlama, resolveChatWrapper } = (await importNodeLlamaCpp()) as typeof NodeLlamaCpp;

  const { sequences, contextTokens = 4096, threads } = settings;
  const llama = await getLlama({ build: 'never', maxThreads: threads });
  const model = await llama.loadModel({ modelPath: settings.model });
  const context = await model.createContext({ sequences, contextSize: { max: contextTokens } });
  const template = resolveChatWrapper(model);
  // A model that cannot be cached is refused now, and not at the first request.
  await (await withPrefixCache(context.getSequence(), prefixes)).dispose();

  /** Each choice begins on an empty sequence, so it sees only what its salt allows. */
  async function generate(job: Job, choice: number): Promise<void> {
    const { temperature, salt, signal } = job;
    if (signal?.aborted) return;
    const prompt = job.prompt as Token[];
    const sequence = context.getSequence();
    try {
      await withPrefixCache(sequence, prefixes, { salt });
      await sequence.adaptStateToTokens(prompt.slice(0, -1), false);
      if (choice === 0) job.onStart?.(sequence.nextTokenIndex);
      // Its defaults cut the vocabulary short, and take the seed from the clock's seconds.
      const sampling = { temperature, topK: 0, topP: 1, seed: randomInt(2 ** 31) };
      const rest = prompt.slice(sequence.nextTokenIndex);
      for await (const token of sequence.evaluate(rest, { ...sampling, yieldEogToken: true })) {
        if (!job.onToken(choice, token) || signal?.aborted) break;
      }
    } finally {
      await sequence.dispose(); // Stores what it has computed.
    }
  }

  const withSequence = pLimit(sequences);
  return {
    // One more token would shift the context.
    contextLength: context.contextSize - 1,
    prompt(messages) {
      const chatHistory = [...messages.map(itemOf), { type: 'model' as const, response: [] }];
      return template.generateContextState({ chatHistory }).contextText.tokenize(model.tokenizer);
    },
    decode: (tokens) => model.detokenize(tokens as Token[]),
    endsAnswer: (token) => model.isEogToken(token as Token),
    // Choices take turns, so that the later ones reuse the prompt.
    run: (job) =>
      withSequence(async () => {
        for (let choice = 0; choice < job.choices; choice++) await generate(job, choice);
      }),
    [Symbol.asyncDispose]: () => llama.dispose(),
  };
}

function itemOf({ role, content }: Message): ChatHistoryItem {
  if (role === 'assistant') return { type: 'model', response: [content] };
  return { type: role, text: content };
}
